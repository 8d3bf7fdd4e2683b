"""What `benchmark` returns, and how it prints."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from fastatlas.checking.timing import Measurement


@dataclass(frozen=True)
class Comparison:
    """The layer beside its peers, in the forward pass or in a training step.

    Attributes:
        seconds: the layer's quickest call.
        peak_bytes: the most that this call holds at once, or None where that cannot be measured.
        speedup: the fastest peer's time over the layer's. None if no peer could run.
        peer: that peer's name.
        peers: every peer that ran, by name.
        skipped: for each peer that did not, the reason.
    """

    seconds: float
    peak_bytes: int | None
    speedup: float | None
    peer: str | None
    peers: dict[str, Measurement]
    skipped: dict[str, str]


def _line(name: str, milliseconds: str, megabytes: str, ratio: str) -> str:
    return f"{name:<32}{milliseconds:>11}{megabytes:>10}{ratio:>18}"


def _table(title: str, comparison: Comparison) -> str:
    lines = [_line(title, "ms", "peak MB", "time / fastatlas")]
    measurements = {"fastatlas": Measurement(comparison.seconds, comparison.peak_bytes)}
    measurements |= sorted(comparison.peers.items(), key=lambda item: item[1].seconds)
    for name, found in measurements.items():
        megabytes = "-" if found.peak_bytes is None else f"{found.peak_bytes / 1e6:,.1f}"
        ratio = f"{found.seconds / comparison.seconds:.2f}"
        lines.append(_line(f"  {name}", f"{1e3 * found.seconds:,.3f}", megabytes, ratio))
    lines += [f"  {name} was skipped: {reason}" for name, reason in comparison.skipped.items()]
    if comparison.speedup is None:
        lines.append("Speed-up: unknown, since no peer could run")
    else:
        lines.append(f"Speed-up: {comparison.speedup:.2f}x over the fastest peer, {comparison.peer}")
    return "\n".join(lines)


@dataclass(frozen=True)
class BenchmarkReport:
    """Printing it gives a table, with the hardware and the versions.

    Attributes:
        forward: `layer(x)` in eval mode, with no gradient.
        step: `atlas_loss`, and the gradients of x and of every parameter.
        setup: the number of rows, the layer's arguments, and the dtype that it computed in.
        machine: the hardware and the versions.
        parity: that the kernels passed `assert_parity`, or why none ran.
    """

    forward: Comparison
    step: Comparison
    setup: dict[str, Any]
    machine: dict[str, str | int]
    parity: str

    def to_dict(self) -> dict[str, Any]:
        """The same fields in plain dicts, for `json.dumps`."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        heading = [
            "{hardware} ({device}; {isa}, {threads} of {cores} threads)".format(**self.machine),
            "fastatlas {fastatlas}, torch {torch}, Triton {triton}, Python {python}".format(**self.machine),
            ", ".join(f"{name}={value}" for name, value in self.setup.items() if value is not None),
            self.parity,
        ]
        tables = _table("Forward", self.forward), _table("Training step", self.step)
        return "\n\n".join(["\n".join(heading), *tables])
