"""Backward's sums over D: the gradients of alpha and of the encoders' preactivations.

A program takes a tile of rows and T.charts charts (routed: one run), and recomputes their decoders.
Below, xi is a chart's code, z = Wd xi + bd, and y = relu(z). g is the gradient of x_hat, and dz that of z.

    grad_alpha = g . y + g_error |y - x|^2        grad_codes = alpha [xi > 0] (dz Wd)

With `bias_by_dot`, the tensor cores take the first sum. They give S = dz . z as xi . (dz Wd) + dz . bd, and

    grad_alpha = S - g_error (|y|^2 - |x|^2)

The difference of squares costs 2^-24 y^2, which is far less than rounding dz to 16 bits costs S.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixBackwardCall
from fastatlas_kernels.triton.blocks import (
    activate,
    activate_backward,
    add_products,
    dot,
    load_codes,
    load_decoder,
    load_padded_bias,
    load_tile,
    only_if,
    output_grad,
    preactivation,
    put,
    relu_backward,
    repeat,
    row_span,
    span,
    store_codes,
)
from fastatlas_kernels.triton.config import Problem, cdiv, tile_for
from fastatlas_kernels.triton.routing import count_runs, find_run, load_pairs


@triton.jit
def load_upstream(
    grad_x_hat: tl.tensor,
    x: tl.tensor,
    g_error: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """What all charts share: g, x, and the part of dy that does not depend on y."""
    g = load_tile(grad_x_hat, P.dim, rows, row_valid, cols, col_valid).to(tl.float32)
    x_tile = load_tile(x, P.dim, rows, row_valid, cols, col_valid).to(tl.float32) if P.with_error else 0.0
    return g, x_tile, g - (2 * g_error) * x_tile if P.with_error else g


@triton.jit
def start_sums(P: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """For each chart: dz Wd; dz . bd, in the first column; and the other terms of grad_alpha, in parts."""
    zeros = (
        tl.full((T.rows, P.padded_chart_dim), 0, tl.float32),
        tl.full((T.rows, 16), 0, tl.float32),
        tl.full((T.rows, 8), 0, tl.float32),
    )
    return repeat(zeros, T.charts)


@triton.jit
def add_columns(
    sums: tl.tuple,
    code: tl.tensor,
    upstream: tl.tuple,
    g_error: tl.tensor,
    dec_weight: tl.tensor,
    dec_bias: tl.tensor,
    chart: tl.tensor,
    cols: tl.tensor,
    col_valid: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """One chart's sums with some more columns, and their dz. alpha is applied later, in `store_sums`."""
    code_sum, bias_sum, parts = sums
    g, x_tile, shared = upstream
    decoder, bias = load_decoder(dec_weight, chart, cols, col_valid, P), dec_bias + chart * P.dim
    z = preactivation(code, decoder, bias, cols, col_valid, P, T)
    if T.bias_by_dot and (P.half or not P.with_error):
        dz = activate_backward(shared + (2 * g_error) * z if P.with_error else g, z, P).to(decoder.dtype)
        bias_sum = dot(dz, tl.trans(load_padded_bias(bias, cols, col_valid).to(dz.dtype)), bias_sum, P, T)
        if P.with_error:
            # Subtract x^2 and add y^2 in turn, so that the sum stays as small as their difference.
            parts = add_products(parts - add_products(tl.zeros_like(parts), x_tile, x_tile), z, z, P.relu)
    else:
        y = activate(z, P)
        parts = add_products(parts, g, y)
        if P.with_error:
            parts = add_products(parts, g_error * (y - x_tile), y - x_tile)
        dz = activate_backward(output_grad(y, g, x_tile, g_error, P), y, P).to(decoder.dtype)
    return (dot(dz, decoder, code_sum, P, T), bias_sum, parts), dz


