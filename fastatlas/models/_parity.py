"""How far each backend is from the float64 reference, on a user's own layer and batch."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._torch import without_autocast
from fastatlas.layer import AtlasAutoencoder
from fastatlas.ops import backends, dispatch


@dataclass(frozen=True)
class ParityReport:
    """Printing it gives a table.

    Attributes:
        errors: `errors[backend][quantity]` is |ours - exact| / |exact|, in the 2-norm. The quantities are
            "x_hat", "chart_error", "x.grad" and "<parameter>.grad".
        skipped: for each backend that cannot run this layer here, the reason.
    """

    errors: dict[str, dict[str, float]]
    skipped: dict[str, str]

    def __str__(self) -> str:
        quantities = list(next(iter(self.errors.values()), {}))
        width = max(map(len, quantities), default=0)
        lines = [" " * width + "".join(f"{backend:>11}" for backend in self.errors)]
        for quantity in quantities:
            cells = "".join(f"{errors[quantity]:11.1e}" for errors in self.errors.values())
            lines.append(f"{quantity:<{width}}{cells}")
        return "\n".join([*lines, *self.skipped.values()])


def _copy_on(layer: AtlasAutoencoder, backend: str) -> AtlasAutoencoder:
    """A copy in eval mode that shares nothing with `layer`, and has no tracker."""
    copied = copy.deepcopy(layer, {id(layer.overlap): None})
    copied.backend = backend
    return copied.eval().requires_grad_()


def _results(
    layer: AtlasAutoencoder, x: Tensor, mask: Tensor, upstream: Sequence[Tensor], chunk: int
) -> dict[str, Tensor]:
    """The outputs for rows x [N, D], and all gradients, given those of x_hat and the chart error."""
    parameters = dict(layer.named_parameters())
    totals = [torch.zeros_like(parameter, dtype=torch.float64) for parameter in parameters.values()]
    pieces = []
    for rows, counts, *grads in zip(*(t.split(chunk) for t in (x, mask, *upstream)), strict=True):
        rows = rows.detach().requires_grad_()
        output = layer(rows, counts, return_details=True)
        outputs = output.x_hat, output.chart_error
        with without_autocast(x.device):
            grad_x, *found = torch.autograd.grad(
                outputs,
                (rows, *parameters.values()),
                [grad.to(tensor.dtype) for grad, tensor in zip(grads, outputs, strict=True)],
                materialize_grads=True,
            )
        pieces.append([tensor.detach()[counts] for tensor in (*outputs, grad_x)])
        totals = [total + grad for total, grad in zip(totals, found, strict=True)]
    names = ["x_hat", "chart_error", "x.grad", *(f"{name}.grad" for name in parameters)]
    return dict(zip(names, [*map(torch.cat, zip(*pieces, strict=True)), *totals], strict=True))


@torch.inference_mode(False)
@torch.enable_grad()
def check_parity(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None = None) -> ParityReport:
    """Run copies of `layer` on x [..., D] with every backend that can, and compare them with float64.

    The backends run in the layer's dtype, and under autocast if that is on. The "reference" column is plain
    PyTorch at that precision, to compare the others with. The layer itself is not touched.

    Args:
        layer: the layer to check.
        x: the rows, [..., D].
        mask: [...], true for the rows that count.

    Returns:
        A `ParityReport`, which prints as a table.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(16, 4, 2), torch.randn(100, 16)
        >>> fastatlas.check_parity(layer, x).errors["reference"]["x_hat"] < 1e-5
        True
    """
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, got {type(layer).__name__}")
    layer._check_input("x", x, layer.dim)
    _checks.row_mask(mask, "x", x)
    x = x.detach().clone().reshape(-1, layer.dim)
    mask = torch.ones_like(x[:, 0], dtype=torch.bool) if mask is None else mask.flatten() != 0
    # Values that every dtype holds exactly. Dividing by the scale gives both outputs a similar share.
    generator = torch.Generator().manual_seed(0)
    grad_x_hat, grad_error = (
        torch.randn(shape, generator=generator, device="cpu").bfloat16().to(x.device)
        for shape in (x.shape, x.shape[:1])
    )
    upstream = grad_x_hat, grad_error.float() / layer.scale.float()
    feature_width = max(layer.n_features or 0, (layer.feature_k or 0) * layer.dim)
    floats_per_row = max((layer.top_k or layer.n_charts) * layer.dim, layer.n_charts, feature_width)
    chunk = max(1, backends.REFERENCE_CHUNK // floats_per_row)
    exact = _results(_copy_on(layer, "reference").double(), x.double(), mask, upstream, chunk)

    errors, skipped = {}, {}
    for backend in ("triton", "cpu", "reference"):
        try:
            dispatch.choose(
                backend, x, layer.n_charts, layer.chart_dim, layer.dim, routed=layer.top_k is not None
            )
            if layer.dictionary is not None:
                dispatch.choose_for_features(backend, x, layer.dictionary.enc_weight)
        except RuntimeError as obstacle:
            skipped[backend] = str(obstacle).removesuffix(dispatch.ADVICE)
            continue
        rows_at_once = chunk if backend == "reference" else max(1, len(x))
        found = _results(_copy_on(layer, backend), x, mask, upstream, rows_at_once)
        errors[backend] = {name: _relative_error(found[name], exact[name]) for name in exact}
    return ParityReport(errors, skipped)


def _relative_error(found: Tensor, exact: Tensor) -> float:
    """The absolute error where the exact value is all zeros."""
    return float((found - exact).norm()) / (float(exact.norm()) or 1.0)
