"""The gate's sums over rows: the gradients of its weight and bias. `gate_grads.py` has the formulas.

A program takes a *group* of T.units charts, a tile of columns, and some of the rows. Dense, the rows are cut
into equal slices. Routed, each group's pairs are cut into runs, as in `routing.py`, so a chart that most rows
choose is shared among many programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Gate
from fastatlas_kernels.triton.blocks import counted_rows, load_framed, load_tile, only_if, span, store_tile
from fastatlas_kernels.triton.config import Problem, cdiv, slice_rows, tile_for
from fastatlas_kernels.triton.gate_blocks import gain_of
from fastatlas_kernels.triton.routing import find_run, load_pairs


@triton.jit
def _sum_over_rows(
    factors: tl.tensor,
    charts: tl.tensor,
    plan: tl.tensor,
    x: tl.tensor,
    gate: tl.tuple,
    group: tl.tensor,
    begin: tl.tensor,  # a row or, routed, a place among the sorted pairs
    stop: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """These rows' share of the group's gradients: [T.units, T.cols] and [T.units]."""
    own, chart_valid = span(group * T.units, T.units, P.n_charts)
    cols, col_valid = span(tl.program_id(1) * T.cols, T.cols, P.dim)
    total = tl.full((T.units, T.cols), 0, tl.float32)
    bias_sums = tl.full((T.rows, T.units), 0, tl.float32)
    for origin in range(begin, stop, T.rows):
        if P.routed:
            pairs, rows, counted = load_pairs(plan, tl.cast(origin, tl.int64), stop, P, T)
            matches = tl.load(charts + pairs, counted, -1)[:, None] == own[None, :]
            grads = tl.where(matches, tl.load(factors + pairs, counted, 0.0)[:, None], 0.0)
        else:
            rows = tl.cast(origin, tl.int64) + tl.arange(0, T.rows)
            counted = counted_rows(gate.mask, rows, rows < stop)
            grads = load_tile(factors, P.width, rows, rows < stop, own, chart_valid)
        framed = load_framed(x, gate.centre, gate.scale, rows, counted, cols, col_valid, P)
        total = tl.dot(tl.trans(grads), framed, total, input_precision=P.precision)
        bias_sums += grads

    bias_sum = tl.sum(bias_sums, 0)
    if gate.temperature is not None:
        weight = load_tile(gate.weight, P.dim, own, chart_valid, cols, col_valid)
        total -= bias_sum[:, None] * weight.to(tl.float32)
    return total * gain_of(gate), bias_sum


@triton.jit
def _store_sums(
    sums: tl.tuple, out: tl.tuple, places: tl.tensor, place_valid: tl.tensor, P: tl.constexpr, T: tl.constexpr
) -> None:
    """Write a group's gradients to some rows of `out`, which is a weight [..., D] and a bias [...]."""
    cols, col_valid = span(tl.program_id(1) * T.cols, T.cols, P.dim)
    store_tile(out[0], P.dim, places, place_valid, cols, col_valid, sums[0])
    tl.store(out[1] + places, sums[1], only_if(tl.program_id(1) == 0, place_valid))


