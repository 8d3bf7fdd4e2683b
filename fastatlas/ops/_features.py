"""Top-k features. From the operator and its backward down to the public function."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas._precision import without_autocast
from fastatlas.ops import backends
from fastatlas.ops._library import Operator, as_rows, carried_over
from fastatlas_kernels.interface import Features, feature_gradients, feature_outputs


class _FeaturesCall(NamedTuple):
    x: Tensor
    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor
    top_k: int
    backend: str


class _BackwardCall(NamedTuple):
    grad_y: Tensor
    grad_values: Tensor | None
    x: Tensor
    enc_weight: Tensor
    enc_bias: Tensor
    dec_weight: Tensor
    values: Tensor
    indices: Tensor
    need_grad_x: bool
    backend: str


def _weights(call: _FeaturesCall | _BackwardCall) -> Features:
    return Features(call.enc_weight, call.enc_bias, call.dec_weight)


def _backward(call: _BackwardCall) -> tuple[Tensor, ...]:
    with without_autocast(call.x.device):
        grad_x, grads = backends.load(call.backend).features_backward(
            call.grad_y, call.grad_values, call.x, _weights(call), call.values, call.indices, call.need_grad_x
        )
    return grad_x, *grads


def _fake_backward(call: _BackwardCall) -> tuple[Tensor, ...]:
    grad_x, grads = feature_gradients(call.x, _weights(call), call.need_grad_x)
    return grad_x, *grads


def _gradients(
    call: _FeaturesCall, kept: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], needed: Collection[str]
) -> dict[str, Tensor]:
    backward = carried_over(
        _BackwardCall,
        call,
        grad_y=torch.zeros_like(call.x) if grads[0] is None else grads[0],
        grad_values=grads[1],
        values=kept[0],
        indices=kept[1],
        need_grad_x="x" in needed,
    )
    return dict(zip(("x", *Features._fields), _BACKWARD.dispatch(backward), strict=True))


_BACKWARD = Operator(
    "features_backward", _BackwardCall, "(Tensor, Tensor, Tensor, Tensor)", _backward, _fake_backward
)
_FEATURES = Operator(
    "features",
    _FeaturesCall,
    "(Tensor y, Tensor values, Tensor indices)",
    lambda call: backends.load(call.backend).features_forward(call.x, _weights(call), call.top_k),
    lambda call: feature_outputs(call.x, call.top_k),
    gradients=_gradients,
    kept=slice(1, 3),
    inert=lambda call: (2,),
)


def top_features(
    x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor, *, top_k: int, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """y = sum_j v_j Wd_j over the `top_k` largest v_j = relu(We_j . x + be_j), never holding [..., F].

    Args:
        x: [..., D].
        enc_weight: [F, D], in any float dtype, which the other two share.
        enc_bias: [F].
        dec_weight: [F, D].
        top_k: k.
        backend: as in `atlas_mix`.

    Returns:
        y [..., D] and the values [..., k], both in at least float32 under any autocast or TF32 setting, and
        the int64 indices [..., k], in the order of `gate`'s charts.
    """
    _checks.features(x, enc_weight, enc_bias, dec_weight, top_k)
    chosen = backends.choose_for_features(backend, x, enc_weight)
    if chosen == "reference":
        return reference.top_features(x, enc_weight, enc_bias, dec_weight, top_k=top_k)
    call = _FeaturesCall(as_rows(x).float(), enc_weight, enc_bias, dec_weight, int(top_k), chosen)
    y, values, indices = _FEATURES(call)
    if x.ndim != 2:
        return y.view(x.shape), values.view(*x.shape[:-1], top_k), indices.view(*x.shape[:-1], top_k)
    return y, values, indices
