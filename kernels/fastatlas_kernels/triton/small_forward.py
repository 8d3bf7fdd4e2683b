"""The dense forward for tiny D and d, where a dot would be nearly all padding.

A tile is [rows, charts], and the loops over D and d unroll into registers. No codes are stored.
"""

import triton
import triton.language as tl

from fastatlas_kernels.interface import MixCall, MixOutputs
from fastatlas_kernels.triton.blocks import (
    OutputFrame,
    activate,
    error_in_data_units,
    in_data_units,
    put,
    relu,
    repeat,
    row_span,
    span,
)
from fastatlas_kernels.triton.config import Problem, cdiv, tile_for


def is_small(dim: int, chart_dim: int) -> bool:
    """Past this size, a chart's weights and their gradients no longer fit one thread's registers."""
    return dim <= 8 and chart_dim <= 4 and dim * chart_dim <= 16


@triton.jit
def load_fields(
    records: tl.tensor, indices: tl.tensor, row_valid: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """The columns of a [..., COUNT] array at `indices`, as a tuple of float32 tensors."""
    fields: tl.tuple = ()
    for field in tl.static_range(COUNT):
        fields += (tl.load(records + indices * COUNT + field, row_valid, 0.0).to(tl.float32),)
    return fields


@triton.jit
def affine(matrix: tl.tuple, bias: tl.tuple, vector: tl.tuple) -> tl.tuple:
    """matrix @ vector + bias, on tuples; the matrix is flat and row-major."""
    outputs: tl.tuple = ()
    for i in tl.static_range(len(bias)):
        total = bias[i]
        for j in tl.static_range(len(vector)):
            total += matrix[i * len(vector) + j] * vector[j]
        outputs += (total,)
    return outputs


@triton.jit
def load_charts(
    enc_weight: tl.tensor,
    enc_bias: tl.tensor,
    dec_weight: tl.tensor,
    dec_bias: tl.tensor,
    charts: tl.tensor,
    chart_valid: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    return (
        load_fields(enc_weight, charts[None, :], chart_valid[None, :], P.chart_dim * P.dim),
        load_fields(enc_bias, charts[None, :], chart_valid[None, :], P.chart_dim),
        load_fields(dec_weight, charts[None, :], chart_valid[None, :], P.dim * P.chart_dim),
        load_fields(dec_bias, charts[None, :], chart_valid[None, :], P.dim),
    )


@triton.jit
def run_charts(weights: tl.tuple, point: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """The d codes and the D outputs, each [rows, charts]."""
    code = [relu(value) for value in affine(weights[0], weights[1], point)]
    return code, [activate(z, P) for z in affine(weights[2], weights[3], code)]


@triton.jit(do_not_specialize=["n_rows"])
def small_forward_kernel(
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, m]
    enc_weight: tl.tensor,  # [m, d, D]
    enc_bias: tl.tensor,  # [m, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    x_hat: tl.tensor,  # out: [N, D]
    frame: tl.tuple,  # an `OutputFrame`
    residual: tl.tensor,  # out: [N, D], or None
    error: tl.tensor,  # out: [N]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    point = load_fields(x, rows[:, None], row_valid[:, None], P.dim)
    mixtures = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.dim)
    residuals = repeat(tl.full((T.rows, T.charts), 0, tl.float32), P.dim)
    errors = tl.full((T.rows, T.charts), 0, tl.float32)
    for first in range(0, P.n_charts, T.charts):
        charts, chart_valid = span(first, T.charts, P.n_charts)
        weight = tl.load(
            alpha + rows[:, None] * P.n_charts + charts[None, :],
            row_valid[:, None] & chart_valid[None, :],
            0.0,
        )
        weights = load_charts(enc_weight, enc_bias, dec_weight, dec_bias, charts, chart_valid, P)
        y = run_charts(weights, point, P)[1]
        for col in tl.static_range(len(point)):
            mixtures = put(mixtures, col, mixtures[col] + weight * y[col])
            if P.with_error:
                difference = y[col] - point[col]
                residuals = put(residuals, col, residuals[col] + weight * difference)
                errors += weight * difference * difference
    for col in tl.static_range(len(point)):
        column = tl.full((T.rows,), col, tl.int32)
        result = in_data_units(tl.sum(mixtures[col], 1), frame, rows, row_valid, column, row_valid, P)
        tl.store(x_hat + rows * P.dim + col, result, row_valid)
        if residual is not None:
            tl.store(residual + rows * P.dim + col, tl.sum(residuals[col], 1), row_valid)
    if P.with_error:
        tl.store(error + rows, error_in_data_units(tl.sum(errors, 1), frame), row_valid)


def small_forward(call: MixCall, outputs: MixOutputs, frame: OutputFrame, problem: Problem) -> None:
    n_rows, tile = len(call.alpha), tile_for("small_forward", problem)
    small_forward_kernel[(cdiv(n_rows, tile.rows),)](
        call.x,
        call.alpha,
        call.enc_weight,
        call.enc_bias,
        call.dec_weight,
        call.dec_bias,
        outputs.x_hat,
        frame,
        outputs.residual if call.save and call.with_error else None,
        outputs.error,
        n_rows,
        problem,
        tile,
        **tile.options,
    )
