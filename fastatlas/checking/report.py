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
    """What `benchmark` returns. Printing it gives a table, with the hardware and the versions.

    `forward` and `step` each compare the layer with its plain PyTorch peers, and have these attributes:

    - `seconds` is the time of the layer's quickest call.
    - `peak_bytes` is the most memory that one call holds, results included. It is measured on a GPU, and on a
      CPU under Linux. Elsewhere it is None.
    - `speedup` is the fastest peer's time over the layer's, and `peer` is that peer's name. Both are None if
      no peer could run.
    - `peers` has the `seconds` and `peak_bytes` of each peer that ran, by its name.
    - `skipped` has the reason for each peer that did not.

    Attributes:
        forward: the comparison for `layer(x)` in eval mode, with no gradient.
        step: the comparison for `atlas_loss` with the gradients of x and of every parameter.
        setup: the number of rows, the layer's arguments, and the dtype that it computed in.
        machine: the hardware and the versions.
        parity: a sentence that says that the kernels passed `assert_parity`, or why none ran.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2), torch.randn(100, 16)
        >>> layer.initialize(x)
        >>> report = fastatlas.benchmark(layer, x, compile_peers=False, progress=False)
        >>> fastest_peer = report.step.peers[report.step.peer]
        >>> report.step.speedup == fastest_peer.seconds / report.step.seconds
        True
    """

    forward: Comparison
    step: Comparison
    setup: dict[str, Any]
    machine: dict[str, str | int]
    parity: str

    def to_dict(self) -> dict[str, Any]:
        """Turn the report into plain dicts, for `json.dumps`.

        Returns:
            A dict with a key for each of the report's attributes.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2), torch.randn(100, 16)
            >>> layer.initialize(x)
            >>> report = fastatlas.benchmark(layer, x, compile_peers=False, progress=False)
            >>> list(report.to_dict())
            ['forward', 'step', 'setup', 'machine', 'parity']
        """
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
