"""One benchmark for each contender in each case. Nothing here asserts a time: `compare` judges the ratios."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest
import torch

from benchmarks.speed import contenders
from benchmarks.speed.cases import Case
from benchmarks.speed.record import Record
from fastatlas.checking import memory, timing
from fastatlas.checking.contenders import Run
from fastatlas.checking.selection import PeerSkipped
from fastatlas_kernels.cpu import extension
from fastatlas_kernels.cpu.arguments import MultiplyAddLoop


@functools.lru_cache(maxsize=1)
def built_calls(case: Case) -> dict[str, Run]:
    """The calls of the case in hand, kept from one turn to the next. Those of the last case are dropped."""
    contenders.layer_contenders.cache_clear()
    torch.compiler.reset()
    # Each measurement of memory collects garbage, which is quick once it skips the objects that stay.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    return {}


def quickest_in_a_turn(benchmark: Any, call: Callable[[], object], about_seconds: float) -> float:
    benchmark.pedantic(call, rounds=timing.calls_in_a_turn(about_seconds))
    return about_seconds if benchmark.disabled else float(benchmark.stats.stats.min)


def readable_parameters(case: Case, contender: str, turn: int, device: str) -> dict[str, object]:
    """What pytest-benchmark saves, and what `--benchmark-group-by=param:NAME` can name."""
    options = ("op", "dtype", "top_k", "hidden_dim", "n_features", "feature_k", "activation")
    return {
        "device": device,
        "case": case.label,
        "pass": "step" if case.step else "forward",
        **dict(zip(("rows", "dim", "n_charts", "chart_dim"), case.shape, strict=True)),
        **{name: getattr(case, name) for name in options},
        "contender": contender,
        "turn": turn,
    }


@pytest.fixture
def threads(case: Case) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(case.threads or before)
    yield
    torch.set_num_threads(before)


def test_peak(benchmark: Any, turn: int, device: str, record: Record) -> None:
    """On a CPU, multiply-adds in registers. On a GPU, a large bfloat16 matmul."""
    flop = torch.zeros((), dtype=torch.float64)
    if device == "cpu":
        loop = MultiplyAddLoop(n_steps=30_000, flop=flop)

        def call() -> None:
            extension.call("multiply_add_loop", loop)
    else:
        square = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
        flop += 2 * len(square) ** 3

        def call() -> None:
            square @ square
            torch.cuda.synchronize(device)

    benchmark.group = f"{device}/peak"
    benchmark.params = dict.fromkeys(readable_parameters(Case("", (0, 0, 0, 0)), "", turn, device))
    benchmark.params |= {"device": device, "case": "peak", "turn": turn}
    seconds = quickest_in_a_turn(benchmark, call, timing.trial_seconds(call, torch.device(device)))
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


def check_finite(results: Sequence[torch.Tensor], contender: str) -> None:
    """A compiled peer can be wrong through no fault of ours, as one in bfloat16 is with torch 2.14 on AMX."""
    is_finite = all(result.isfinite().all() for result in results)
    if not is_finite and contenders.is_compiled(contender):
        raise PeerSkipped("its compiled code gives NaN or infinity")
    assert is_finite


def first_measurement(call: Run, contender: str, device: str) -> timing.Measurement:
    """Warm up and measure, and make sure that the results are finite."""
    results: list[torch.Tensor] = []

    def keep_results() -> None:
        results[:] = call()

    # Ours compiles too, on a GPU.
    compiles = contenders.is_compiled(contender) or (contender == contenders.OURS and device != "cpu")
    first = timing.first_measurement(keep_results, torch.device(device), compiles=compiles)
    check_finite(results, contender)
    return first


def take_turn(benchmark: Any, case: Case, contender: str, turn: int, device: str, record: Record) -> None:
    calls = built_calls(case)
    if contender not in calls:
        call = calls[contender] = contenders.build(case, contender, device)
        if benchmark.disabled:
            check_finite(benchmark(call), contender)
            return
        first = first_measurement(call, contender, device)
        benchmark.extra_info["peak_bytes"] = first.peak_bytes
        record.add(case, contender, first.seconds, first.peak_bytes)

    if not record.needs_turn(case, contender, turn):
        pytest.skip("timed enough: it is slow, or far behind another peer")
    seconds = quickest_in_a_turn(benchmark, calls[contender], record.seconds(case)[contender])
    record.add(case, contender, seconds, None)


@pytest.mark.usefixtures("threads", "stop_after_a_fault")
def test_speed(benchmark: Any, case: Case, contender: str, turn: int, device: str, record: Record) -> None:
    benchmark.group = f"{device}/{case.name}"
    benchmark.params = readable_parameters(case, contender, turn, device)
    if record.was_skipped(case, contender):
        pytest.skip("skipped in its first turn")
    try:
        take_turn(benchmark, case, contender, turn, device, record)
    except (PeerSkipped, RuntimeError) as error:
        if not (isinstance(error, PeerSkipped) or memory.ran_out(error)):
            raise
        reason = str(error) if isinstance(error, PeerSkipped) else "out of memory"
        record.add_skipped(case, contender, reason)
        pytest.skip(reason)