@triton.jit
def store_sums(
    sums: tl.tuple,
    g_error: tl.tensor,
    alpha: tl.tensor,
    codes: tl.tensor,
    grad_alpha: tl.tensor,
    grad_codes: tl.tensor,
    pairs: tl.tensor,
    pair_valid: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    code_sum, bias_sum, parts = sums
    xi = load_codes(codes, pairs, pair_valid, P).to(tl.float32)
    BY_DOT: tl.constexpr = T.bias_by_dot and (P.half or not P.with_error)
    if BY_DOT:
        total = tl.sum(bias_sum, 1) + tl.sum(xi * code_sum, 1)
        if P.with_error:
            total -= tl.sum(g_error * parts, 1)
    else:
        total = tl.sum(parts, 1)
    tl.store(grad_alpha + pairs, total, pair_valid)
    weight = tl.load(alpha + pairs, pair_valid, 0.0)[:, None]
    grad = weight * code_sum if P.given_codes else relu_backward(weight * code_sum, xi)
    store_codes(grad_codes, pairs, pair_valid, grad, P)


@triton.jit(do_not_specialize=["n_rows"])
def backward_codes_kernel(
    grad_x_hat: tl.tensor,  # [N, D]
    grad_error: tl.tensor,  # [N], or None
    x: tl.tensor,  # [N, D]
    alpha: tl.tensor,  # [N, width]
    charts: tl.tensor,  # [N, k], or None
    plan: tl.tensor,  # or None
    codes: tl.tensor,  # [N, width, d]
    dec_weight: tl.tensor,  # [m, D, d]
    dec_bias: tl.tensor,  # [m, D]
    grad_alpha: tl.tensor,  # out: [N, width]
    grad_codes: tl.tensor,  # out: [N, width, d]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    CHARTS: tl.constexpr = T.charts
    if P.routed:
        tl.static_assert(T.charts == 1)
        first_chart, _, stop, begin = find_run(plan, charts, tl.program_id(0), T.rows, P)
        if begin >= stop:
            return
        pairs, rows, row_valid = load_pairs(plan, begin, stop, P, T)
    else:
        # Neighbouring programs share their rows, which then come from L2.
        groups = tl.cdiv(P.n_charts, T.charts)
        first_chart = tl.program_id(0) % groups * T.charts
        rows, row_valid = row_span(tl.program_id(0) // groups, n_rows, T.rows)
        pairs = rows * P.n_charts + first_chart

    code: tl.tuple = ()
    for i in tl.static_range(CHARTS):
        code += (load_codes(codes, pairs + i, only_if(first_chart + i < P.n_charts, row_valid), P),)
    g_error = tl.load(grad_error + rows, row_valid, 0.0)[:, None] if P.with_error else 0.0
    sums = start_sums(P, T)

    # Unless a loop states its stages, only the loads that feed a dot are prefetched.
    for first in tl.range(0, P.dim, T.cols, num_stages=T.stages):
        cols, col_valid = span(first, T.cols, P.dim)
        upstream = load_upstream(grad_x_hat, x, g_error, rows, row_valid, cols, col_valid, P)
        for i in tl.static_range(CHARTS):
            chart = tl.minimum(first_chart + i, P.n_charts - 1)
            added = add_columns(
                sums[i], code[i], upstream, g_error, dec_weight, dec_bias, chart, cols, col_valid, P, T
            )
            sums = put(sums, i, added[0])

    for i in tl.static_range(CHARTS):
        pair_valid = only_if(first_chart + i < P.n_charts, row_valid)
        store_sums(sums[i], g_error, alpha, codes, grad_alpha, grad_codes, pairs + i, pair_valid, P, T)


def backward_codes(call: MixBackwardCall, problem: Problem) -> tuple[Tensor, Tensor]:
    """The gradients of alpha and of the codes before their ReLU."""
    forward, alpha = call.forward, call.forward.alpha
    n_rows = len(alpha)
    if problem.routed:
        tile = tile_for("routed_backward_codes", problem)
        programs = count_runs(n_rows, tile.rows, problem)
        grad_alpha = alpha.new_full(alpha.shape, float("nan"))  # stays where a chart is out of range
    else:
        tile = tile_for("backward_codes", problem)
        programs = cdiv(n_rows, tile.rows) * cdiv(problem.n_charts, tile.charts)
        grad_alpha = alpha.new_empty(alpha.shape)
    grad_codes = call.codes.new_empty(call.codes.shape)
    if problem.routed and forward.mask is not None:  # no run holds a masked row
        grad_alpha = grad_alpha.where(forward.mask[:, None], 0)
        grad_codes.zero_()
    backward_codes_kernel[(programs,)](
        call.grad_x_hat,
        call.grad_error,
        forward.x,
        alpha,
        forward.charts,
        call.plan if problem.routed else None,
        call.codes,
        forward.dec_weight,
        forward.dec_bias,
        grad_alpha,
        grad_codes,
        n_rows,
        problem,
        tile,
        **tile.options,
    )
    return grad_alpha, grad_codes
