"""Moves the gradients out of a layer's frame, in one launch.

The backward kernels took x_hat's gradient as it came, without the factor `scale`, which could overflow
float16. x's gradient is right without it. The weights' gradients get it here, and also the terms that come
from folding the origins into the biases.

Gradients are updated in place. Several warps may load one element, of which only the first stores it, so a
barrier comes before each such store.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall, MixGradients, Weights
from fastatlas_kernels.triton.blocks import counted_rows, load_tile, row_span, span, store_tile
from fastatlas_kernels.triton.config import Problem, cdiv, tile_for
from fastatlas_kernels.triton.frame_enter import chart_blocks


@triton.jit
def _unfold(
    folded_weight: tl.tensor,  # [m, OUTS, INS]
    folded_bias: tl.tensor,  # [m, OUTS]
    origin: tl.tensor,  # [m, INS]
    grad_weight: tl.tensor,  # out, and may be folded_weight
    grad_bias: tl.tensor,  # out
    scale: tl.tensor,
    chart: tl.tensor,
    piece: tl.tensor,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The backward pass of `_fold` in frame_enter.py, times the scale."""
    for first_out in range(piece * BLOCK[0], OUTS, PIECES * BLOCK[0]):
        outs, out_valid = span(first_out, BLOCK[0], OUTS)
        units = chart * OUTS + outs
        bias = tl.load(folded_bias + units, out_valid, 0.0).to(tl.float32)
        tl.store(grad_bias + units, scale * bias, out_valid)
        for first_in in range(0, INS, BLOCK[1]):
            ins, in_valid = span(first_in, BLOCK[1], INS)
            block = load_tile(folded_weight, INS, units, out_valid, ins, in_valid).to(tl.float32)
            block -= bias[:, None] * tl.load(origin + chart * INS + ins, in_valid, 0.0)[None, :]
            tl.debug_barrier()
            store_tile(grad_weight, INS, units, out_valid, ins, in_valid, scale * block)


@triton.jit(do_not_specialize=["n_rows"])
def leave_kernel(
    grad_framed: tl.tensor,  # [N, D], without the chart error's direct term
    grad_x_hat: tl.tensor,  # [N, D]
    grad_error: tl.tensor,  # [N], or None
    residual: tl.tensor,  # [N, D]
    mask: tl.tensor,  # [N], or None
    scale: tl.tensor,
    folded: tl.tuple,  # `Weights`: the gradients of the folded weights
    row_origin: tl.tensor,  # [m, D]
    code_origin: tl.tensor,  # [m, d]
    grad_x: tl.tensor,  # out: [N, D], and may be grad_framed
    grads: tl.tuple,  # out: `Weights`
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
    PIECES: tl.constexpr,  # these three come from `chart_blocks`
    ENCODER: tl.constexpr,
    DECODER: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < P.n_charts * PIECES:
        chart, piece, factor = (program // PIECES).to(tl.int64), program % PIECES, tl.load(scale)
        _unfold(
            folded.enc_weight,
            folded.enc_bias,
            row_origin,
            grads.enc_weight,
            grads.enc_bias,
            factor,
            chart,
            piece,
            P.chart_dim,
            P.dim,
            PIECES,
            ENCODER,
        )
        _unfold(
            folded.dec_weight,
            folded.dec_bias,
            code_origin,
            grads.dec_weight,
            grads.dec_bias,
            factor,
            chart,
            piece,
            P.dim,
            P.chart_dim,
            PIECES,
            DECODER,
        )
    else:
        program -= P.n_charts * PIECES
        blocks = tl.cdiv(P.dim, T.cols)
        rows, row_valid = row_span(program // blocks, n_rows, T.rows)
        cols, col_valid = span(program % blocks * T.cols, T.cols, P.dim)
        counted = counted_rows(mask, rows, row_valid)
        grad = load_tile(grad_framed, P.dim, rows, counted, cols, col_valid).to(tl.float32)
        if grad_error is not None:
            error_factor = 2 * tl.load(grad_error + rows, counted, 0.0)[:, None]
            grad -= error_factor * load_tile(residual, P.dim, rows, counted, cols, col_valid).to(tl.float32)
        if mask is not None:
            grad += load_tile(grad_x_hat, P.dim, rows, row_valid & ~counted, cols, col_valid).to(tl.float32)
        tl.debug_barrier()
        store_tile(grad_x, P.dim, rows, row_valid, cols, col_valid, grad)


def leave(
    call: MixBackwardCall, grad_error: Tensor | None, in_frame: MixGradients, problem: Problem
) -> MixGradients:
    """The gradients of the call's own tensors, from those `in_frame`, which may be overwritten.

    `grad_error` is the call's, masked and multiplied by the scale.
    """
    forward, tile = call.forward, tile_for("frame", problem)
    folded = Weights(in_frame.enc_weight, in_frame.enc_bias, in_frame.dec_weight, in_frame.dec_bias)
    grad_x = _with_dtype_of(in_frame.x, forward.x)
    # A bias is never updated in place, since the matrix's gradient is computed from it.
    grads = Weights(
        enc_weight=_with_dtype_of(folded.enc_weight, forward.enc_weight),
        enc_bias=forward.enc_bias.new_empty(forward.enc_bias.shape),
        dec_weight=_with_dtype_of(folded.dec_weight, forward.dec_weight),
        dec_bias=forward.dec_bias.new_empty(forward.dec_bias.shape),
    )
    grad_x_is_final = grad_x is in_frame.x and grad_error is None and forward.mask is None
    n_rows = 0 if grad_x_is_final else len(grad_x)

    pieces, encoder_block, decoder_block = chart_blocks(problem, tile)
    programs = problem.n_charts * pieces + cdiv(n_rows, tile.rows) * cdiv(problem.dim, tile.cols)
    leave_kernel[(programs,)](
        in_frame.x,
        call.grad_x_hat,
        grad_error,
        call.residual,
        forward.mask,
        forward.scale,
        folded,
        forward.row_origin,
        forward.code_origin,
        grad_x,
        grads,
        n_rows,
        problem,
        tile,
        pieces,
        encoder_block,
        decoder_block,
        **tile.options,
    )
    return MixGradients(
        grad_x, in_frame.alpha, grads.enc_weight, grads.enc_bias, grads.dec_weight, grads.dec_bias
    )


def _with_dtype_of(grad: Tensor, tensor: Tensor) -> Tensor:
    """Where to write the final gradient: over `grad` if that has the right dtype, or else to new memory."""
    return grad if grad.dtype == tensor.dtype else tensor.new_empty(grad.shape)
