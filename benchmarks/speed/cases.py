"""What is timed on each kind of device, and the ratio to the fastest peer that each case must reach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

Shape = tuple[int, int, int, int]  # N, D, m, d


@dataclass(frozen=True)
class Case:
    label: str
    shape: Shape
    step: bool = False  # forward and backward
    op: Literal["mix", "overlap", "layer"] = "mix"
    target: float | None = None
    dtype: str = "float32"
    with_error: bool = False
    activation: str = "relu"
    top_k: int | None = None
    hidden_dim: int | None = None
    n_features: int | None = None
    feature_k: int | None = None
    sharp: bool = False  # most weights are subnormal or zero
    peers: Literal["all", "eager", "none"] = "all"
    threads: int | None = None
    graph: bool = False  # timed as replays of a CUDA graph, without the host
    # A layer's own targets: at most so many times its op (for one routed row, its op and the gate's matmul),
    # and at least such a share of the peak.
    most_over_op: float | None = None
    least_of_peak: float | None = None
    beside_op: bool = True  # whether a layer's op is timed too

    @property
    def name(self) -> str:
        return f"{self.label}/{'step' if self.step else 'forward'}"

    @property
    def family(self) -> str:
        """The label that this case shares with the same case in another dtype."""
        return self.label.removesuffix(f"-{self.dtype}")

    def in_dtype(self, dtype: str, target: float | None = None) -> "Case":
        """The same layer in another dtype. Its op and its share of the peak have no target there."""
        untargeted = replace(self, target=target, most_over_op=None, least_of_peak=None, beside_op=False)
        return replace(untargeted, label=f"{self.family}-{dtype}", dtype=dtype)

    @property
    def flop(self) -> int | None:
        """The method's matmuls, with the decoder run again in backward. A layer adds its others."""
        n_rows, dim, n_charts, chart_dim = self.shape
        charts = self.top_k or n_charts
        encoders = (6 if self.step else 2) * charts * chart_dim
        decoders = (8 if self.step else 2) * charts * (chart_dim + (self.hidden_dim or 0))
        gate = 2 * n_charts + 4 * charts * self.step
        features = 2 * (self.n_features or 0) + (10 if self.step else 2) * (self.feature_k or 0)
        per_element = {"mix": encoders + decoders, "layer": encoders + decoders + gate + features}
        return n_rows * dim * per_element[self.op] if self.op in per_element else None


def _both(
    label: str, shape: Shape, forward: float | None = None, step: float | None = None, **rest: Any
) -> list[Case]:
    return [Case(label, shape, False, target=forward, **rest), Case(label, shape, True, target=step, **rest)]


_CPU = {
    "wide": ((2048, 768, 32, 16), 4, 3),
    "huge": ((512, 4096, 64, 16), 4, 2.5),
    "mid": ((4096, 64, 64, 4), 6, 4),
    "points": ((16384, 3, 32, 2), 8, 4),
}
_GPU = {
    "gpt2": ((16384, 768, 32, 16), 5, 4),
    "llama": ((16384, 4096, 64, 16), 5, 4),
    "deep": ((8192, 2048, 16, 64), 2.5, 2),
    "token": ((1, 4096, 64, 16), 1, 1),
    "deep-float32": ((8192, 2048, 16, 64), 1, 1),
    "points": ((65536, 3, 32, 2), 1, 1),
    "decode": ((16, 4096, 64, 16), 1, 1),
}
_ROUTED: Shape = (4096, 768, 1024, 16)
_ROUTED_4096: Shape = (4096, 768, 4096, 16)
# The targets of layers in bfloat16. They were set for a processor that has bfloat16 units.
_BFLOAT16_FORWARD = {
    "layer-routed-4096": 3,
    "layer-routed-16384": 1.5,
    "layer-features": 1.0,
    "layer-identity": 0.9,
}


