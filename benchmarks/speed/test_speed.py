"""One benchmark for each contender in each case. Nothing here asserts a time: `compare` judges the ratios."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from benchmarks.memory import peak_bytes
from benchmarks.speed import contenders
from benchmarks.speed.cases import Case
from benchmarks.speed.record import Record
from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import MultiplyAddLoop


@functools.lru_cache(maxsize=1)
def built_calls(case: Case) -> dict[str, contenders.Call]:
    """The calls of the case in hand, kept from one turn to the next."""
    torch.compiler.reset()  # or the compiler would reach its limit of recompilations, and run eagerly
    return {}


def least_seconds(benchmark: Any, call: Callable[[], object], device: str) -> float:
    """The quickest of enough calls to fill a quarter of a second (a tenth on a GPU)."""
    start = time.perf_counter()
    call()
    budget = 0.25 if device == "cpu" else 0.1
    benchmark.pedantic(call, rounds=max(1, min(2000, round(budget / (time.perf_counter() - start)))))
    return float(benchmark.stats.stats.min)


@pytest.fixture
def threads(case: Case) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(case.threads or before)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("turn", range(8))
def test_peak(benchmark: Any, turn: int, device: str, record: Record) -> None:
    """On a CPU, multiply-adds in registers. On a GPU, a large bfloat16 matmul."""
    flop = torch.zeros((), dtype=torch.float64)
    if device == "cpu":
        loop = MultiplyAddLoop(n_steps=30_000, flop=flop)
        seconds = least_seconds(benchmark, lambda: extension.call("multiply_add_loop", loop), device)
    else:
        square = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
        flop += 2 * len(square) ** 3
        seconds = least_seconds(benchmark, lambda: (square @ square, torch.cuda.synchronize(device)), device)
    record.add_peak(float(flop) / seconds)


@pytest.fixture
def stop_after_a_fault(case: Case, contender: str, device: str, record: Record) -> Iterator[None]:
    """After a fault, every call to the GPU fails. `--resume` leaves its cause for last."""
    yield
    try:
        if device != "cpu":
            torch.cuda.synchronize(device)
    except RuntimeError as fault:
        record.add_fault(case, contender)
        pytest.exit(f"\nFAILED {case.name}/{contender}: {fault}", returncode=1)


@pytest.mark.usefixtures("threads", "stop_after_a_fault")
def test_speed(benchmark: Any, case: Case, contender: str, turn: int, device: str, record: Record) -> None:
    benchmark.group = case.name
    if turn and record.is_outclassed(case, contender):
        pytest.skip("far slower than another peer")
    calls, memory = built_calls(case), None
    try:
        if contender not in calls:
            call = contenders.build(case, contender, device)
            assert all(result.isfinite().all() for result in call())
            memory = benchmark.extra_info["peak_bytes"] = peak_bytes(call, device)
            calls[contender] = call
        record.add(case, contender, least_seconds(benchmark, calls[contender], device), memory)
    except torch.OutOfMemoryError:
        record.add_out_of_memory(case, contender)
        pytest.skip("it does not fit this GPU")
