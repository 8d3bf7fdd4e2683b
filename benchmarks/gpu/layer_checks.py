"""What users call, on the GPU: the layer, a captured step, `torch.compile`, `attach` and `fit`."""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import fastatlas
from benchmarks.gpu.cases import SHAPES, Case, judge, relative_error
from benchmarks.gpu.checks import RAGGED, sized
from benchmarks.gpu.runner import Part
from benchmarks.graphs import captured
from benchmarks.speed import cases, layers
from fastatlas import AtlasAutoencoder
from fastatlas._torch import without_tf32
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.ladder import Ladder
from fastatlas.fitting.region import Region
from fastatlas.fitting.source import Source


def build(case: Case, device: str, hidden_dim: int | None = None) -> tuple[AtlasAutoencoder, Tensor, Tensor]:
    """A tracking layer on the Triton kernels, its rows, and a mask."""
    torch.manual_seed(0)
    shape = case.n_rows, case.dim, case.n_charts, case.chart_dim
    timed_case = cases.Case("", shape, True, dtype=case.dtype, top_k=case.top_k, hidden_dim=hidden_dim)
    layer, x = layers.random_layer(timed_case, device)
    layer.backend = "triton"
    layer.overlap = fastatlas.OverlapTracker(case.n_charts, momentum=0.05, backend="triton", device=device)
    return layer, x, torch.arange(case.n_rows, device=device) % 5 != 1


def step(
    layer: AtlasAutoencoder, x: Tensor, mask: Tensor, run: Callable[..., Tensor] | None = None
) -> list[Tensor]:
    x = x.detach().requires_grad_()
    loss = (run or _loss)(layer, x, mask)
    return [loss.detach(), *torch.autograd.grad(loss, [x, *layer.parameters()])]


def _loss(layer: AtlasAutoencoder, x: Tensor, mask: Tensor) -> Tensor:
    return fastatlas.atlas_loss(x, layer(x, mask, return_details=True), entropy_weight=0.1).total


def _overlap(layer: AtlasAutoencoder) -> Tensor:
    assert layer.overlap is not None
    return layer.overlap.compute()


@torch.no_grad()
def leave_the_corners(layer: AtlasAutoencoder, x: Tensor) -> None:
    """Turn each ReLU on, or off, for every row.

    Where rounding flips a few of them, a gradient's error is luck, ours and PyTorch's alike. The ops' checks
    cover ReLUs that differ from row to row, on inputs that cannot flip.
    """
    rows, weight = (x - layer.shift) / layer.scale, layer.enc_weight.float()
    swing = torch.einsum("nj,mdj->nmd", rows, weight) - torch.einsum("mj,mdj->md", layer.row_origin, weight)
    reach = swing.abs().amax(0)
    layer.enc_bias.copy_(1.5 * reach * torch.where(layer.enc_bias < 0, -1, 1))
    reach = torch.einsum("mjd,md->mj", layer.dec_weight.float().abs(), 2.5 * reach + layer.code_origin.abs())
    layer.dec_bias.copy_(1.5 * reach * torch.where(layer.dec_bias < 0, -1, 1))


def parity(case: Case, autocast: bool, device: str) -> dict[str, float]:
    """Every row's output and every gradient against float64, then W, and the same bits twice."""
    dtype = getattr(torch, case.dtype)
    layer, x, mask = build(replace(case, dtype="float32") if autocast else case, device)
    leave_the_corners(layer, x)
    x[~mask] = torch.nan
    with torch.autocast(device, dtype, enabled=autocast):
        errors = fastatlas.check_parity(layer, x, mask).errors
        assert all(map(torch.equal, step(layer, x, mask), step(layer, x, mask))), "two runs differ"
    exact = copy.deepcopy(layer).double()
    exact.backend, exact.overlap = "reference", fastatlas.OverlapTracker(case.n_charts, backend="reference")
    alpha, charts = exact._overlap_weights(x.double(), mask)
    exact.overlap.update(alpha, mask, charts=charts)
    assert (error := relative_error(_overlap(layer), _overlap(exact))) < 1e-3, f"W is off by {error:.3g}"
    # One routing choice that rounding flips, for us and not for PyTorch, moves a gradient this far.
    flip = (case.n_rows * case.top_k) ** -0.5 / 4 if case.top_k else 0.0
    plain = {name: max(error, flip * name.endswith("grad")) for name, error in errors["reference"].items()}
    return judge(errors["triton"], plain, dtype, max(case.n_rows, case.dim))


def curved_parity(case: Case, device: str) -> None:
    """Curved charts, which reach the kernels through `decode_mix`."""
    layer, x, mask = build(case, device, hidden_dim=32)
    fastatlas.assert_parity(layer, x, mask)


def replay(case: Case, device: str) -> None:
    """Capture fails on a host synchronisation, and a replay on other data shows anything baked in."""
    layer, x, mask = build(case, device)
    run = captured(partial(step, layer, x, mask), device)
    x.copy_(x.flip(1))
    mask.logical_not_()
    eager = copy.deepcopy(layer)
    for _ in range(2):
        assert all(map(torch.equal, run(), step(eager, x, mask))), "the replay differs from an eager step"
    assert torch.equal(_overlap(layer), _overlap(eager)), "the replay tracks another W"