def _layer(label: str, shape: Shape, step: bool = False, **rest: Any) -> Case:
    """Forward is in eval mode. A step goes through `atlas_loss`, and so has the chart error."""
    return Case(f"layer-{label}", shape, step, "layer", with_error=step, **rest)


def _large_model_layers(wide: Shape, n_rows: int) -> Iterator[Case]:
    """In float32: many charts, many features, the identity decoder, and curved charts."""
    features = {"top_k": 2, "activation": "identity", "n_features": 16384, "feature_k": 32}
    options: dict[str, tuple[Shape, dict[str, Any]]] = {
        "routed-16384": ((n_rows, 768, 16384, 16), {"top_k": 8}),
        "features": ((n_rows // 2, 768, 256, 8), features),
        "identity": (wide, {"activation": "identity"}),
        "curved": (wide, {"hidden_dim": 32}),
    }
    for label, (shape, rest) in options.items():
        for step in (False, True):
            target = 2 if step and label == "curved" else None
            yield _layer(label, shape, step, target=target, beside_op=False, **rest)


def _in_both_dtypes(layers: Sequence[Case]) -> Iterator[Case]:
    yield from layers
    for case in layers:
        yield case.in_dtype("bfloat16", None if case.step else _BFLOAT16_FORWARD.get(case.label))


def _cpu_layers() -> Iterator[Case]:
    for label, (shape, _, _) in _CPU.items():
        most = {"wide": 1.15, "points": 2.5}.get(label)
        yield from (_layer(label, shape, step, most_over_op=most) for step in (False, True))
    yield _layer("token", (1, 768, 32, 16), most_over_op=2)
    yield _layer("token-1024", (1, 768, 1024, 16), top_k=8, most_over_op=2)
    yield _layer("token-2048", (1, 4096, 2048, 16), top_k=8, most_over_op=2)
    yield _layer("routed", _ROUTED, top_k=8, least_of_peak=0.5)
    yield _layer("routed", _ROUTED, True, top_k=8, target=2)
    yield _layer("routed-4096", _ROUTED_4096, top_k=8, least_of_peak=0.5)
    yield _layer("routed-4096", _ROUTED_4096, True, top_k=8, beside_op=False)
    yield from _large_model_layers(_CPU["wide"][0], 4096)


def _cpu_cases() -> Iterator[Case]:
    yield from _in_both_dtypes(list(_cpu_layers()))
    yield _layer("unrouted", _ROUTED, True, peers="none")
    wide = _CPU["wide"][0]
    for label, (shape, forward, step) in _CPU.items():
        yield from _both(label, shape, forward, step)
        if label == "wide":  # the layers' steps time the chart error beside the peers
            yield from _both("wide+error", shape, with_error=True, peers="none")
            yield from _both("wide-1-thread", shape, threads=1, peers="none")
    yield from _both("overlap-32", (16384, 1, 32, 1), 3, 3, op="overlap")
    yield from _both("overlap-128", (16384, 1, 128, 1), 6, 4, op="overlap")

    yield from _both("ragged-d3", (512, 1000, 100, 3), peers="none")
    yield from _both("ragged-d12", (512, 1000, 100, 12), peers="none")
    yield from _both("wide-sharp", wide, sharp=True, peers="none")
    yield from _both("wide-bfloat16", wide, 1, 1, dtype="bfloat16", peers="eager")
    for label, (shape, _, _) in _CPU.items():
        yield from _both(f"{label}-identity", shape, 1, 1, activation="identity", peers="eager")
        for dtype in ("float32", "bfloat16"):
            yield from _both(f"{label}-1-row-{dtype}", (1, *shape[1:]), 1, 1, dtype=dtype, peers="eager")

    for n_rows in (8192, 81920):
        yield Case(f"rows-{n_rows}", (n_rows, 768, 128, 8), True, peers="none")
    for n_charts in (64, 1024):
        yield from _both(f"routed-{n_charts}", (16384, 768, n_charts, 16), top_k=8, peers="none")


def _gpu_cases() -> Iterator[Case]:
    """The most important first, since a short run may be cut off."""
    dtypes = {label: "float32" if label in ("points", "deep-float32") else "bfloat16" for label in _GPU}
    layers = [
        _layer(label, shape, step, target=targets[step], dtype=dtypes[label])
        for label, (shape, *targets) in _GPU.items()
        for step in (False, True)
        if not (step and label in ("token", "decode"))
    ]
    layers[6:6] = (
        _layer("routed", _ROUTED, step, target=3, dtype="bfloat16", top_k=8) for step in (False, True)
    )
    yield from layers
    many_charts = [_layer("routed-4096", _ROUTED_4096, step, top_k=8) for step in (False, True)]
    for case in (*many_charts, *_large_model_layers(_GPU["gpt2"][0], 16384)):
        yield case.in_dtype("bfloat16", 1)
        yield replace(case, beside_op=False)
    for case in layers:
        if case.label.removeprefix("layer-") not in (
            "llama",
            "deep",
            "deep-float32",
        ):  # the host hardly counts
            yield replace(case, label=f"{case.label}-graph", graph=True, target=None)
    for n_charts in (32, 128):
        yield from _both(f"overlap-{n_charts}", (16384, 1, n_charts, 1), 3, 3, op="overlap")
    for label, (shape, _, _) in _GPU.items():
        yield from _both(label, shape, dtype=dtypes[label], peers="eager")
    yield Case("routed", _ROUTED, True, target=2, dtype="bfloat16", top_k=8, peers="eager")
    yield Case("unrouted", _ROUTED, True, dtype="bfloat16", peers="none")


def _shrunk(case: Case, number: int) -> Case:
    sizes: dict[str, Any] = {"n_features": 64, "feature_k": 2} if case.n_features else {}
    sizes |= {"hidden_dim": 8} if case.hidden_dim else {}
    return replace(case, shape=(24, 16, 8, 8), label=f"{case.label}-{number}", peers="eager", **sizes)


def cases(device: str, smoke: bool) -> list[Case]:
    """With `smoke`, the cases of both devices shrink to a rehearsal, and only one of them is compiled."""
    if not smoke:
        return list(_cpu_cases() if device == "cpu" else _gpu_cases())
    kinds = {
        (c.op, c.step, c.top_k, c.activation, c.hidden_dim, c.dtype, c.graph): c
        for c in (*_gpu_cases(), *_cpu_cases())
    }
    small = [_shrunk(case, number) for number, case in enumerate(kinds.values())]
    return [*small, Case("compiled", (24, 16, 8, 8))]


def cases_in_dtype(suite: Sequence[Case], dtype: str) -> list[Case]:
    """The suite's cases in this dtype, and its other layers converted to it."""
    chosen = {(case.family, case.step): case for case in suite if case.dtype == dtype}
    for case in suite:
        if case.op == "layer":
            chosen.setdefault((case.family, case.step), case.in_dtype(dtype))
    return list(chosen.values())


def cases_of_shape(text: str, dtype: str) -> list[Case]:
    """A layer's forward and step, for a shape written as "N,D,m,d" or "N,D,m,d,k"."""
    parts = text.split(",")
    if len(parts) not in (4, 5) or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--shape must be N,D,m,d or N,D,m,d,k in positive integers, got {text!r}")
    n_rows, dim, n_charts, chart_dim, *routing = sizes = [int(part) for part in parts]
    top_k = routing[0] if routing else None
    if top_k is not None and top_k > n_charts:
        raise ValueError(f"--shape must have k at most m, got {text!r}")
    label, shape = f"{'x'.join(map(str, sizes))}-{dtype}", (n_rows, dim, n_charts, chart_dim)
    return [_layer(label, shape, step, dtype=dtype, top_k=top_k, beside_op=False) for step in (False, True)]
