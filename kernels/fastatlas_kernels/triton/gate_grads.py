"""Backward through the gate: the logits' gradients dl, and from them those of x and of the weight and bias.

    dx = gain / scale * sum_i dl_i w_i      db_i = sum over rows of dl_i
    dw_i = gain * (sum over rows of dl_i r - db_i w_i), whose last term only a distance gate has

Routed, each sum takes the chosen pairs alone. `gate_weight.py` has the sums over rows.
"""

import triton
import triton.language as tl

from fastatlas_kernels.triton.blocks import counted_rows, load_tile, row_span, span, store_tile
from fastatlas_kernels.triton.exact_dot import add_product, finish_product, start_product
from fastatlas_kernels.triton.gate_blocks import gain_of


@triton.jit
def _load_weights_and_grads(
    grad_alpha: tl.tensor,
    grad_entropy: tl.tensor,
    alpha: tl.tensor,
    rows: tl.tensor,
    counted: tl.tensor,
    slots: tl.tensor,
    slot_valid: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """The weights, and their whole gradient up to a constant for each row."""
    weights = load_tile(alpha, P.width, rows, counted, slots, slot_valid)
    grads = load_tile(grad_alpha, P.width, rows, counted, slots, slot_valid)
    if grad_entropy is not None:
        grads -= tl.load(grad_entropy + rows, counted, 0.0)[:, None] * tl.log(
            tl.where(weights > 0, weights, 1.0)
        )
    return weights, grads


@triton.jit(do_not_specialize=["n_rows"])
def logits_grad_kernel(
    grad_alpha: tl.tensor,  # [N, width]
    grad_entropy: tl.tensor,  # [N], or None
    alpha: tl.tensor,  # [N, width]
    mask: tl.tensor,  # [N], or None
    grad_logits: tl.tensor,  # out: [N, width]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(mask, rows, row_valid)
    mean = tl.full((T.rows,), 0, tl.float32)
    for first in range(0, P.width, T.units):
        slots, slot_valid = span(first, T.units, P.width)
        weights, grads = _load_weights_and_grads(
            grad_alpha, grad_entropy, alpha, rows, counted, slots, slot_valid, P
        )
        mean += tl.sum(weights * grads, 1)
    for first in range(0, P.width, T.units):
        slots, slot_valid = span(first, T.units, P.width)
        weights, grads = _load_weights_and_grads(
            grad_alpha, grad_entropy, alpha, rows, counted, slots, slot_valid, P
        )
        store_tile(
            grad_logits, P.width, rows, row_valid, slots, slot_valid, weights * (grads - mean[:, None])
        )


@triton.jit(do_not_specialize=["n_rows"])
def gate_rows_kernel(
    grad_logits: tl.tensor,  # [N, width]
    charts: tl.tensor,  # [N, k], or None
    gate: tl.tuple,
    grad_x: tl.tensor,  # out: [N, D]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    blocks = tl.cdiv(P.dim, T.cols)
    rows, row_valid = row_span(tl.program_id(0) // blocks, n_rows, T.rows)
    cols, col_valid = span(tl.program_id(0) % blocks * T.cols, T.cols, P.dim)
    if P.routed:
        total = tl.full((T.rows, T.cols), 0, tl.float32)
        for slot in range(P.width):
            chosen = tl.load(charts + rows * P.width + slot, row_valid, 0)
            weight = load_tile(gate.weight, P.dim, chosen, row_valid, cols, col_valid).to(tl.float32)
            total += tl.load(grad_logits + rows * P.width + slot, row_valid, 0.0)[:, None] * weight
    else:
        sums = start_product(T.rows, T.cols)
        for first in range(0, P.n_charts, T.units):
            some, chart_valid = span(first, T.units, P.n_charts)
            weight = load_tile(gate.weight, P.dim, some, chart_valid, cols, col_valid)
            grads = load_tile(grad_logits, P.width, rows, row_valid, some, chart_valid)
            sums = add_product(sums, grads, weight, P)
        total = finish_product(sums)
    total *= gain_of(gate)
    if gate.scale is not None:
        total *= 1 / tl.load(gate.scale)
    store_tile(grad_x, P.dim, rows, row_valid, cols, col_valid, total)
