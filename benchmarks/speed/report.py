"""Tables and the chart of a recorded run."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import docs, machine
from benchmarks.speed.record import Record, Result

_HEADLINE = ("wide", "huge", "mid", "points", "gpt2", "llama", "deep", "decode", "overlap-32", "overlap-128")
# Targets that relate two of our own results.
_RELATIONS = (
    ("wide-1-thread/forward", "wide/forward", "seconds", "at least 1.7 on two threads"),
    ("wide-1-thread/step", "wide/step", "seconds", "at least 1.7 on two threads"),
    ("wide+error/step", "wide/step", "seconds", "at most 1.3"),
    ("rows-81920/step", "rows-8192/step", "seconds", "at most 10"),
    ("rows-81920/step", "rows-8192/step", "peak_bytes", "at most 10"),
    ("layer-unrouted/step", "layer-routed/step", "seconds", "at least 8"),
    ("unrouted/step", "routed/step", "seconds", "at least 8"),
    ("routed-1024/forward", "routed-64/forward", "seconds", "at most 3"),
    ("routed-1024/step", "routed-64/step", "seconds", "at most 3"),
)


def _about(record: Record) -> str:
    about = record.content["machine"]
    cores = (
        f"{about['isa']}, {about['threads']} threads"
        if record.content["device"] == "cpu"
        else f"Triton {about['triton']}"
    )
    return f"{about['hardware']} ({cores}), torch {about['torch']}, commit {about['commit']}"


def _ratio(result: Result) -> str:
    return "" if result.speedup is None else f"{result.speedup:.1f}x"


def _target(result: Result) -> str:
    """A missed target comes with the ratio that the matmuls alone would give at the machine's peak."""
    target = result.case.target
    if target is None or result.speedup is None:
        return ""
    if result.speedup >= target:
        return f"{target}x"
    share = result.peak_share or 0  # at a small one, arithmetic is not what limits the call
    ceiling = f"; {result.speedup / share:.1f}x at peak" if share > 0.25 else ""
    return f"{target}x, **missed** ({result.speedup:.2f}x{ceiling})"


def _shape(result: Result) -> str:
    n_rows, _, n_charts, _ = result.case.shape
    return (
        f"N {n_rows}, m {n_charts}" if result.case.op == "overlap" else ", ".join(map(str, result.case.shape))
    )


def full_table(record: Record) -> str:
    header = [
        "Case",
        "N, D, m, d",
        "ms",
        "Fastest peer, ms",
        "Speed-up",
        "Target",
        "Share of peak",
        "MB",
        "Leanest peer, MB",
    ]
    rows = [
        [
            name,
            _shape(result),
            f"{1e3 * result.seconds:.4g}",
            f"{1e3 * result.peer_seconds:.4g} ({result.peer})" if result.peer_seconds else "",
            _ratio(result),
            _target(result),
            f"{result.peak_share:.0%}" if result.peak_share else "",
            f"{result.peak_bytes / 1e6:.0f}",
            "" if result.peer_bytes is None else f"{result.peer_bytes / 1e6:.0f}",
        ]
        for name, result in record.results().items()
    ]
    peak = record.content["peak_flops"]
    return f"{_about(record)}. Measured peak: {peak / 1e9:,.0f} GFLOP/s.\n\n{docs.table(header, rows)}"


def _derived(results: dict[str, Result]) -> Iterator[tuple[str, str, str]]:
    for over, under, field, target in _RELATIONS:
        if over in results and under in results:
            ratio = getattr(results[over], field) / getattr(results[under], field)
            yield f"{over} over {under}, in {field.replace('_', ' ')}", f"{ratio:.2f}", target
    if result := results.get("rows-8192/step"):
        n_rows, dim, n_charts, _ = result.case.shape
        share = result.peak_bytes / (4 * n_rows * n_charts * dim)
        yield "rows-8192/step over the [N, m, D] tensor, in bytes", f"{share:.3f}", "at most 0.1"


def derived_table(record: Record) -> str:
    return docs.table(["Ratio", "Measured", "Target"], _derived(record.results()))


def _headline(record: Record) -> list[tuple[Result, Result]]:
    results = record.results()
    return [
        (results[f"{label}/forward"], results[f"{label}/step"])
        for label in _HEADLINE
        if f"{label}/step" in results
    ]


def _draw(records: list[Record], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.2 * len(records)), layout="constrained")
    for axes, record in zip(figure.subplots(len(records), squeeze=False)[:, 0], records, strict=True):
        pairs = _headline(record)
        for side, (label, colour) in enumerate((("forward", "#1f6f8b"), ("forward and backward", "#e0893d"))):
            places = [i + 0.38 * (side - 0.5) for i in range(len(pairs))]
            bars = axes.bar(
                places, [pair[side].speedup or 0 for pair in pairs], 0.36, label=label, color=colour
            )
            axes.bar_label(bars, fmt="%.1fx", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fastest PyTorch")
        axes.set_xticks(range(len(pairs)), [forward.case.label for forward, _ in pairs])
        axes.set_ylabel("speed-up")
        axes.set_title(_about(record), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.25)
        axes.legend(frameon=False, fontsize=8, ncols=3, loc="upper left")
    figure.savefig(path, dpi=110)


def write_docs(records: list[Record]) -> None:
    sections = [f"{full_table(record)}\n\n{derived_table(record)}" for record in records]
    docs.replace_section(machine.ROOT / "docs" / "performance.md", "speed", "\n\n".join(sections))
    headlines = []
    for record in records:
        rows = [
            [forward.case.label, _shape(forward), _ratio(forward), _ratio(step)]
            for forward, step in _headline(record)
        ]
        header = ["Case", "N, D, m, d", "Forward", "Forward and backward"]
        headlines.append(f"{_about(record)}:\n\n{docs.table(header, rows)}")
    docs.replace_section(machine.ROOT / "README.md", "speed", "\n\n".join(headlines))
    _draw(records, machine.ROOT / "docs" / "images" / "speed.png")
