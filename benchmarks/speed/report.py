"""Tables and the chart of a recorded run."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import docs, machine
from benchmarks.speed.cases import cases
from benchmarks.speed.record import Record, Result

_DTYPES = ("float32", "bfloat16")
_PASSES = {False: ("forward", "#1f6f8b"), True: ("training step", "#e0893d")}  # by `step`: name and colour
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


def _rounded(speedup: float) -> str:
    """A loss never rounds up to 1."""
    return f"{speedup:.1f}" if speedup >= 1 else f"{min(speedup, 0.99):.2f}"


def _ratio(result: Result | None) -> str:
    """A case that we lose is in bold."""
    if result is None or result.speedup is None:
        return ""
    return f"{_rounded(result.speedup)}x" if result.speedup >= 1 else f"**{_rounded(result.speedup)}x**"


def _targets(result: Result) -> Iterator[str]:
    """A missed speed-up comes with the ratio that the matmuls alone would give at the machine's peak."""
    case, share = result.case, result.peak_share or 0
    if case.target and result.speedup:
        ceiling = f"; {result.speedup / share:.1f}x at peak" if share > 0.25 else ""  # else not the limit
        yield f"{case.target}x" + f" MISSED ({result.speedup:.2f}x{ceiling})" * (result.speedup < case.target)
    if case.most_over_op and result.over_op:
        yield f"{case.most_over_op} of its op" + " MISSED" * (result.over_op > case.most_over_op)
    if case.least_of_peak:
        yield f"{case.least_of_peak:.0%} of peak" + " MISSED" * (share < case.least_of_peak)


def _shape(result: Result) -> str:
    n_rows, _, n_charts, _ = result.case.shape
    if result.case.op == "overlap":
        return f"N {n_rows}, m {n_charts}"
    case = result.case
    extras = [f"k {case.top_k}"] if case.top_k else []
    extras += ["identity decoders"] if case.activation == "identity" else []
    extras += [f"hidden {case.hidden_dim}"] if case.hidden_dim else []
    extras += [f"top {case.feature_k} of {case.n_features} features"] if case.n_features else []
    return ", ".join([*map(str, case.shape), *extras])


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:.0f}"


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Case": lambda result: result.case.name,
    "N, D, m, d": _shape,
    "ms": lambda result: (
        f"{1e3 * result.seconds:.3g}" if result.seconds < 1 else f"{1e3 * result.seconds:.0f}"
    ),
    "Fastest peer, ms": lambda result: (
        f"{1e3 * result.peer_seconds:.4g} ({result.peer})" if result.peer_seconds else ""
    ),
    "Speed-up": _ratio,
    "Over its op": lambda result: f"{result.over_op:.2f}" if result.over_op else "",
    "Share of peak": lambda result: f"{result.peak_share:.0%}" if result.peak_share else "",
    "MB": lambda result: _megabytes(result.peak_bytes),
    "Leanest peer, MB": lambda result: _megabytes(result.peer_bytes),
    "Target": lambda result: ", ".join(_targets(result)),
}


def _table(results: Iterable[Result], *left_out: str) -> str:
    columns = {name: cell for name, cell in _COLUMNS.items() if name not in left_out}
    return docs.table(list(columns), ([cell(result) for cell in columns.values()] for result in results))


def _heading(record: Record) -> str:
    peak = record.content["peak_flops"]
    return f"{_about(record)}." + (f" Measured peak: {peak / 1e9:,.0f} GFLOP/s." if peak else "")


def full_table(record: Record) -> str:
    return f"{_heading(record)}\n\n{_table(record.results().values())}"


def _derived(results: dict[str, Result]) -> Iterator[tuple[str, str, str]]:
    for over, under, field, target in _RELATIONS:
        if over in results and under in results and getattr(results[under], field):
            ratio = getattr(results[over], field) / getattr(results[under], field)
            yield f"{over} over {under}, in {field.replace('_', ' ')}", f"{ratio:.2f}", target
    if (result := results.get("rows-8192/step")) and result.peak_bytes:
        n_rows, dim, n_charts, _ = result.case.shape
        share = result.peak_bytes / (4 * n_rows * n_charts * dim)
        yield "rows-8192/step over the [N, m, D] tensor, in bytes", f"{share:.3f}", "at most 0.1"


