"""The dense form: this backend's choice among its kernels, and their order."""

import torch
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall, MixCall, MixGradients, MixOutputs
from fastatlas_kernels.triton.backward_codes import backward_codes
from fastatlas_kernels.triton.backward_decoder import backward_decoder
from fastatlas_kernels.triton.backward_once import backward_once, is_chosen
from fastatlas_kernels.triton.blocks import OutputFrame
from fastatlas_kernels.triton.config import FEW_ROWS, Problem, cdiv, tile_for
from fastatlas_kernels.triton.decode import decode
from fastatlas_kernels.triton.encode import codes_buffer, encode
from fastatlas_kernels.triton.forward import forward
from fastatlas_kernels.triton.small_backward import small_backward
from fastatlas_kernels.triton.small_forward import is_small, small_forward

# `forward` passes over its rows once for each tile of encoder outputs. The rows of all running programs,
# about 16,000, stay in L2 meanwhile only if a row takes at most this many bytes. `encode` instead gives the
# same rows to programs that run together, so x comes from memory once at any width.
_WIDEST_ROW_IN_L2 = 2048


def dense_forward(call: MixCall, outputs: MixOutputs, frame: OutputFrame, problem: Problem) -> None:
    if is_small(problem.dim, problem.chart_dim):
        small_forward(call, outputs, frame, problem)
        return
    n_rows, codes = len(call.alpha), codes_buffer(call, outputs, problem)
    tile = tile_for("forward", problem)
    fills_the_gpu = cdiv(n_rows, tile.rows) >= tile.programs
    one_pass = problem.n_charts * problem.chart_dim <= tile.units
    if fills_the_gpu and (one_pass or problem.dim * call.dtype.itemsize <= _WIDEST_ROW_IN_L2):
        forward(call, codes, outputs, frame, problem, tile)
    else:
        prefix = "few_" if n_rows <= FEW_ROWS else ""
        encode(call, None, codes, problem, tile_for(prefix + "encode", problem))
        decode(call, codes, outputs, frame, problem, tile_for(prefix + "decode", problem))


def _add_slices(slices: Tensor, dtype: torch.dtype) -> Tensor:
    return (slices[0] if len(slices) == 1 else slices.sum(0)).to(dtype)


def decoder_gradients(call: MixBackwardCall, problem: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of alpha, of the codes before any ReLU, of dec_weight and of dec_bias."""
    if is_small(problem.dim, problem.chart_dim) and not problem.given_codes:
        grad_alpha, grad_codes, weight_slices, bias_slices = small_backward(call, problem)
    elif is_chosen(problem, tile := tile_for("backward_once", problem)):
        grad_alpha, grad_codes, weight_slices, bias_slices = backward_once(call, problem, tile)
    else:
        grad_alpha, grad_codes = backward_codes(call, problem)
        weight_slices, bias_slices = backward_decoder(call, problem)
    dtype = call.forward.dtype
    return grad_alpha, grad_codes, _add_slices(weight_slices, dtype), _add_slices(bias_slices, dtype)


def dense_backward(call: MixBackwardCall, problem: Problem) -> MixGradients:
    """x's gradient lacks the chart error's direct term, which the caller adds."""
    grad_alpha, grad_codes, grad_dec_weight, grad_dec_bias = decoder_gradients(call, problem)
    x, enc_weight = call.forward.x, call.forward.enc_weight
    grad_x = x.new_empty(x.shape if call.need_grad_x else 0)
    if call.need_grad_x:
        torch.mm(grad_codes.flatten(1), enc_weight.flatten(0, 1), out=grad_x)
    return MixGradients(
        x=grad_x,
        alpha=grad_alpha,
        enc_weight=torch.mm(grad_codes.flatten(1).T, x).view(enc_weight.shape),
        enc_bias=grad_codes.sum(0),
        dec_weight=grad_dec_weight,
        dec_bias=grad_dec_bias,
    )
