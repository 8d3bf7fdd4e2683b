"""Both backward kernels in one, for tiny D and d. A program takes T.charts charts and a slice of the rows."""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall
from fastatlas_kernels.triton.blocks import activate_backward, output_grad, put, relu_backward, repeat, span
from fastatlas_kernels.triton.config import Problem, cdiv, slice_rows, tile_for
from fastatlas_kernels.triton.small_forward import load_charts, load_fields, run_charts


@triton.jit
def _store_sums(records: tl.tensor, slots: tl.tensor, chart_valid: tl.tensor, sums: tl.tuple) -> None:
    for field in tl.static_range(len(sums)):
        tl.store(records + slots * len(sums) + field, tl.sum(sums[field], 0), chart_valid)


@triton.jit(do_not_specialize=["n_rows", "length"])
def small_backward_kernel(
    grad_x_hat: tl.tensor,  # [N, D]
    grad_error: tl.tensor,  # [N], or None
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, m]
    enc_weight: tl.tensor,  # [m, d, D]
    enc_bias: tl.tensor,  # [m, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    grad_alpha: tl.tensor,  # out: [N, m]
    grad_codes: tl.tensor,  # out: [N, m, d]
    grad_weight: tl.tensor,  # out: [slices, m, D, d]
    grad_bias: tl.tensor,  # out: [slices, m, D]
    n_rows: tl.tensor,
    length: tl.tensor,  # rows in a slice
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    charts, chart_valid = span(tl.program_id(0) * T.charts, T.charts, P.n_charts)
    weights = load_charts(enc_weight, enc_bias, dec_weight, dec_bias, charts, chart_valid, P)
    weight_sums = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.dim * P.chart_dim)
    bias_sums = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.dim)
    begin = tl.program_id(1).to(tl.int64) * length
    for origin in range(begin, tl.minimum(begin + length, n_rows), T.rows):
        rows = (tl.cast(origin, tl.int64) + tl.arange(0, T.rows))[:, None]
        row_valid = rows < n_rows
        pairs = rows * P.n_charts + charts[None, :]
        pair_valid = row_valid & chart_valid[None, :]
        point = load_fields(x, rows, row_valid, P.dim)
        g = load_fields(grad_x_hat, rows, row_valid, P.dim)
        g_error = tl.load(grad_error + rows, row_valid, 0.0) if P.with_error else 0.0
        weight = tl.load(alpha + pairs, pair_valid, 0.0)
        code, y = run_charts(weights, point, P)

        alpha_sum = tl.full((T.rows, T.charts), 0, tl.float32)
        code_sums = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.chart_dim)
        for col in tl.static_range(len(point)):
            alpha_sum += g[col] * y[col]
            if P.with_error:
                alpha_sum += g_error * (y[col] - point[col]) * (y[col] - point[col])
            dz = activate_backward(weight * output_grad(y[col], g[col], point[col], g_error, P), y[col], P)
            bias_sums = put(bias_sums, col, bias_sums[col] + dz)
            for axis in tl.static_range(len(code)):
                code_sums = put(code_sums, axis, code_sums[axis] + dz * weights[2][col * P.chart_dim + axis])
                weight_sum = weight_sums[col * P.chart_dim + axis] + dz * code[axis]
                weight_sums = put(weight_sums, col * P.chart_dim + axis, weight_sum)
        tl.store(grad_alpha + pairs, alpha_sum, pair_valid)
        for axis in tl.static_range(len(code)):
            tl.store(
                grad_codes + pairs * P.chart_dim + axis,
                relu_backward(code_sums[axis], code[axis]),
                pair_valid,
            )

    slots = tl.program_id(1) * P.n_charts + charts
    _store_sums(grad_weight, slots, chart_valid, weight_sums)
    _store_sums(grad_bias, slots, chart_valid, bias_sums)


def small_backward(call: MixBackwardCall, problem: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of alpha and of the codes, then those of dec_weight and dec_bias for each slice."""
    forward, alpha = call.forward, call.forward.alpha
    n_rows, tile = len(alpha), tile_for("small_backward", problem)
    groups = cdiv(problem.n_charts, tile.charts)
    length = slice_rows(n_rows, groups, tile, tile.rows)
    n_slices = cdiv(n_rows, length)
    grad_alpha = alpha.new_empty(alpha.shape)
    grad_codes = alpha.new_empty((n_rows, problem.n_charts, problem.chart_dim), dtype=forward.dtype)
    grad_weight = alpha.new_empty(n_slices, problem.n_charts, problem.dim, problem.chart_dim)
    grad_bias = alpha.new_empty(n_slices, problem.n_charts, problem.dim)
    small_backward_kernel[groups, n_slices](
        call.grad_x_hat,
        call.grad_error,
        forward.x,
        alpha,
        forward.enc_weight,
        forward.enc_bias,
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
