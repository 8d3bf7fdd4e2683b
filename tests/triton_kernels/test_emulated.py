"""Executes the compiled kernels on the CPU, which shows what Triton's interpreter cannot."""

import pytest

from tests.triton_kernels.processes import run_without_interpreter

pytest.importorskip("triton")
pytest.importorskip("ttsem", reason="needs `pip install --no-deps --ignore-requires-python ttsem==0.1.0`")
pytestmark = pytest.mark.slow


def test_every_compiled_kernel_matches_float64_in_bounds_and_with_no_race():
    assert "largest relative error" in run_without_interpreter("benchmarks.gpu.emulated")


def test_planted_faults_are_caught():
    assert "from overlap_sums" in run_without_interpreter("tests.triton_kernels.planted")