def derived_table(record: Record) -> str:
    return docs.table(["Ratio", "Measured", "Target"], _derived(record.results()))


def _with_peers(record: Record) -> list[Result]:
    """In the suite's order, whatever the order of the parts that the run was made in."""
    places = {case.name: place for place, case in enumerate(cases(record.content["device"], smoke=False))}
    results = [result for result in record.results().values() if result.peer]
    return sorted(results, key=lambda result: places.get(result.case.name, len(places)))


def _layers(record: Record) -> list[Result]:
    return [result for result in _with_peers(record) if result.case.op == "layer"]


def _headline(record: Record) -> dict[str, dict[tuple[str, bool], Result]]:
    """For each layer, its results by dtype and by whether they are of a step."""
    layers: dict[str, dict[tuple[str, bool], Result]] = {}
    for result in _layers(record):
        case = result.case
        layers.setdefault(case.family.removeprefix("layer-"), {})[case.dtype, case.step] = result
    return layers


def headline_table(record: Record) -> str:
    columns = [(dtype, step) for dtype in _DTYPES for step in (False, True)]
    rows = (
        [label, _shape(next(iter(results.values()))), *(_ratio(results.get(column)) for column in columns)]
        for label, results in _headline(record).items()
    )
    titles = (f"{dtype} {'step' if step else 'forward'}" for dtype, step in columns)
    return docs.table(["Case", "N, D, m, d", *titles], rows)


def _draw_dtype(axes: Axes, record: Record, dtype: str) -> None:
    layers = _headline(record)
    for step, (label, colour) in _PASSES.items():
        heights = {
            place + 0.42 * (step - 0.5): results[dtype, step].speedup
            for place, results in enumerate(layers.values())
            if (dtype, step) in results
        }
        bars = axes.bar(list(heights), list(heights.values()), 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt=_rounded, fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fastest PyTorch layer")
    axes.set_xticks(range(len(layers)), list(layers), fontsize=8, rotation=25, ha="right")
    axes.set_ylabel(f"speed-up in {dtype}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.25)


def _draw(records: list[Record], path: Path) -> None:
    figure = Figure(figsize=(9, 5.6 * len(records)), layout="constrained")
    panels = figure.subplots(len(_DTYPES) * len(records)).reshape(len(records), len(_DTYPES))
    for record, column in zip(records, panels, strict=True):
        for dtype, axes in zip(_DTYPES, column, strict=True):
            _draw_dtype(axes, record, dtype)
        column[0].set_title(_about(record), fontsize=9)
        column[0].legend(frameon=False, fontsize=8, ncols=3, loc="upper right")
    figure.savefig(path, dpi=110)


def _sections(record: Record) -> Iterator[str]:
    """A record's part of the page on speed."""
    yield _heading(record)
    for dtype in _DTYPES:
        if layers := [result for result in _layers(record) if result.case.dtype == dtype]:
            unused = () if any(result.over_op for result in layers) else ("Over its op",)
            yield from (f"The layer in {dtype}:", _table(layers, "Target", *unused))
    labels = {*_headline(record), "overlap-32", "overlap-128"}
    if ops := [result for result in _with_peers(record) if result.case.label in labels]:
        yield from ("The ops alone:", _table(ops, "Target", "Over its op"))


def write_docs(records: list[Record], root: Path = machine.ROOT) -> None:
    """Rewrite the tables and the chart in the checkout at `root`."""
    sections = [section for record in records for section in _sections(record)]
    headlines = [f"{_about(record)}:\n\n{headline_table(record)}" for record in records]
    docs.replace_section("speed", "\n\n".join(sections), root)
    docs.replace_section("headline-speed", "\n\n".join(headlines), root)
    _draw(records, root / "docs" / "images" / "speed.png")
