"""Compiles what the real launchers would launch, for GPUs that need not be there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

TARGETS = ("sm_80", "sm_89", "sm_90", "gfx942")


def run(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def check(*arguments):
    run("tests.triton_kernels.compiled", *arguments)


@pytest.mark.parametrize("arch", TARGETS)
def test_the_benchmark_shapes_use_tensor_cores_and_do_not_spill(arch):
    check("shapes", arch, "gpt2+error", "llama", "deep", "decode", "points+error", "routed+error", "overlap")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_size_limits_fit_a_consumer_card(dtype):
    check("limits", "sm_89", dtype)


def test_float32_follows_the_matmul_precision_setting():
    check("precision", "sm_80")


def test_fifty_lengths_compile_a_bounded_number_of_kernels():
    check("recompiles", "sm_90")
