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
    """Run a top-k sparse autoencoder, which rebuilds each row from k of its F features.

    Feature j has the value `v_j = relu(enc_weight[j] @ x + enc_bias[j])`. The result is
    `y = sum_j v_j dec_weight[j]`, over the k largest values. It is as accurate as float32 under any autocast
    or TF32 setting.

    The kernels never hold the values of all F features. They take F up to 1,048,576, and F times D up to
    2,147,483,647.

    Args:
        x: the rows, `[..., D]`.
        enc_weight: the encoder's weights, `[F, D]`, in any float dtype.
        enc_bias: the encoder's biases, `[F]`, in the same dtype.
        dec_weight: each feature's direction, `[F, D]`, in the same dtype.
        top_k: k, the number of features that a row uses.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        The tuple (y, values, indices). y is `[..., D]` and the values are `[..., k]`, in at least float32.
            The features' indices are `[..., k]`, in int64. The largest value comes first, and the lower index
            wins a tie.

    Example:
        >>> x, directions = torch.tensor([[3.0, 1.0, 2.0]]), torch.eye(3)
        >>> fastatlas.ops.top_features(x, directions, torch.zeros(3), directions, top_k=2)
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
