"""Add up each row's k outputs over a chunk of columns, in the order of `charts`.

A row with a chart out of range gets NaN: `expand` wrote nothing for that pair. Nor did it for a masked row,
whose sums are zero.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixCall, MixOutputs
from fastatlas_kernels.triton.blocks import (
    OutputFrame,
    counted_rows,
    error_in_data_units,
    load_tile,
    row_span,
    span,
    store_mixture,
)
from fastatlas_kernels.triton.config import Problem, cdiv
from fastatlas_kernels.triton.routed_expand import ColumnChunk


@triton.jit(do_not_specialize=["n_rows", "first_block"])
def combine_kernel(
    buffer: tl.tensor,  # [N, k, blocks in the chunk, T.cols]
    charts: tl.tensor,  # [N, k]
    mask: tl.tensor,  # [N], or None
    alpha: tl.tensor,  # [N, k], or None for a plain sum
    x: tl.tensor,  # [N, D]
    x_hat: tl.tensor,  # out: [N, D]
    frame: tl.tuple,  # an `OutputFrame`
    residual: tl.tensor,  # out: [N, D], or None
    errors: tl.tensor,  # out: [N, column tiles], or None
    n_rows: tl.tensor,
    first_block: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    counted = counted_rows(mask, rows, row_valid)
    block = first_block + tl.program_id(1)
    cols, col_valid = span(block * T.cols, T.cols, P.dim)
    x_tile = 0.0 if errors is None else load_tile(x, P.dim, rows, row_valid, cols, col_valid).to(tl.float32)
    mixture = tl.full((T.rows, T.cols), 0, tl.float32)
    squares = tl.full((T.rows, T.cols), 0, tl.float32)
    alpha_sum = tl.full((T.rows,), 0, tl.float32)
    for slot in tl.range(P.width, loop_unroll_factor=4):
        pairs = rows * P.width + slot
        chart = tl.load(charts + pairs, counted, 0)
        valid = (chart >= 0) & (chart < P.n_charts)
        weight = tl.where(
            valid, 1.0 if alpha is None else tl.load(alpha + pairs, row_valid, 0.0), float("nan")
        )
        places = pairs * tl.num_programs(1) + tl.program_id(1)
        y = load_tile(buffer, T.cols, places, counted & valid, tl.arange(0, T.cols), col_valid).to(tl.float32)
        mixture += weight[:, None] * y
        if errors is not None:
            squares += weight[:, None] * (y - x_tile) * (y - x_tile)
            alpha_sum += weight
    store_mixture(x_hat, frame, residual, rows, row_valid, cols, col_valid, mixture, alpha_sum, x_tile, P)
    if errors is not None:
        row_errors = errors + rows * tl.cdiv(P.dim, T.cols) + block
        tl.store(row_errors, error_in_data_units(tl.sum(squares, 1), frame), row_valid)


def combine_outputs(
    call: MixCall,
    chunk: ColumnChunk,
    outputs: MixOutputs,
    errors: Tensor | None,
    frame: OutputFrame,
    problem: Problem,
) -> None:
    """Forward: these columns of x_hat, and their share of the chart error."""
    n_rows, tile = len(call.alpha), chunk.combine_tile
    combine_kernel[cdiv(n_rows, tile.rows), len(chunk.blocks)](
        chunk.buffer,
        call.charts,
        call.mask,
        call.alpha,
        call.x,
        outputs.x_hat,
        frame,
        outputs.residual if call.save and call.with_error else None,
        errors,
        n_rows,
        chunk.blocks.start,
        problem,
        tile,
        **tile.options,
    )


def combine_gradients(call: MixCall, chunk: ColumnChunk, grad_x: Tensor, problem: Problem) -> None:
    """Backward: these columns of x's gradient, which are a plain sum."""
    n_rows, tile = len(call.alpha), chunk.combine_tile
    combine_kernel[cdiv(n_rows, tile.rows), len(chunk.blocks)](
        chunk.buffer,
        call.charts,
        call.mask,
        alpha=None,
        x=call.x,
        x_hat=grad_x,
        frame=OutputFrame(),
        residual=None,
        errors=None,
        n_rows=n_rows,
        first_block=chunk.blocks.start,
        P=problem,
        T=tile,
        **tile.options,
    )
