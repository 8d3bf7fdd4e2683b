"""Both backward kernels in one, for tiny D and d. A program takes T.charts charts and a slice of the rows."""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Weights
from fastatlas_kernels.triton.blocks import activate_backward, output_grad, put, relu_backward, repeat, span
from fastatlas_kernels.triton.config import Problem, cdiv, slice_rows, tile_for
from fastatlas_kernels.triton.small_forward import load_charts, load_fields, run_charts


@triton.jit
def _store_sums(records: tl.tensor, slots: tl.tensor, exists: tl.tensor, sums: tl.tuple) -> None:
    for field in tl.static_range(len(sums)):
        tl.store(records + slots * len(sums) + field, tl.sum(sums[field], 0), exists)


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
    charts, exists = span(tl.program_id(0) * T.charts, T.charts, P.n_charts)
    weights = load_charts(enc_weight, enc_bias, dec_weight, dec_bias, charts, exists, P)
    weight_sums = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.dim * P.chart_dim)
    bias_sums = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.dim)
    begin = tl.program_id(1).to(tl.int64) * length
    for origin in range(begin, tl.minimum(begin + length, n_rows), T.rows):
        rows = (tl.cast(origin, tl.int64) + tl.arange(0, T.rows))[:, None]
        live = rows < n_rows
        pairs = rows * P.n_charts + charts[None, :]
        wanted = live & exists[None, :]
        point = load_fields(x, rows, live, P.dim)
        g = load_fields(grad_x_hat, rows, live, P.dim)
        g_error = tl.load(grad_error + rows, live, 0.0) if P.with_error else 0.0
        weight = tl.load(alpha + pairs, wanted, 0.0)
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
        tl.store(grad_alpha + pairs, alpha_sum, wanted)
        for axis in tl.static_range(len(code)):
            tl.store(
                grad_codes + pairs * P.chart_dim + axis, relu_backward(code_sums[axis], code[axis]), wanted
            )

    slots = tl.program_id(1) * P.n_charts + charts
    _store_sums(grad_weight, slots, exists, weight_sums)
    _store_sums(grad_bias, slots, exists, bias_sums)


def small_backward(
    grad_x_hat: Tensor,
    grad_error: Tensor | None,
    x: Tensor,
    alpha: Tensor,
    weights: Weights,
    problem: Problem,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What `backward_codes` returns, then what `backward_decoder` does."""
    n_rows, tile = x.shape[0], tile_for("small_backward", problem)
    groups = cdiv(problem.n_charts, tile.charts)
    length = slice_rows(n_rows, groups, tile, tile.rows)
    n_slices = cdiv(n_rows, length)
    grads = (
        alpha.new_empty(alpha.shape),
        x.new_empty(*alpha.shape, problem.chart_dim),
        alpha.new_empty(n_slices, *weights.dec_weight.shape),
        alpha.new_empty(n_slices, *weights.dec_bias.shape),
    )
    small_backward_kernel[groups, n_slices](
        grad_x_hat, grad_error, x, alpha, *weights, *grads, n_rows, length, problem, tile, **tile.options
    )
    return grads
