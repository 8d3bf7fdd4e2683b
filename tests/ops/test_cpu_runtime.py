"""Threads, fork and addressing in the C++ kernels."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fastatlas import ops
from fastatlas_kernels.cpu import extension
from tests.ops.oracle import call, problem, step

pytestmark = pytest.mark.skipif(not extension.available_isas(), reason="the C++ kernels are not built")


@pytest.fixture(autouse=True)
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def everything(shape=(1100, 100, 9, 8)):
    arguments, upstream = problem(*shape)
    results = step(arguments, upstream, backend="cpu")
    return [*results.values(), ops.overlap(arguments["alpha"].repeat(1, 8), backend="cpu")]


@pytest.mark.parametrize(
    "shape", [(1100, 100, 9, 8), (1100, 100, 9, 8, 3), (3, 700, 19, 8), (5000, 3, 19, 2)], ids=str
)
def test_same_bits_on_any_number_of_threads(cpu_kernels, shape):
    runs = []
    for n_threads in (1, 2, 3, 3):
        torch.set_num_threads(n_threads)
        runs.append(everything(shape))
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)


def test_python_threads_call_at_once():
    expected = everything()
    with ThreadPoolExecutor(3) as pool:
        assert all(
            all(map(torch.equal, expected, run)) for run in pool.map(everything, [(1100, 100, 9, 8)] * 6)
        )


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_no_openmp_runtime_is_linked():
    module = extension._load(extension.default_isa())
    assert not any(
        name in Path(module.__file__).read_bytes() for name in (b"libgomp", b"libomp", b"libtorch")
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_runs_after_its_parent_used_threads():
    torch.set_num_threads(2)
    arguments, _ = problem(1100, 100, 9, 8)
    expected = call(arguments, backend="cpu")[0]

    def worker():
        torch.set_num_threads(1)  # as a DataLoader's worker does, and as torch's own ops need
        assert torch.equal(call(arguments, backend="cpu")[0], expected)

    child = multiprocessing.get_context("fork").Process(target=worker, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_a_chart_out_of_range_is_no_address(index):
    arguments, _ = problem(9, 5, 3, 2, 2)
    arguments["charts"][7, 1] = index
    with pytest.raises(IndexError, match=rf"charts must be in \[0, 3\), got {index} in row 7"):
        call(arguments, backend="cpu")
