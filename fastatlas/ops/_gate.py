"""The gate (logits, top-k and softmax): its backward pass, its operators, and its public function."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas._blocks import in_blocks
from fastatlas._torch import at_least_float32, exact_linear
from fastatlas.ops import _frame, dispatch
from fastatlas.ops._library import Operator, as_rows
from fastatlas_kernels.interface import (
    Gate,
    GateBackwardCall,
    GateCall,
    GateGradients,
    gate_gradients,
    gate_outputs,
)


def _gradients(
    call: GateCall, saved: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], needed: Collection[str]
) -> dict[str, Tensor]:
    alpha, charts = saved
    grad_alpha, _, grad_entropy = grads[:3]
    backward = GateBackwardCall(
        forward=call,
        alpha=alpha,
        charts=None if call.top_k is None else charts,
        grad_alpha=torch.zeros_like(alpha) if grad_alpha is None else grad_alpha,
        grad_entropy=grad_entropy if call.with_entropy else None,
        need_grad_x="x" in needed,
    )
    return dict(zip(GateGradients._fields, _GATE_BACKWARD.dispatch(backward), strict=True))


_GATE = Operator(
    "gate",
    GateCall,
    returns="(Tensor alpha, Tensor charts, Tensor entropy, Tensor tracked_alpha, Tensor tracked_charts)",
    run="gate_forward",
    fake=gate_outputs,
    gradients=_gradients,
    saved_outputs=slice(2),  # alpha and charts
    non_differentiable=lambda call: (1, 3, 4) if call.with_entropy else (1, 2, 3, 4),
    buffers=("temperature", "centre", "scale"),
)
_GATE_BACKWARD = Operator(
    "gate_backward",
    GateBackwardCall,
    returns="(Tensor, Tensor, Tensor)",
    run="gate_backward",
    fake=gate_gradients,
)


class GateResult(NamedTuple):
    alpha: Tensor  # [..., m], or [..., k] with top_k
    charts: Tensor | None  # [..., k] with top_k
    entropy: Tensor | None  # [...], if it was asked for
    # What to feed a tracker: the first two again or, with `n_tracked`, those of that many charts.
    tracked_alpha: Tensor
    tracked_charts: Tensor | None


def as_affine(terms: Gate) -> tuple[Tensor, Tensor]:
    """The weight [m, D] and the bias [m] of the logits, in at least float32."""
    weight = at_least_float32(terms.weight)
    bias = weight.new_zeros(weight.shape[0]) if terms.bias is None else terms.bias.to(weight.dtype)
    if terms.temperature is None:
        return weight, bias
    scaled = weight * (2 * terms.temperature.reciprocal())
    return scaled, bias - (scaled * weight).sum(-1) / 2


def from_logits(
    logits: Tensor,
    mask: Tensor | None,
    top_k: int | None,
    *,
    with_entropy: bool = False,
    n_tracked: int | None = None,
) -> GateResult:
    """What the gate does after its logits [..., m], in plain PyTorch."""
    charts = None
    if top_k is not None:
        logits, charts = reference._largest(logits, n_tracked or top_k)
    tracked = None
    if charts is not None and n_tracked is not None:
        tracked = _masked_softmax(reference._trimmed(logits.detach()), charts, mask)
        logits, charts = logits[..., :top_k], charts[..., :top_k].contiguous()
    logits = reference._trimmed(logits)
    alpha, charts = _masked_softmax(logits, charts, mask)
    entropy = -(alpha * logits.log_softmax(-1)).sum(-1) if with_entropy else None
    tracked_alpha, tracked_charts = (alpha, charts) if tracked is None else tracked
    return GateResult(alpha, charts, entropy, tracked_alpha, tracked_charts)


def _masked_softmax(
    logits: Tensor, charts: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """alpha and the charts. As in the kernels, a masked row gets zero weights on charts 0 to k - 1."""
    alpha = logits.softmax(-1)
    if mask is None:
        return alpha, charts
    if charts is not None:
        charts = torch.where(mask[..., None], charts, torch.arange(charts.shape[-1], device=charts.device))
    return torch.where(mask[..., None], alpha, 0), charts


def run_gate(
    x: Tensor,
    terms: Gate,
    top_k: int | None,
    backend: str,
    *,
    with_entropy: bool = False,
    n_tracked: int | None = None,
) -> GateResult:
    """Every form of the op. `n_tracked` is None, or above `top_k` and at most m."""
    weight, bias, temperature, mask, centre, scale = terms
    _checks.gate(x, weight, bias, top_k)
    n_charts, dim = weight.shape
    _checks.top_k(n_tracked, n_charts, "n_tracked")
    chosen = dispatch.choose(backend, dispatch.more_demanding(x, weight), n_charts, dim=dim, routed=True)
    if chosen == "reference":
        rows = x if centre is None or scale is None else _frame.enter(x, centre, scale, mask)

        def formula(rows: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor) -> GateResult:
            dtype = torch.promote_types(rows.dtype, weight.dtype)
            logits = exact_linear(rows.to(dtype), weight.to(dtype), bias.to(dtype))
            return from_logits(logits, mask, top_k, with_entropy=with_entropy, n_tracked=n_tracked)

        return GateResult(*in_blocks(formula, [rows, mask], as_affine(terms), held_per_row=n_charts))

    _checks.buffers(x, temperature=(temperature, ()), centre=(centre, (dim,)), scale=(scale, ()))
    if bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    call = GateCall(
        backend=chosen,
        x=as_rows(x),
        weight=weight,
        bias=bias,
        temperature=None if temperature is None else temperature.float(),
        mask=None if mask is None else mask.reshape(-1),
        centre=None if centre is None else centre.float(),
        scale=None if scale is None else scale.float(),
        top_k=None if top_k is None else int(top_k),
        n_tracked=n_tracked,
        with_entropy=with_entropy,
    )
    alpha, charts, entropy, tracked_alpha, tracked_charts = _GATE(call)

    alpha = _shaped_like(x, alpha)
    charts = None if top_k is None else _shaped_like(x, charts)
    if not with_entropy:
        entropy = None
    elif x.ndim != 2:
        entropy = entropy.view(x.shape[:-1])
    if n_tracked is None:
        return GateResult(alpha, charts, entropy, alpha, charts)
    return GateResult(alpha, charts, entropy, _shaped_like(x, tracked_alpha), _shaped_like(x, tracked_charts))


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    """`rows` [N, width] with the leading dimensions of x."""
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def gate(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, top_k: int | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor | None]:
    """Give each row its weights on the m charts, `alpha = softmax(x @ weight.T + bias)`.

    The result is as accurate as float32 under any autocast or TF32 setting. A logit that is 50 or more below
    its row's largest gets a weight of exactly 0, since subnormal numbers would slow the mix.

    Args:
        x: the rows, `[..., D]`.
        weight: a row of weights for each chart, `[m, D]`, in any float dtype.
        bias: a bias for each chart, `[m]`, or None.
        top_k: if given, take the softmax over only each row's k largest logits. The kernels then never hold
            all m logits.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        The pair (alpha, charts). alpha is `[..., m]` in at least float32, and charts is None. With `top_k`,
            both are `[..., k]`, and charts holds int64 indices. The largest logit comes first, and the lower
            index wins a tie.

    Example:
        >>> x = torch.tensor([[1.0, 0.0, 1.0]])
        >>> fastatlas.ops.gate(x, torch.eye(3), None, top_k=2)
        (tensor([[0.5000, 0.5000]]), tensor([[0, 2]]))
    """
    result = run_gate(x, Gate(weight, bias), top_k, backend)
    return result.alpha, result.charts
