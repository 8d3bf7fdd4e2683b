"""The gate: logits, top-k and softmax. From the operator and its backward down to the public function."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas._precision import at_least_float32, exact_linear, without_autocast
from fastatlas.ops import _frame, backends
from fastatlas.ops._library import Operator, as_rows, carried_over
from fastatlas_kernels.interface import Gate, gate_gradients, gate_outputs


class _GateCall(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    top_k: int | None
    with_entropy: bool
    keep_x: bool
    backend: str
    temperature: Tensor | None = None
    mask: Tensor | None = None
    centre: Tensor | None = None
    scale: Tensor | None = None


class _BackwardCall(NamedTuple):
    grad_alpha: Tensor
    grad_entropy: Tensor | None
    x: Tensor
    weight: Tensor
    alpha: Tensor
    charts: Tensor | None
    need_grad_x: bool
    backend: str
    temperature: Tensor | None = None
    mask: Tensor | None = None
    centre: Tensor | None = None
    scale: Tensor | None = None


def _forward(call: _GateCall) -> tuple[Tensor, ...]:
    terms = Gate(call.weight, call.bias, call.temperature, call.mask, call.centre, call.scale)
    return tuple(
        backends.load(call.backend).gate_forward(call.x, terms, call.top_k, call.with_entropy, call.keep_x)
    )


def _backward(call: _BackwardCall) -> tuple[Tensor, Tensor, Tensor]:
    terms = Gate(call.weight, None, call.temperature, call.mask, call.centre, call.scale)
    with without_autocast(call.x.device):
        return backends.load(call.backend).gate_backward(
            call.grad_alpha, call.grad_entropy, call.x, terms, call.alpha, call.charts, call.need_grad_x
        )


def _gradients(
    call: _GateCall, kept: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], needed: Collection[str]
) -> dict[str, Tensor]:
    alpha, charts = kept
    backward = carried_over(
        _BackwardCall,
        call,
        grad_alpha=torch.zeros_like(alpha) if grads[0] is None else grads[0],
        grad_entropy=grads[2] if call.with_entropy else None,
        alpha=alpha,
        charts=None if call.top_k is None else charts,
        need_grad_x="x" in needed,
    )
    return dict(zip(("x", "weight", "bias"), _BACKWARD.dispatch(backward), strict=True))


_BACKWARD = Operator(
    "gate_backward",
    _BackwardCall,
    "(Tensor, Tensor, Tensor)",
    _backward,
    lambda call: gate_gradients(call.x, call.weight, call.need_grad_x),
)
_GATE = Operator(
    "gate",
    _GateCall,
    "(Tensor alpha, Tensor charts, Tensor entropy, Tensor rows)",
    _forward,
    lambda call: tuple(
        gate_outputs(call.x, call.weight.shape[0], call.top_k, call.with_entropy, call.keep_x)
    ),
    gradients=_gradients,
    kept=slice(2),
    stand_in=lambda call, outputs: call._replace(x=outputs[3]) if call.keep_x else call,
    inert=lambda call: (1, 3) if call.with_entropy else (1, 2, 3),
    constants=("temperature", "centre", "scale"),
)


class Weighed(NamedTuple):
    alpha: Tensor
    charts: Tensor | None
    entropy: Tensor | None
    kept_x: Tensor | None = None  # a copy of x [N, D], if the kernels were asked for one


def as_affine(terms: Gate) -> tuple[Tensor, Tensor]:
    """The weight [m, D] and the bias [m] of the logits, in at least float32."""
    weight = at_least_float32(terms.weight)
    bias = weight.new_zeros(weight.shape[0]) if terms.bias is None else terms.bias.to(weight.dtype)
    if terms.temperature is None:
        return weight, bias
    scaled = weight * (2 * terms.temperature.reciprocal())
    return scaled, bias - (scaled * weight).sum(-1) / 2


def weigh_logits(
    logits: Tensor, charts: Tensor | None, mask: Tensor | None, top_k: int | None, with_entropy: bool
) -> Weighed:
    """What follows the logits, in plain PyTorch. They are [..., m], or already those of `charts` [..., k]."""
    if top_k is not None and charts is None:
        logits, charts = reference._largest(logits, top_k)
    logits = reference._trimmed(logits)
    alpha = logits.softmax(-1)
    if mask is not None:
        alpha = torch.where(mask[..., None], alpha, 0)
        if charts is not None:
            charts = torch.where(
                mask[..., None], charts, torch.arange(charts.shape[-1], device=charts.device)
            )
    return Weighed(alpha, charts, -(alpha * logits.log_softmax(-1)).sum(-1) if with_entropy else None)


def weigh(
    x: Tensor, terms: Gate, top_k: int | None, backend: str, with_entropy: bool = False, keep_x: bool = False
) -> Weighed:
    """Every form of the op."""
    weight, bias, temperature, mask, centre, scale = terms
    _checks.gate(x, weight, bias, top_k)
    n_charts, dim = weight.shape
    chosen = backends.choose(backend, backends.more_demanding(x, weight), n_charts, 1, dim, routed=True)
    if chosen == "reference":
        rows = x if centre is None or scale is None else _frame.enter(x, centre, scale, mask)
        weight, bias = as_affine(terms)
        dtype = torch.promote_types(rows.dtype, weight.dtype)
        logits = exact_linear(rows.to(dtype), weight.to(dtype), bias.to(dtype))
        return weigh_logits(logits, None, mask, top_k, with_entropy)

    _checks.constants(x, temperature=(temperature, ()), centre=(centre, (dim,)), scale=(scale, ()))
    if bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    call = _GateCall(
        as_rows(x),
        weight,
        bias,
        None if top_k is None else int(top_k),
        with_entropy,
        keep_x,
        chosen,
        None if temperature is None else temperature.float(),
        None if mask is None else mask.reshape(-1),
        None if centre is None else centre.float(),
        None if scale is None else scale.float(),
    )
    alpha, charts, entropy, rows = _GATE(call)
    if x.ndim != 2:
        leading = x.shape[:-1]
        alpha = alpha.view(*leading, alpha.shape[1])
        charts = charts.view_as(alpha) if top_k else charts
        entropy = entropy.view(leading) if with_entropy else entropy
    return Weighed(
        alpha, charts if top_k else None, entropy if with_entropy else None, rows if keep_x else None
    )


def gate(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, top_k: int | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor | None]:
    """alpha = softmax(x @ weight.T + bias), as accurate as float32 under any autocast or TF32 setting.

    Args:
        x: [..., D].
        weight: [m, D], in any float dtype.
        bias: [m], or None.
        top_k: take the softmax over each row's k largest logits alone, never holding [..., m].
        backend: as in `atlas_mix`.

    Returns:
        alpha [..., m] in at least float32, and None. With `top_k`, alpha [..., k] and its int64 charts
        [..., k], the largest logit first and the lower index first in a tie.
    """
    return weigh(x, Gate(weight, bias), top_k, backend)[:2]
