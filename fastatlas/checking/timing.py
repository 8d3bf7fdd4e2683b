"""How contenders are timed: in turns, each for a bounded time, keeping the quickest call."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from fastatlas.checking import memory

OURS = "fastatlas"
# A shared processor slows down for seconds at a time, so the contenders take turns. More turns, or longer
# ones, steady the ratios.
N_TURNS = 4
_TURN_SECONDS = 0.1
_MOST_CALLS_IN_A_TURN = 1000
_SLOW_SECONDS = 0.5  # a call this long averages over a busy spell by itself, so it gets only two turns
_OUTCLASSED = 3.0  # noise cannot put a peer this many times behind another


@dataclass(frozen=True)
class Measurement:
    """A call's time, and its peak memory in bytes, or None where that cannot be measured."""

    seconds: float
    peak_bytes: int | None


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_of(call: Callable[[], object]) -> float:
    """The time that `call` takes. It must wait for its device itself."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def trial_seconds(run: Callable[[], object], device: torch.device) -> float:
    """The quickest of a few runs."""

    def call() -> None:
        run()
        wait_for(device)

    return min(seconds_of(call) for _ in range(3))


def _measure(call: Callable[[], object], device: torch.device) -> Measurement:
    if not memory.can_measure(device):
        return Measurement(seconds_of(call), None)
    times: list[float] = []
    peak_bytes = memory.peak_bytes(lambda: times.append(seconds_of(call)), device)
    return Measurement(times[0], peak_bytes)


def first_measurement(call: Callable[[], object], device: torch.device, *, compiles: bool) -> Measurement:
    """Warm a new call up, and measure it once. For a slow call that `compiles` nothing, one run does both."""
    first = _measure(call, device)
    return _measure(call, device) if compiles or first.seconds < _SLOW_SECONDS else first


def calls_in_a_turn(seconds: float) -> int:
    """How often to repeat, in one turn, a call that takes about this many `seconds`."""
    return max(1, min(_MOST_CALLS_IN_A_TURN, round(_TURN_SECONDS / seconds)))


def needs_turn(name: str, turn: int, seconds: float, peer_seconds: Mapping[str, float]) -> bool:
    """Whether a contender whose quickest call took `seconds` is timed again in this turn, counted from 0."""
    if name in peer_seconds and seconds > _OUTCLASSED * min(peer_seconds.values()):
        return turn == 0 and seconds < _TURN_SECONDS  # a longer call's first measurement is a turn's worth
    return turn < 2 or seconds < _SLOW_SECONDS
