"""Backward's sums over rows: the gradients of the dense decoders.

A program takes a tile of columns, T.charts charts and a slice of the rows. Its tiles are transposed,
[cols, rows], so that dz goes from one dot to the next in registers. Slices are added in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall
from fastatlas_kernels.triton.blocks import (
    dot,
    load_codes,
    load_decoder,
    load_tile,
    only_if,
    output_grad,
    put,
    repeat,
    span,
    store_codes,
)
from fastatlas_kernels.triton.config import Problem, cdiv, slice_rows, tile_for


@triton.jit
def load_transposed(
    matrix: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    return tl.trans(load_tile(matrix, P.dim, rows, row_valid, cols, col_valid))


@triton.jit
def add_decoder_grads(
    weight_sum: tl.tensor,  # [cols, padded d]
    bias_sum: tl.tensor,  # [cols, 16] with T.bias_by_dot, every column the same; else [cols, 1]
    decoder: tl.tensor,  # [cols, padded d]
    bias: tl.tensor,  # [cols]
    code: tl.tensor,  # [rows, padded d]
    weight: tl.tensor,  # [rows] of alpha
    g: tl.tensor,  # [cols, rows]
    x: tl.tensor,  # [cols, rows]
    g_error: tl.tensor,  # [1, rows]
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    product = dot(decoder, tl.trans(code), None, P, T)
    if P.with_error and P.half:
        # Regrouped so that all charts share the first term. Rounding to 16 bits hides the extra error.
        dz = (g - (2 * g_error) * x) + (2 * g_error) * (product + bias[:, None])
    else:
        dz = output_grad(product + bias[:, None], g, x, g_error, P)
    dz *= weight[None, :]
    if P.relu:
        dz = tl.where(product <= -bias[:, None], 0.0, dz)  # z <= 0 exactly, without forming z
    rounded = dz.to(code.dtype)
    weight_sum = dot(rounded, code, weight_sum, P, T)
    if T.bias_by_dot:
        bias_sum = dot(rounded, tl.full((T.rows, 16), 1.0, code.dtype), bias_sum, P, T)
    else:
        bias_sum += tl.sum(dz, 1, keep_dims=True)
    return weight_sum, bias_sum


@triton.jit
def store_decoder_grads(
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    slot: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    weight_sum: tl.tensor,
    bias_sum: tl.tensor,
    P: tl.constexpr,
) -> None:
    places = slot.to(tl.int64) * P.dim + cols
    store_codes(grad_weight, places, col_valid, weight_sum, P)
    copies = tl.arange(0, bias_sum.shape[1])[None, :]
    tl.store(grad_bias + places[:, None] + copies, bias_sum, col_valid[:, None] & (copies == 0))


@triton.jit(do_not_specialize=["n_rows", "length"])
def backward_decoder_kernel(
    grad_x_hat: tl.tensor,  # [N, D]
    x: tl.tensor,  # [N, D]
    factors: tl.tensor,  # [m + 1, N rounded up to a tile]: alpha^T, then grad_error, padded with zeros
    codes: tl.tensor,  # [N, m, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    grad_weight: tl.tensor,  # out: [slices, m, D, d]
    grad_bias: tl.tensor,  # out: [slices, m, D]
    n_rows: tl.tensor,
    length: tl.tensor,  # rows in a slice
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    CHARTS: tl.constexpr = T.charts
    first_chart = tl.program_id(0) * T.charts
    cols, col_valid = span(tl.program_id(1) * T.cols, T.cols, P.dim)
    begin = (
        tl.program_id(2).to(tl.int64) * (length // T.rows) * T.rows
    )  # so that the compiler sees its alignment
    stride = tl.cdiv(n_rows.to(tl.int64), T.rows) * T.rows
    count = tl.minimum(n_rows - begin, length).to(tl.int32)

    decoders: tl.tuple = ()
    biases: tl.tuple = ()
    for i in tl.static_range(CHARTS):
        chart = tl.minimum(first_chart + i, P.n_charts - 1)
        decoders += (load_decoder(dec_weight, chart, cols, col_valid, P),)
        biases += (tl.load(dec_bias + chart * P.dim + cols, col_valid, 0.0).to(tl.float32),)
    weight_sums = repeat(tl.full((T.cols, P.padded_chart_dim), 0, tl.float32), T.charts)
    bias_sums = repeat(tl.full((T.cols, 16 if T.bias_by_dot else 1), 0, tl.float32), T.charts)

    # Offsets inside a tile fit 32 bits, which saves registers; only the tile's origin needs 64.
    rows = tl.arange(0, T.rows)
    tl.assume(count > 0)  # a loop that might not run makes ptxas serialise its wgmma instructions
    for done in tl.range(0, count, T.rows, num_stages=T.stages):
        origin = begin + done
        row_valid = rows < count - done
        g = load_transposed(grad_x_hat + origin * P.dim, rows, row_valid, cols, col_valid, P).to(tl.float32)
        x_tile, g_error = 0.0, 0.0
        if P.with_error:
            x_tile = load_transposed(x + origin * P.dim, rows, row_valid, cols, col_valid, P).to(tl.float32)
            g_error = tl.load(factors + P.n_charts * stride + origin + rows)[None, :]
        for i in tl.static_range(CHARTS):
            chart = tl.minimum(first_chart + i, P.n_charts - 1)
            code = load_codes(
                codes + (origin * P.n_charts + chart) * P.chart_dim, rows * P.n_charts, row_valid, P
            )
            weight = tl.load(factors + chart * stride + origin + rows)
            weight_sum, bias_sum = add_decoder_grads(
                weight_sums[i], bias_sums[i], decoders[i], biases[i], code, weight, g, x_tile, g_error, P, T
            )
            weight_sums = put(weight_sums, i, weight_sum)
            bias_sums = put(bias_sums, i, bias_sum)

    for i in tl.static_range(CHARTS):
        slot = tl.program_id(2) * P.n_charts + first_chart + i
        slot_valid = only_if(first_chart + i < P.n_charts, col_valid)
        store_decoder_grads(grad_weight, grad_bias, slot, cols, slot_valid, weight_sums[i], bias_sums[i], P)


def backward_decoder(call: MixBackwardCall, problem: Problem) -> tuple[Tensor, Tensor]:
    """The gradients of dec_weight and dec_bias, with a leading axis of slices."""
    forward, alpha = call.forward, call.forward.alpha
    n_rows, tile = len(alpha), tile_for("backward_decoder", problem)
    groups, blocks = cdiv(problem.n_charts, tile.charts), cdiv(problem.dim, tile.cols)
    length = slice_rows(n_rows, groups * blocks, tile, tile.rows)
    n_slices = cdiv(n_rows, length)

    # A thread needs many rows of one chart's alpha. Laid out like this, they load as unmasked vectors.
    factors = alpha.new_empty(problem.n_charts + 1, cdiv(n_rows, tile.rows) * tile.rows)
    factors[:-1, :n_rows] = alpha.T
    factors[:, n_rows:] = 0
    if call.grad_error is not None:
        factors[-1, :n_rows] = call.grad_error

    # A single slice is the gradient itself. Several are still to be added up, and so stay in float32.
    dtype = forward.dtype if n_slices == 1 else alpha.dtype
    grad_weight = alpha.new_empty((n_slices, problem.n_charts, problem.dim, problem.chart_dim), dtype=dtype)
    grad_bias = alpha.new_empty((n_slices, problem.n_charts, problem.dim), dtype=dtype)
    backward_decoder_kernel[groups, blocks, n_slices](
        call.grad_x_hat,
        forward.x,
        factors,
        call.codes,
        forward.dec_weight,
        forward.dec_bias,
        grad_weight,
        grad_bias,
        n_rows,
        length,
        problem,
        tile,
        **tile.options,
    )
    return grad_weight, grad_bias
