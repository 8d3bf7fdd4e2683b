"""Moves a call into a layer's frame, in one launch.

The first programs fold each chart's origins into its biases, and the others shift and scale the rows.
The products then take both straight from memory to the tensor cores, in the frame's dtype.
A routed call folds only the charts that have rows, and leaves the others unwritten.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixCall
from fastatlas_kernels.triton.blocks import counted_rows, load_framed, load_tile, row_span, span, store_tile
from fastatlas_kernels.triton.config import Problem, Tile, cdiv, power_of_two, tile_for

_BLOCK = 2048  # the weights that a program holds at once: more takes registers, fewer takes more steps


def chart_blocks(problem: Problem, tile: Tile) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """How many programs share a chart, and the [outs, ins] of a block of its encoder and of its decoder."""
    codes, columns = power_of_two(problem.chart_dim), power_of_two(problem.dim)
    pieces = min(max(tile.programs // problem.n_charts, 1), cdiv(problem.dim * problem.chart_dim, _BLOCK))
    outs = min(codes, 4)
    return pieces, (outs, min(columns, _BLOCK // outs)), (min(columns, _BLOCK // codes), codes)


@triton.jit
def _fold(
    weight: tl.tensor,  # [m, OUTS, INS]
    bias: tl.tensor,  # [m, OUTS]
    origin: tl.tensor,  # [m, INS]
    cast: tl.tensor,  # out: the weight in the frame's dtype, or None if it has that
    folded: tl.tensor,  # out: [m, OUTS]
    chart: tl.tensor,
    piece: tl.tensor,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """folded = bias - weight @ origin, for this program's share of one chart's outputs."""
    for first_out in range(piece * BLOCK[0], OUTS, PIECES * BLOCK[0]):
        outs, out_valid = span(first_out, BLOCK[0], OUTS)
        units = chart * OUTS + outs
        total = tl.full((BLOCK[0], BLOCK[1]), 0, tl.float32)
        for first_in in range(0, INS, BLOCK[1]):
            ins, in_valid = span(first_in, BLOCK[1], INS)
            block = load_tile(weight, INS, units, out_valid, ins, in_valid)
            if cast is not None:
                block = block.to(cast.dtype.element_ty)
                store_tile(cast, INS, units, out_valid, ins, in_valid, block)
            total += block.to(tl.float32) * tl.load(origin + chart * INS + ins, in_valid, 0.0)[None, :]
        unfolded = tl.load(bias + units, out_valid, 0.0).to(tl.float32)
        tl.store(folded + units, unfolded - tl.sum(total, 1), out_valid)


@triton.jit(do_not_specialize=["n_rows"])
def enter_kernel(
    x: tl.tensor,  # [N, D]
    mask: tl.tensor,  # [N], or None
    shift: tl.tensor,  # [D]
    scale: tl.tensor,
    grad: tl.tensor,  # [N, D], or None
    plan: tl.tensor,  # or None
    weights: tl.tuple,  # `Weights`
    row_origin: tl.tensor,  # [m, D]
    code_origin: tl.tensor,  # [m, d]
    framed: tl.tensor,  # out: [N, D]
    masked_grad: tl.tensor,  # out: [N, D], or None
    cast_enc_weight: tl.tensor,  # out: [m, d, D], or None
    folded_enc_bias: tl.tensor,  # out: [m, d]
    cast_dec_weight: tl.tensor,  # out: [m, D, d], or None
    folded_dec_bias: tl.tensor,  # out: [m, D]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
    PIECES: tl.constexpr,  # these three come from `chart_blocks`
    ENCODER: tl.constexpr,
    DECODER: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < P.n_charts * PIECES:
        chart, piece = (program // PIECES).to(tl.int64), program % PIECES
        if plan is not None:  # noqa: SIM102
            if tl.load(plan + chart) == tl.load(plan + chart + 1):
                return
        _fold(
            weights.enc_weight,
            weights.enc_bias,
            row_origin,
            cast_enc_weight,
            folded_enc_bias,
            chart,
            piece,
            P.chart_dim,
            P.dim,
            PIECES,
            ENCODER,
        )
        _fold(
            weights.dec_weight,
            weights.dec_bias,
            code_origin,
            cast_dec_weight,
            folded_dec_bias,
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
        tile = load_framed(x, shift, scale, rows, counted, cols, col_valid, P)
        store_tile(framed, P.dim, rows, row_valid, cols, col_valid, tile)
        if grad is not None:
            zeroed = load_tile(grad, P.dim, rows, counted, cols, col_valid)
            store_tile(masked_grad, P.dim, rows, row_valid, cols, col_valid, zeroed)


def enter(
    call: MixCall, grad: Tensor | None, plan: Tensor | None, problem: Problem
) -> tuple[MixCall, Tensor | None]:
    """The call in the frame's coordinates, and `grad` with its masked rows zeroed (None with no mask)."""
    n_rows, tile, dtype = len(call.x), tile_for("frame", problem), call.dtype
    empty = call.x.new_empty
    framed = empty(call.x.shape, dtype=dtype)
    masked_grad = None if grad is None or call.mask is None else grad.new_empty(grad.shape)
    # The matrices are copied only to cast them.
    must_cast = call.enc_weight.dtype != dtype
    enc_weight = empty(call.enc_weight.shape, dtype=dtype) if must_cast else call.enc_weight
    dec_weight = empty(call.dec_weight.shape, dtype=dtype) if must_cast else call.dec_weight
    # The biases stay in float32, except that the dense kernels may hand the decoders' to the tensor cores.
    enc_bias = empty(call.enc_bias.shape, dtype=torch.float32)
    dec_bias = empty(call.dec_bias.shape, dtype=torch.float32 if problem.routed else dtype)

    pieces, encoder_block, decoder_block = chart_blocks(problem, tile)
    programs = problem.n_charts * pieces + cdiv(n_rows, tile.rows) * cdiv(problem.dim, tile.cols)
    enter_kernel[(programs,)](
        call.x,
        call.mask,
        call.shift,
        call.scale,
        None if masked_grad is None else grad,
        plan,
        call.weights,
        call.row_origin,
        call.code_origin,
        framed,
        masked_grad,
        enc_weight if must_cast else None,
        enc_bias,
        dec_weight if must_cast else None,
        dec_bias,
        n_rows,
        problem,
        tile,
        pieces,
        encoder_block,
        decoder_block,
        **tile.options,
    )
    in_frame = call._replace(
        x=framed, enc_weight=enc_weight, enc_bias=enc_bias, dec_weight=dec_weight, dec_bias=dec_bias
    )
    return in_frame, masked_grad
