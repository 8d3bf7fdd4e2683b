"""Top-k features: their backward pass, their operators, and the public function."""

from collections.abc import Collection

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas.ops import dispatch
from fastatlas.ops._library import Operator, as_rows
from fastatlas_kernels.interface import (
    FeaturesBackwardCall,
    FeaturesCall,
    FeaturesGradients,
    features_gradients,
    features_outputs,
)


def _gradients(
    call: FeaturesCall, saved: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], needed: Collection[str]
) -> dict[str, Tensor]:
    values, indices = saved
    grad_y, grad_values, _ = grads
    backward = FeaturesBackwardCall(
        forward=call,
        values=values,
        indices=indices,
        grad_y=torch.zeros_like(call.x) if grad_y is None else grad_y,
        grad_values=grad_values,
        need_grad_x="x" in needed,
    )
    return dict(zip(FeaturesGradients._fields, _FEATURES_BACKWARD.dispatch(backward), strict=True))


_FEATURES = Operator(
    "features",
    FeaturesCall,
    returns="(Tensor y, Tensor values, Tensor indices)",
    run="features_forward",
    fake=features_outputs,
    gradients=_gradients,
    saved_outputs=slice(1, 3),  # values and indices
    non_differentiable=lambda call: (2,),
)
_FEATURES_BACKWARD = Operator(
    "features_backward",
    FeaturesBackwardCall,
    returns="(Tensor, Tensor, Tensor, Tensor)",
    run="features_backward",
    fake=features_gradients,
)


def top_features(
    x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor, *, top_k: int, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """A top-k sparse autoencoder: y = sum_j v_j Wd_j over the k largest v_j = relu(We_j . x + be_j).

    The kernels never hold the values of all F features.

    Args:
        x: the rows, [..., D].
        enc_weight: We, [F, D], in any float dtype.
        enc_bias: be, [F], in the same dtype.
        dec_weight: Wd, [F, D], in the same dtype.
        top_k: k, the number of features that a row uses.
        backend: "triton", "cpu" or "reference" runs or raises. "auto" takes the fastest that applies.

    Returns:
        y [..., D], the values [..., k] and their int64 indices [..., k]. The largest value comes first, and
        the lower index wins a tie. y and the values are at least float32, under any autocast or TF32 setting.

    Example:
        >>> x, directions = torch.tensor([[3.0, 1.0, 2.0]]), torch.eye(3)
        >>> y, values, indices = ops.top_features(x, directions, torch.zeros(3), directions, top_k=2)
        >>> y, values, indices
        (tensor([[3., 0., 2.]]), tensor([[3., 2.]]), tensor([[0, 2]]))
    """
    _checks.features(x, enc_weight, enc_bias, dec_weight, top_k)
    chosen = dispatch.choose_for_features(backend, x, enc_weight)
    if chosen == "reference":
        return reference.top_features(x, enc_weight, enc_bias, dec_weight, top_k=top_k)
    call = FeaturesCall(chosen, as_rows(x).float(), enc_weight, enc_bias, dec_weight, int(top_k))
    y, values, indices = _FEATURES(call)
    if x.ndim != 2:
        shape = (*x.shape[:-1], top_k)
        return y.view(x.shape), values.view(shape), indices.view(shape)
    return y, values, indices