@triton.jit(do_not_specialize=["n_rows"])
def gate_weight_kernel(
    factors: tl.tensor,  # [N, m]
    x: tl.tensor,  # [N, D]
    gate: tl.tuple,
    slices: tl.tuple,  # out: [slices, m, D] and [slices, m]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    length = tl.cdiv(n_rows.to(tl.int64), tl.num_programs(2) * T.rows) * T.rows
    begin = tl.program_id(2) * length
    stop = tl.minimum(n_rows, begin + length)
    sums = _sum_over_rows(factors, None, None, x, gate, tl.program_id(0), begin, stop, P, T)
    own, chart_valid = span(tl.program_id(0) * T.units, T.units, P.n_charts)
    _store_sums(sums, slices, tl.program_id(2).to(tl.int64) * P.n_charts + own, chart_valid, P, T)


@triton.jit(do_not_specialize=["length"])
def routed_gate_weight_kernel(
    factors: tl.tensor,  # [N, k]
    charts: tl.tensor,  # [N, k]
    plan: tl.tensor,
    x: tl.tensor,  # [N, D]
    gate: tl.tuple,
    later: tl.tuple,  # [segments, T.units, D] and [segments, T.units]: the sums of each segment's later run
    grads: tl.tuple,  # out: [m, D] and [m]
    length: tl.tensor,  # pairs in a run
    P: tl.constexpr,
    T: tl.constexpr,
    LATER_RUNS: tl.constexpr,
) -> None:
    """With LATER_RUNS, write `later`. Without, sum each group's first run and add its later ones in order."""
    run = tl.program_id(0) + (tl.cdiv(P.n_charts, T.units) if LATER_RUNS else 0)
    group, start, stop, begin = find_run(plan, charts, run, length, P, T.units)
    if LATER_RUNS:  # noqa: SIM102
        if begin >= stop:
            return
    end = tl.minimum(stop, begin + length)
    total, bias_sum = _sum_over_rows(factors, charts, plan, x, gate, group, begin, end, P, T)

    units, unit_valid = span(0, T.units, T.units)
    if LATER_RUNS:
        _store_sums((total, bias_sum), later, tl.program_id(0) * T.units + units, unit_valid, P, T)
    else:
        cols, col_valid = span(tl.program_id(1) * T.cols, T.cols, P.dim)
        for later_begin in range(start + length, stop, length):
            places = later_begin // length * T.units + units
            total += load_tile(later[0], P.dim, places, unit_valid, cols, col_valid)
            bias_sum += tl.load(later[1] + places)
        own, chart_valid = span(group * T.units, T.units, P.n_charts)
        _store_sums((total, bias_sum), grads, own, chart_valid, P, T)


def sum_by_chart(
    factors: Tensor, x: Tensor, gate: Gate, grad_weight: Tensor, grad_bias: Tensor, problem: Problem
) -> None:
    """grad_weight[i] = sum_n factors[n, i] x[n], and grad_bias[i] = sum_n factors[n, i]."""
    n_rows, tile = len(x), tile_for("gate_weight", problem)
    groups, blocks = cdiv(problem.n_charts, tile.units), cdiv(problem.dim, tile.cols)
    n_slices = max(1, min(tile.programs // (groups * blocks), cdiv(n_rows, tile.rows)))
    # A single slice is the gradient itself. Several are still to be added up, and so stay in float32.
    slices = grad_weight, grad_bias
    if n_slices > 1:
        slices = factors.new_empty(n_slices, *grad_weight.shape), factors.new_empty(n_slices, len(grad_bias))
    gate_weight_kernel[groups, blocks, n_slices](
        factors, x, gate, slices, n_rows, problem, tile, **tile.options
    )
    if n_slices > 1:
        _add_slices(slices[0], grad_weight)
        _add_slices(slices[1], grad_bias)


def _add_slices(slices: Tensor, out: Tensor) -> None:
    if out.dtype == slices.dtype:
        torch.sum(slices, 0, out=out)
    else:
        out.copy_(slices.sum(0))


def sum_by_chosen_chart(
    factors: Tensor,
    charts: Tensor,
    plan: Tensor,
    x: Tensor,
    gate: Gate,
    grad_weight: Tensor,
    grad_bias: Tensor,
    problem: Problem,
) -> None:
    """`sum_by_chart` for `factors` [N, k], which belong to `charts`. Only the pairs in the plan count."""
    tile = tile_for("routed_gate_weight", problem)
    groups, blocks = cdiv(problem.n_charts, tile.units), cdiv(problem.dim, tile.cols)
    length = slice_rows(charts.numel(), blocks, tile, tile.rows)
    n_segments = cdiv(charts.numel(), length)
    later = factors.new_empty(n_segments, tile.units, problem.dim), factors.new_empty(n_segments, tile.units)

    arguments = factors, charts, plan, x, gate, later, (grad_weight, grad_bias), length, problem, tile
    if n_segments > 1:
        routed_gate_weight_kernel[n_segments, blocks](*arguments, LATER_RUNS=True, **tile.options)
    routed_gate_weight_kernel[groups, blocks](*arguments, LATER_RUNS=False, **tile.options)
