"""The gate's logits. `gate` is a `Gate`, with pointers for its tensors.

With many rows, the kernel that needs a tile of logits multiplies rows and weights itself. With few rows that
would leave most of the GPU idle. Then `partial_logits` runs first. It gives each program a tile of charts
and one *section* of the D columns, and the next kernel only adds up the sections, in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Gate
from fastatlas_kernels.triton.blocks import counted_rows, load_tile, row_span, span, store_tile, to_frame
from fastatlas_kernels.triton.config import FEW_ROWS, Problem, Tile, cdiv, tile_for
from fastatlas_kernels.triton.exact_dot import add_product, finish_product, start_product

_LEAST_SECTION = 128  # columns. Shorter sections make more programs, but also more partial logits to add up
_STEPS_PER_LAUNCH = 8  # one more launch must save a program at least this many steps of its loop


@triton.jit
def _logits_of_columns(
    x: tl.tensor,
    gate: tl.tuple,
    rows: tl.tensor,
    counted: tl.tensor,
    charts: tl.tensor,
    chart_valid: tl.tensor,
    begin: tl.tensor,  # the first column, a multiple of T.depth
    end: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """r . w over some columns, or 2 r . w - |w|^2 for a distance gate. It means nothing in a masked row."""
    sums = start_product(T.rows, T.units)
    squares = tl.full((T.units, T.depth), 0, tl.float32)
    for first in range(begin, end, T.depth):
        cols, col_valid = span(first, T.depth, P.dim)
        x_tile = load_tile(x, P.dim, rows, counted, cols, col_valid)
        framed = to_frame(x_tile, gate.centre, gate.scale, cols, col_valid)
        weight = load_tile(gate.weight, P.dim, charts, chart_valid, cols, col_valid)
        if gate.centre is None and weight.dtype == tl.float16:
            # This changes no value. Without a step here, Triton cuts x into pieces twice, in two layouts.
            framed = tl.where(counted[:, None], framed, 0.0)
        sums = add_product(sums, framed, tl.trans(weight), P)
        if gate.temperature is not None:
            squares += weight.to(tl.float32) * weight.to(tl.float32)
    logits = finish_product(sums)
    if gate.temperature is not None:
        logits = 2 * logits - tl.sum(squares, 1)[None, :]
    return logits


@triton.jit
def find_logits(
    x: tl.tensor,
    gate: tl.tuple,
    partial: tl.tensor,  # [N, n_sections, m] from `partial_logits_kernel`, or None
    n_sections: tl.tensor,
    rows: tl.tensor,
    counted: tl.tensor,
    charts: tl.tensor,
    chart_valid: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """[T.rows, T.units]."""
    if partial is None:
        logits = _logits_of_columns(x, gate, rows, counted, charts, chart_valid, 0, P.dim, P, T)
    else:
        logits = tl.full((T.rows, T.units), 0, tl.float32)
        for section in tl.range(n_sections, loop_unroll_factor=4):
            places = rows * n_sections + section
            logits += load_tile(partial, P.n_charts, places, counted, charts, chart_valid)
    # Only now, since dividing each section would round two charts that tie in different ways.
    if gate.temperature is not None:
        logits *= 1 / tl.load(gate.temperature)
    if gate.bias is not None:
        logits += tl.load(gate.bias + charts, chart_valid, 0.0).to(tl.float32)[None, :]
    return logits


@triton.jit(do_not_specialize=["n_rows", "n_steps"])
def partial_logits_kernel(
    x: tl.tensor,  # [N, D]
    gate: tl.tuple,
    partial: tl.tensor,  # out: [N, sections, m]
    n_rows: tl.tensor,
    n_steps: tl.tensor,  # of T.depth columns, in a section
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(gate.mask, rows, row_valid)
    charts, chart_valid = span(tl.program_id(1) * T.units, T.units, P.n_charts)
    begin = tl.program_id(2) * n_steps * T.depth
    end = tl.minimum(begin + n_steps * T.depth, P.dim)
    tl.assume(begin < end)  # a loop that might not run makes ptxas serialise its wgmma instructions
    logits = _logits_of_columns(x, gate, rows, counted, charts, chart_valid, begin, end, P, T)
    places = rows * tl.num_programs(2) + tl.program_id(2)
    store_tile(partial, P.n_charts, places, row_valid, charts, chart_valid, logits)


class LogitSource(NamedTuple):
    """What a kernel needs to call `find_logits`."""

    tile: Tile
    partial: Tensor | None = None
    n_sections: int = 1


def _product_tile(n_rows: int, gate: Gate, problem: Problem) -> Tile:
    if n_rows <= FEW_ROWS:
        return tile_for("few_gate", problem)
    has_two_pieces = problem.half and gate.weight.dtype == torch.float16  # which take more registers
    return tile_for("float16_gate" if has_two_pieces else "gate", problem)


def prepare_logits(x: Tensor, gate: Gate, problem: Problem) -> LogitSource:
    """Launch `partial_logits` if the rows are too few to fill the GPU. The choice never depends on k."""
    n_rows = len(x)
    tile = _product_tile(n_rows, gate, problem)
    row_tiles, chart_tiles = cdiv(n_rows, tile.rows), cdiv(problem.n_charts, tile.units)
    all_steps = cdiv(problem.dim, tile.depth)

    most_sections = min(tile.programs // (row_tiles * chart_tiles), problem.dim // _LEAST_SECTION)
    n_steps = cdiv(all_steps, max(most_sections, 1))
    n_sections = cdiv(all_steps, n_steps)

    # `select` itself shares out the charts, so a routed gate gains from sections alone.
    is_idle = n_sections > 1 if problem.routed else 2 * row_tiles <= tile.programs
    if not is_idle or chart_tiles * all_steps - n_steps < _STEPS_PER_LAUNCH:
        return LogitSource(tile)
    partial = x.new_empty((n_rows, n_sections, problem.n_charts), dtype=torch.float32)
    partial_logits_kernel[row_tiles, chart_tiles, n_sections](
        x, gate, partial, n_rows, n_steps, problem, tile, **tile.options
    )
    return LogitSource(tile_for("gate_from_partial", problem), partial, n_sections)
