"""Whole training runs."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.models.transformer import STEPS, Size, Training
from tests.layer.helpers import routing
from tests.layer.test_distributed import LOOPBACK, ROOT


@pytest.mark.slow
@routing
def test_a_transformer_follows_the_same_curve_on_either_backend(top_k):
    size = Size(dim=16, n_charts=4, chart_dim=4, top_k=top_k, batch=4, length=16)
    runs = [Training(size, backend) for backend in ("cpu", "reference")]
    fused, plain = (torch.tensor([run.step() for _ in range(STEPS)]) for run in runs)
    assert fused[-20:].mean() < 0.7 * fused[:20].mean()
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_the_torchrun_example_finds_the_loop_that_no_rank_sees():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "examples/distributed_training.py", "--fsdp"]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    assert "rank 0: (1, 0, 0)" in run.stdout and "all ranks: (1, 1, 0)" in run.stdout
