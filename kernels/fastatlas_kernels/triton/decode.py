"""Decode and mix, given the codes. A program adds up all m decoders over one tile of x_hat."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixCall, MixOutputs
from fastatlas_kernels.triton.blocks import (
    OutputFrame,
    activate,
    add_products,
    dot,
    error_in_data_units,
    load_codes,
    load_decoder,
    load_tile,
    preactivation,
    relu,
    row_span,
    span,
    store_mixture,
)
from fastatlas_kernels.triton.config import Problem, Tile, cdiv

_MOST_SPLIT_AXES = tl.constexpr(64)  # with a larger d, the halves of a split dot overflow the registers


@triton.jit
def _chart_preactivation(
    codes: tl.tensor,
    dec_weight: tl.tensor,
    dec_bias: tl.tensor,
    chart: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """z = Wd xi + bd for one chart: in one dot, or T.depth of the d axes at a time."""
    own_codes, bias = codes + chart * P.chart_dim, dec_bias + chart * P.dim
    if T.split and P.chart_dim > _MOST_SPLIT_AXES:
        own_weight = dec_weight + tl.cast(chart, tl.int64) * (P.dim * P.chart_dim)
        z = tl.full((T.rows, T.cols), 0, tl.float32)
        for first in range(0, P.chart_dim, T.depth):
            axes, axis_valid = span(first, T.depth, P.chart_dim)
            code = load_tile(own_codes, P.n_charts * P.chart_dim, rows, row_valid, axes, axis_valid)
            decoder = load_tile(own_weight, P.chart_dim, cols, col_valid, axes, axis_valid)
            z = dot(code, tl.trans(decoder), z, P, T)
        z += tl.load(bias + cols, col_valid, 0.0).to(tl.float32)[None, :]
    else:
        code = load_codes(own_codes, rows * P.n_charts, row_valid, P)
        decoder = load_decoder(dec_weight, chart, cols, col_valid, P)
        z = preactivation(code, decoder, bias, cols, col_valid, P, T)
    return z


@triton.jit
def mix_columns(
    x: tl.tensor,
    alpha: tl.tensor,
    codes: tl.tensor,
    dec_weight: tl.tensor,
    dec_bias: tl.tensor,
    x_hat: tl.tensor,
    frame: tl.tuple,
    residual: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Write T.cols columns of the rows' x_hat, and return those columns' share of the chart error."""
    cols, col_valid = span(first, T.cols, P.dim)
    # Expanding |y - x|^2 into |y|^2 - 2 x . y + |x|^2 keeps x out of the loop, but adds a rounding error of
    # 2^-24 y^2. Only bfloat16 can afford that, since rounding its weights already costs 2^-18 y^2.
    EXPAND: tl.constexpr = codes.dtype.element_ty == tl.bfloat16
    target = (
        load_tile(x, P.dim, rows, row_valid, cols, col_valid).to(tl.float32)
        if P.with_error and not EXPAND
        else None
    )
    mixture = tl.full((T.rows, T.cols), 0, tl.float32)
    squares = tl.full((T.rows, 8), 0, tl.float32)  # each row's sum of alpha |y - target|^2, in 8 parts
    alpha_sum = tl.full((T.rows,), 0, tl.float32)
    row_alpha = alpha + rows * P.n_charts
    for chart in range(P.n_charts):
        z = _chart_preactivation(codes, dec_weight, dec_bias, chart, rows, row_valid, cols, col_valid, P, T)
        weight = tl.load(row_alpha + chart, row_valid, 0.0)
        y = activate(z, P)
        if P.with_error:
            difference = y if target is None else y - target
            squares += weight[:, None] * add_products(tl.zeros_like(squares), difference, difference)
            alpha_sum += weight
        mixture += weight[:, None] * y

    x_tile = 0.0 if target is None else target
    if P.with_error and EXPAND:
        x_tile = load_tile(x, P.dim, rows, row_valid, cols, col_valid).to(tl.float32)
        squares = add_products(squares, x_tile, alpha_sum[:, None] * x_tile - 2 * mixture)
    store_mixture(x_hat, frame, residual, rows, row_valid, cols, col_valid, mixture, alpha_sum, x_tile, P)
    return error_in_data_units(relu(tl.sum(squares, 1)), frame)


@triton.jit(do_not_specialize=["n_rows"])
def decode_kernel(
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, m]
    codes: tl.tensor,  # [N, m, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    x_hat: tl.tensor,  # out: [N, D]
    frame: tl.tuple,  # an `OutputFrame`
    residual: tl.tensor,  # out: [N, D], or None
    errors: tl.tensor,  # out: [N, column tiles], or None
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    blocks = tl.cdiv(P.dim, T.cols)
    block = tl.program_id(0) % blocks
    rows, row_valid = row_span(tl.program_id(0) // blocks, n_rows, T.rows)
    error = mix_columns(
        x, alpha, codes, dec_weight, dec_bias, x_hat, frame, residual, rows, row_valid, block * T.cols, P, T
    )
    if P.with_error:
        tl.store(errors + rows * blocks + block, error, row_valid)


def decode(
    call: MixCall, codes: Tensor, outputs: MixOutputs, frame: OutputFrame, problem: Problem, tile: Tile
) -> None:
    n_rows, n_blocks = len(call.alpha), cdiv(problem.dim, tile.cols)
    errors = call.alpha.new_empty(n_rows, n_blocks) if problem.with_error else None
    decode_kernel[(cdiv(n_rows, tile.rows) * n_blocks,)](
        call.x,
        call.alpha,
        codes,
        call.dec_weight,
        call.dec_bias,
        outputs.x_hat,
        frame,
        outputs.residual if call.save and call.with_error else None,
        errors,
        n_rows,
        problem,
        tile,
        **tile.options,
    )
    if errors is not None:
        torch.sum(errors, 1, out=outputs.error)
