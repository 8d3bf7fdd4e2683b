"""`backward_codes` and `backward_decoder` in one, which recomputes each decoder once and not twice.

A program takes T.charts charts and a slice of the rows. The decoders' gradients for all of D do not fit its
registers, so it adds each tile to sums of its own in memory, which must fit L2. Only a timing can tell
whether that traffic costs less than the work it saves, so the tile's `chosen` switches this kernel on.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall
from fastatlas_kernels.triton.backward_codes import add_columns, load_upstream, start_sums, store_sums
from fastatlas_kernels.triton.blocks import (
    dot,
    load_codes,
    load_tile,
    only_if,
    put,
    span,
    store_codes,
    store_tile,
)
from fastatlas_kernels.triton.config import Problem, Tile, cdiv, slice_rows

_L2_BYTES = 32 << 20  # an H100's 50 MB, less room for the rows that stream through


def is_chosen(problem: Problem, tile: Tile) -> bool:
    """Whether the tile asks for this kernel, and all programs' float32 sums fit L2."""
    charts = max(tile.programs * tile.charts, problem.n_charts)  # over all slices
    return tile.chosen and 4 * charts * problem.dim * (problem.chart_dim + 1) <= _L2_BYTES


@triton.jit(do_not_specialize=["n_rows", "length"])
def backward_once_kernel(
    grad_x_hat: tl.tensor,  # [N, D]
    grad_error: tl.tensor,  # [N], or None
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, m]
    codes: tl.tensor,  # [N, m, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    grad_alpha: tl.tensor,  # out: [N, m]
    grad_codes: tl.tensor,  # out: [N, m, d]
    grad_weight: tl.tensor,  # added to: [slices, m, D, d]
    grad_bias: tl.tensor,  # added to: [slices, m, D]
    n_rows: tl.tensor,
    length: tl.tensor,  # rows in a slice
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    CHARTS: tl.constexpr = T.charts
    first_chart = tl.program_id(0) * T.charts
    begin = tl.program_id(1).to(tl.int64) * length
    count = tl.minimum(n_rows - begin, length).to(tl.int32)
    # Offsets inside a tile fit 32 bits, which saves registers; only the tile's origin needs 64.
    rows, axes = tl.arange(0, T.rows), tl.arange(0, 16)
    tl.assume(count > 0)
    for done in range(0, count, T.rows):
        origin, row_valid = begin + done, rows < count - done
        pairs = (origin + rows) * P.n_charts + first_chart
        g_error = tl.load(grad_error + origin + rows, row_valid, 0.0)[:, None] if P.with_error else 0.0
        # dz lacks its factor alpha, so alpha goes into the other operand of each sum over rows.
        # For each chart: the codes, alpha * codes, and alpha padded to the width of a dot.
        factors: tl.tuple = ()
        for i in tl.static_range(CHARTS):
            pair_valid = only_if(first_chart + i < P.n_charts, row_valid)
            code = load_codes(codes, pairs + i, pair_valid, P)
            weight = tl.load(alpha + pairs + i, pair_valid, 0.0)[:, None]
            weights = tl.where(axes[None, :] == 0, weight, 0.0).to(code.dtype)
            factors += ((code, (weight * code.to(tl.float32)).to(code.dtype), weights),)
        sums = start_sums(P, T)

        for first in tl.range(0, P.dim, T.cols, num_stages=T.stages):
            cols, col_valid = span(first, T.cols, P.dim)
            upstream = load_upstream(
                grad_x_hat + origin * P.dim, x + origin * P.dim, g_error, rows, row_valid, cols, col_valid, P
            )
            for i in tl.static_range(CHARTS):
                chart = tl.minimum(first_chart + i, P.n_charts - 1)
                added, dz = add_columns(
                    sums[i],
                    factors[i][0],
                    upstream,
                    g_error,
                    dec_weight,
                    dec_bias,
                    chart,
                    cols,
                    col_valid,
                    P,
                    T,
                )
                sums = put(sums, i, added)
                slot = (tl.program_id(1).to(tl.int64) * P.n_charts + chart) * P.dim
                slot_valid = only_if(first_chart + i < P.n_charts, col_valid)
                weight_sums, bias_sums = grad_weight + slot * P.chart_dim, grad_bias + slot
                weight_sum = dot(tl.trans(dz), factors[i][1], None, P, T)
                weight_sum += load_codes(weight_sums, cols, slot_valid, P)
                store_codes(weight_sums, cols, slot_valid, weight_sum, P)
                bias_sum = dot(tl.trans(dz), factors[i][2], None, P, T)
                bias_sum += load_tile(bias_sums, 1, cols, slot_valid, axes, axes == 0)
                store_tile(bias_sums, 1, cols, slot_valid, axes, axes == 0, bias_sum)

        for i in tl.static_range(CHARTS):
            pair_valid = only_if(first_chart + i < P.n_charts, row_valid)
            store_sums(sums[i], g_error, alpha, codes, grad_alpha, grad_codes, pairs + i, pair_valid, P, T)
        tl.debug_barrier()  # in the next tile, a thread may read sums that another wrote


def backward_once(
    call: MixBackwardCall, problem: Problem, tile: Tile
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of alpha and of the codes, then those of dec_weight and dec_bias for each slice."""
    forward, alpha = call.forward, call.forward.alpha
    n_rows, groups = len(alpha), cdiv(problem.n_charts, tile.charts)
    length = slice_rows(n_rows, groups, tile, tile.rows)
    n_slices = cdiv(n_rows, length)
    grad_alpha = alpha.new_empty(alpha.shape)
    grad_codes = call.codes.new_empty(call.codes.shape)
    grad_weight = alpha.new_zeros(n_slices, problem.n_charts, problem.dim, problem.chart_dim)
    grad_bias = alpha.new_zeros(n_slices, problem.n_charts, problem.dim)
    backward_once_kernel[groups, n_slices](
        call.grad_x_hat,
        call.grad_error,
        forward.x,
        alpha,
        call.codes,
        forward.dec_weight,
        forward.dec_bias,
        grad_alpha,
        grad_codes,
        grad_weight,
        grad_bias,
        n_rows,
        length,
        problem,
        tile,
        **tile.options,
    )
    return grad_alpha, grad_codes, grad_weight, grad_bias
