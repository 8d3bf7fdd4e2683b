"""Which kernels compute the mixture and its gradients.

          forward                                      backward
dense     forward; or, if few rows, encode + decode    backward_codes + backward_decoder + two matmuls
small     small_forward                                small_backward + two matmuls
routed    plan + encode + (expand + combine) a band    backward_codes + routed_weights + the same bands
"""

from dataclasses import replace

import torch
from torch import Tensor

from fastatlas_kernels.interface import Saved, Weights
from fastatlas_kernels.triton.backward_codes import backward_codes
from fastatlas_kernels.triton.backward_decoder import backward_decoder
from fastatlas_kernels.triton.config import Problem, cdiv, dot_precision, on_device_of, tile_for
from fastatlas_kernels.triton.decode import decode
from fastatlas_kernels.triton.encode import encode
from fastatlas_kernels.triton.forward import forward
from fastatlas_kernels.triton.routed_combine import combine
from fastatlas_kernels.triton.routed_expand import expand
from fastatlas_kernels.triton.routed_weights import routed_weights
from fastatlas_kernels.triton.routing import fill_plan
from fastatlas_kernels.triton.small_backward import small_backward
from fastatlas_kernels.triton.small_forward import is_small, small_forward

# Up to here the forward only streams the weights, and wants narrow tiles to spread them over the GPU.
FEW_ROWS = 32
# A routed band may take this much, or twice x. More saves launches; less saves memory.
BAND_BYTES = 64 << 20


def _problem(
    x: Tensor, alpha: Tensor, routed: bool, weights: Weights, relu: bool, with_error: bool
) -> Problem:
    n_charts, chart_dim, dim = weights.enc_weight.shape
    half = x.dtype != torch.float32
    return Problem(
        dim, n_charts, chart_dim, alpha.shape[1], routed, relu, with_error, half, dot_precision(x.dtype)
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


def _through_bands(
    codes: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    charts: Tensor,
    plan: Tensor,
    alpha: Tensor | None,
    x: Tensor,
    output: Tensor,
    residual: Tensor | None,
    error: Tensor | None,
    problem: Problem,
) -> None:
    """Sum each row's k chart outputs. Different programs make them, so without atomics they pass through
    memory: a band of columns at a time, in place of an [N, k, D] tensor."""
    tile = tile_for("routed_expand", problem)
    combine_tile = replace(tile_for("routed_combine", problem), cols=tile.cols)
    n_blocks = cdiv(problem.dim, tile.cols)
    block_size = charts.numel() * tile.cols
    budget = max(BAND_BYTES // x.element_size(), 2 * x.numel())
    step = max(1, min(budget // block_size, n_blocks))
    band = x.new_empty(step * block_size)
    errors = None if error is None else error.new_empty(x.shape[0], n_blocks)
    for first in range(0, n_blocks, step):
        blocks = range(first, min(first + step, n_blocks))
        expand(codes, weight, bias, charts, plan, band, blocks, problem, tile)
        combine(band, charts, alpha, x, output, residual, errors, blocks, problem, combine_tile)
    if errors is not None:
        torch.sum(errors, 1, out=error)


def mix_forward(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    relu: bool,
    with_error: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Saved]:
    x_hat, error, saved = outputs = mix_outputs(x, alpha, charts, weights, with_error, save)
    n_rows = x.shape[0]
    if n_rows == 0:
        saved.plan.zero_()
        return outputs
    residual = saved.residual if save and with_error else None
    with on_device_of(x):
        problem = _problem(x, alpha, charts is not None, weights, relu, with_error)
        if charts is None and is_small(problem.dim, problem.chart_dim):
            small_forward(x, alpha, weights, x_hat, residual, error, problem)
            return outputs
        codes = saved.codes if save else x.new_empty(*alpha.shape, problem.chart_dim)
        if charts is not None:
            plan = saved.plan if save else charts.new_empty(problem.n_charts + 1 + charts.numel())
            fill_plan(plan, charts, problem.n_charts)
            encode(x, charts, plan, weights, codes, problem, tile_for("routed_encode", problem))
            _through_bands(
                codes, weights.dec_weight, weights.dec_bias, charts, plan, alpha, x,
                x_hat, residual, error if with_error else None, problem,
            )  # fmt: skip
        elif cdiv(n_rows, (tile := tile_for("forward", problem)).rows) >= tile.programs:
            forward(x, alpha, codes, weights, x_hat, residual, error, problem, tile)
        else:
            prefix = "few_" if n_rows <= FEW_ROWS else ""
            encode(x, None, None, weights, codes, problem, tile_for(prefix + "encode", problem))
            decode(
                x,
                alpha,
                codes,
                weights,
                x_hat,
                residual,
                error,
                problem,
                tile_for(prefix + "decode", problem),
            )
    return outputs


def _add_slices(slices: Tensor, dtype: torch.dtype) -> Tensor:
    return (slices[0] if len(slices) == 1 else slices.sum(0)).to(dtype)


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
        if charts is not None:
            grad_alpha, grad_codes = backward_codes(
                *inputs, charts, saved.plan, saved.codes, weights, problem
            )
            grads = routed_weights(*inputs, charts, saved.plan, saved.codes, grad_codes, weights, problem)
            if need_grad_x:
                _through_bands(
                    grad_codes,
                    weights.enc_weight,
                    None,
                    charts,
                    saved.plan,
                    None,
                    x,
                    grad_x,
                    None,
                    None,
                    problem,
                )
        else:
            if is_small(problem.dim, problem.chart_dim):
                grad_alpha, grad_codes, weight_slices, bias_slices = small_backward(*inputs, weights, problem)
            else:
                grad_alpha, grad_codes = backward_codes(*inputs, None, None, saved.codes, weights, problem)
                weight_slices, bias_slices = backward_decoder(*inputs, saved.codes, weights, problem)
            # `out=` keeps the matmuls in x's dtype if backward runs under autocast.
            grad_enc_weight = x.new_empty(weights.enc_weight.shape)
            torch.mm(grad_codes.flatten(1).T, x, out=grad_enc_weight.flatten(0, 1))
            grad_enc_bias = grad_codes.sum(0, dtype=x.dtype)
            grads = Weights(
                grad_enc_weight,
                grad_enc_bias,
                _add_slices(weight_slices, x.dtype),
                _add_slices(bias_slices, x.dtype),
            )
            if need_grad_x:
                torch.mm(grad_codes.flatten(1), weights.enc_weight.flatten(0, 1), out=grad_x)
        if need_grad_x and grad_error is not None:
            grad_x.addcmul_(saved.residual, grad_error[:, None], value=-2)
    return grad_x, grad_alpha, grads
