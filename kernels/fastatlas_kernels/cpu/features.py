"""Launchers of the top-k features."""

from torch import Tensor

from fastatlas_kernels.cpu.extension import call
from fastatlas_kernels.cpu.gate import gate_inputs
from fastatlas_kernels.interface import Features, Gate, feature_gradients, feature_outputs


def features_forward(x: Tensor, weights: Features, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    y, values, indices = feature_outputs(x, top_k)
    encoder = gate_inputs(x, Gate(weights.enc_weight, weights.enc_bias), top_k)
    call("features_forward", *encoder, values, indices, None, None, weights.dec_weight, y)
    return y, values, indices


def features_backward(
    grad_y: Tensor,
    grad_values: Tensor | None,
    x: Tensor,
    weights: Features,
    values: Tensor,
    indices: Tensor,
    need_grad_x: bool,
) -> tuple[Tensor, Features]:
    grad_x, grads = feature_gradients(x, weights, need_grad_x)
    inputs = *gate_inputs(x, Gate(weights.enc_weight), values.shape[1]), values, indices, weights.dec_weight
    call("features_backward", *inputs, grad_y, grad_values, grad_x if need_grad_x else None, *grads)
    return grad_x, grads
