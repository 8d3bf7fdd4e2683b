"""Compiles what the real launchers would launch, for GPUs that need not be there."""

import warnings
from pathlib import Path

import pytest

from benchmarks.gpu.races import find_races
from tests.triton_kernels.processes import run_without_interpreter

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# Each target gets every shape, but only a sample of the variants: a kernel takes seconds to compile.
SHAPES = {
    "sm_75": "gpt2",
    "sm_80": "gpt2+error llama deep decode points",
    "sm_86": "gpt2+error",
    "sm_89": "gpt2+error llama deep decode points",
    "sm_90": "gpt2+error llama deep decode deep-float32 points+error routed+error overlap",
    "sm_100": "gpt2+error llama",
    "sm_120": "gpt2+error",
    "gfx942": "gpt2+error llama deep decode points routed+error overlap",
}


def check(*arguments):
    printed = run_without_interpreter("tests.triton_kernels.compiled", *arguments)
    for inefficiency in dict.fromkeys(printed.splitlines()):
        warnings.warn(inefficiency, stacklevel=2)


@pytest.mark.parametrize("arch", SHAPES)
def test_the_benchmark_shapes_fit_and_use_tensor_cores(arch):
    check("shapes", arch, *SHAPES[arch].split())


def test_float32_at_the_largest_d_uses_tensor_cores():
    check("shapes", "sm_90", "deepest-float32")


def test_curved_charts_compile():
    check("shapes", "sm_90", "gpt2+error+curved")


def test_the_gates_loops_for_16_bit_weights_are_short():
    printed = run_without_interpreter("tests.triton_kernels.compiled", "gate_loops", "sm_90")
    counts = dict(line.split(": ") for line in printed.splitlines())
    assert int(counts.pop("dense gate, torch.float16")) <= 303  # the one that misses the goal
    assert len(counts) == 5 and max(map(int, counts.values())) <= 300, printed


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
