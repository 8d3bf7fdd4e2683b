"""Which kernels compute the mixture and its gradients.

          forward                                      backward
dense     forward; or, if few rows, encode + decode    backward_codes + backward_decoder + two matmuls
small     small_forward                                small_backward + two matmuls
routed    plan + encode + (expand + combine) a band    backward_codes + routed_weights + the same bands
"""

import torch
from torch import Tensor

from fastatlas_kernels.interface import Saved, Weights
from fastatlas_kernels.triton.config import Problem, dot_precision, dot_side, on_device_of
from fastatlas_kernels.triton.dense import dense_backward, dense_forward
from fastatlas_kernels.triton.routed import routed_backward, routed_forward
from fastatlas_kernels.triton.small_forward import is_small


def _problem(
    x: Tensor, alpha: Tensor, routed: bool, weights: Weights, relu: bool, with_error: bool
) -> Problem:
    n_charts, chart_dim, dim = weights.enc_weight.shape
    half = x.dtype != torch.float32
    return Problem(
        dim,
        n_charts,
        chart_dim,
        dot_side(chart_dim),
        alpha.shape[1],
        routed,
        relu,
        with_error,
        half,
        dot_precision(x.dtype),
    )


def mix_outputs(
    x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Weights, with_error: bool, save: bool
) -> tuple[Tensor, Tensor, Saved]:
    n_charts, chart_dim, dim = weights.enc_weight.shape
    routed = charts is not None
    keep_codes = save and (routed or not is_small(dim, chart_dim))
    saved = Saved(
        codes=x.new_empty((*alpha.shape, chart_dim) if keep_codes else (0,)),
        residual=x.new_empty(x.shape if save and with_error else (0,)),
        plan=x.new_empty(n_charts + 1 + alpha.numel() if save and routed else 0, dtype=torch.int64),
    )
    return x.new_empty(x.shape), alpha.new_empty(x.shape[0] if with_error else 0), saved


def mix_forward(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    relu: bool,
    with_error: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Saved]:
    outputs = mix_outputs(x, alpha, charts, weights, with_error, save)
    if x.shape[0] == 0:
        outputs[2].plan.zero_()
        return outputs
    with on_device_of(x):
        problem = _problem(x, alpha, charts is not None, weights, relu, with_error)
        if charts is None:
            dense_forward(x, alpha, weights, *outputs, problem)
        else:
            routed_forward(x, alpha, charts, weights, *outputs, problem)
    return outputs


def mix_backward(
    grad_x_hat: Tensor,
    grad_error: Tensor | None,
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    saved: Saved,
    relu: bool,
    need_grad_x: bool,
) -> tuple[Tensor, Tensor, Weights]:
    grad_x = x.new_empty(x.shape if need_grad_x else (0,))
    if x.shape[0] == 0:
        return grad_x, alpha.new_empty(alpha.shape), Weights(*(w.new_zeros(w.shape) for w in weights))
    inputs = grad_x_hat, grad_error, x, alpha
    with on_device_of(x):
        problem = _problem(x, alpha, charts is not None, weights, relu, grad_error is not None)
        if charts is None:
            grad_alpha, grads = dense_backward(*inputs, weights, saved, grad_x, problem)
        else:
            grad_alpha, grads = routed_backward(*inputs, charts, weights, saved, grad_x, problem)
        if need_grad_x and grad_error is not None:
            grad_x.addcmul_(saved.residual, grad_error[:, None], value=-2)
    return grad_x, grad_alpha, grads
