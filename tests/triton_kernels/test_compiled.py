"""Compiles what the real launchers would launch, for GPUs that need not be there."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from benchmarks.gpu.races import find_races

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# Each target gets every shape, but only a sample of the variants: a kernel takes seconds to compile.
SHAPES = {
    "sm_80": "gpt2+error llama deep decode points",
    "sm_89": "gpt2+error llama deep decode points",
    "sm_90": "gpt2+error llama deep decode deep-float32 points+error routed+error overlap",
    "gfx942": "gpt2+error llama deep decode points routed+error overlap",
}


def check(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_kernels.compiled", *arguments]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    for inefficiency in dict.fromkeys(done.stdout.splitlines()):
        warnings.warn(inefficiency, stacklevel=2)


@pytest.mark.parametrize("arch", SHAPES)
def test_the_benchmark_shapes_fit_and_use_tensor_cores(arch):
    check("shapes", arch, *SHAPES[arch].split())


def test_the_sweeps_switches_compile():
    check("switches", "sm_90")


def test_the_race_check_fails_on_the_kernel_that_raced():
    """The loop of `routed_weights` at two stages, as commit 0c3cd32 had it, from Triton 3.8 for sm_90."""
    ttgir = (Path(__file__).parent / "routed_weights.ttgir").read_text()
    assert len(find_races(ttgir, stages=2)) == 2
    assert find_races(ttgir.replace("memdesc<1x", "memdesc<2x"), stages=2) == []


def test_the_size_limits_fit_a_consumer_card():
    check("limits", "sm_89", "float16")


def test_the_features_fit_a_consumer_card():
    check("features", "sm_89")


def test_float32_follows_the_matmul_precision_setting():
    check("precision", "sm_89")


def test_fifty_lengths_compile_a_bounded_number_of_kernels():
    check("recompiles", "sm_90")