def compiled(case: Case, device: str) -> None:
    layer, x, mask = build(replace(case, dtype="float32"), device)
    eager = copy.deepcopy(layer)
    run = torch.compile(_loss, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    found, expected = [*step(layer, x, mask, run), _overlap(layer)], [*step(eager, x, mask), _overlap(eager)]
    assert max(map(relative_error, found, expected)) < 1e-4


@torch.no_grad()
def attached(case: Case, device: str) -> None:
    layer, x, mask = build(case, device)
    model = torch.nn.Sequential(torch.nn.Identity())
    with fastatlas.attach(model, "0", layer, mode="replace", mask=lambda x: mask):
        spliced = model(x)
    with fastatlas.attach(model, "0", layer, mask=lambda x: mask) as tracker:
        model(x)
    assert relative_error(tracker.compute(), _overlap(layer)) < 1e-12
    assert torch.equal(spliced, layer(x, mask))


def fitted(top_k: int | None, n_rows: int, steps: int, device: str) -> dict[str, object]:
    """A circle, with TF32 on. Without GUDHI, `fit`'s stages but for those that read a nerve."""
    angle = torch.linspace(0, 2 * torch.pi, n_rows, device=device)
    x = torch.stack([angle.cos(), angle.sin(), angle.sin() ** 2], 1)
    torch.set_float32_matmul_precision("high")
    try:
        if importlib.util.find_spec("gudhi") is None:
            layer, betti = _fitted_without_reading(x, top_k, steps), None
        else:
            result = fastatlas.fit(x, 1, steps=steps, top_k=top_k, backend="triton", progress=False)
            layer, betti = result.layer, result.topology.betti
    finally:
        torch.set_float32_matmul_precision("highest")
    unexplained = float((layer(x).detach() - x).square().sum(1).mean() / x.var(0).sum())
    assert betti in (None, (1, 1, 0)) and unexplained < 0.01, (betti, unexplained)
    return {"betti": betti, "unexplained_variance": unexplained}


def _fitted_without_reading(x: Tensor, top_k: int | None, steps: int) -> AtlasAutoencoder:
    rng = np.random.default_rng(0)
    with without_tf32():
        dataset = Dataset(Source(x, 0), 1, 1, None, rng)
        region = Region(dataset.regions.rows[0])
        cover = region.in_data_frame(Ladder(region.points).trained_cover(24, rng))
    assert len(dataset.training) + len(dataset.held_out) == len(x), "a clean circle has outliers"
    layer = AtlasAutoencoder(3, len(cover.centres), 1, top_k=top_k, backend="triton", device=x.device)
    layer.initialize(dataset.training, cover=dataset.in_data_units(cover))
    fastatlas.train(layer, dataset.batches(256, rng), steps=steps, sample_rows=0, progress=False)
    return layer


def features(n_rows: int, dim: int, n_features: int, top_k: int, device: str) -> dict[str, float]:
    """Against float64, on small integers and distinct biases, so that no rounding can change the choice."""
    torch.manual_seed(0)
    x, encoder = (torch.randint(-1, 2, (n, dim), device=device) for n in (n_rows, n_features))
    bias = torch.arange(n_features, device=device) / n_features
    decoder, upstream = (torch.randn(n, dim, device=device) for n in (n_features, n_rows))

    def results(dtype: torch.dtype, backend: str) -> list[Tensor]:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, encoder, bias, decoder)]
        y = fastatlas.ops.top_features(*inputs, top_k=top_k, backend=backend)[0]
        return [y.detach(), *torch.autograd.grad(y, inputs, upstream.to(dtype))]

    names, exact = ("y", "x.grad", "We.grad", "be.grad", "Wd.grad"), results(torch.float64, "reference")
    ours, plain = (
        dict(zip(names, map(relative_error, results(torch.float32, backend), exact), strict=True))
        for backend in ("triton", "reference")
    )
    return judge(ours, plain, torch.float32, max(n_rows, dim))


def run_layer(part: Part) -> None:
    tasks: dict[str, Callable[[], object]] = {}
    # Cut down for a rehearsal, most of these would be the same layer.
    for name in ("points", "routed") if part.rehearse else SHAPES:
        tasks[name] = partial(parity, sized(SHAPES[name], part.rehearse), False, part.device)
    for name in ("split",) if part.rehearse else ("split", "small", "routed"):
        for dtype, autocast in (("float32", False), ("bfloat16", True), ("float16", True)):
            case = sized(replace(RAGGED[name], dtype=dtype), part.rehearse)
            tasks[f"ragged {name}, {dtype}{' autocast' * autocast}"] = partial(
                parity, case, autocast, part.device
            )
    for name, dtype in (("split", "bfloat16"), ("routed", "float32")):
        case = sized(replace(RAGGED[name], dtype=dtype), part.rehearse)
        tasks[f"curved {name}, {dtype}"] = partial(curved_parity, case, part.device)
    sizes = (19, 24, 64, 5) if part.rehearse else (4099, 768, 8192, 32)
    tasks["features"] = partial(features, *sizes, part.device)
    part.run(tasks)


def run_uses(part: Part) -> None:
    tasks: dict[str, Callable[[], object]] = {}
    for check, names in (
        (replay, ("one launch", "few rows", "small", "routed")),
        (attached, ("split", "routed")),
        (compiled, ("split", "routed")),
    ):
        for name in names:
            tasks[f"{check.__name__}, {name}"] = partial(
                check, sized(RAGGED[name], part.rehearse), part.device
            )
    sizes = (120, 1) if part.rehearse else (4000, 100)
    for top_k in (None,) if part.rehearse else (None, 4):
        tasks[f"fit, top_k={top_k}"] = partial(fitted, top_k, *sizes, part.device)
    part.run(tasks)
