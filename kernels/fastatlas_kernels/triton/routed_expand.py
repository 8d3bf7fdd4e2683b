"""Each routed pair's own output over a chunk of columns: its d codes times its chart's matrix.

Forward that is y = act(Wd xi + bd). Backward it is the pair's share of x's gradient, We^T grad_codes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.triton.blocks import (
    activate,
    dot,
    load_codes,
    load_decoder,
    load_tile,
    preactivation,
    span,
    store_tile,
)
from fastatlas_kernels.triton.config import Problem, Tile
from fastatlas_kernels.triton.routing import count_runs, find_run, load_pairs


class ColumnChunk(NamedTuple):
    """Some consecutive tiles of columns, which `expand` writes and `combine` then reads."""

    buffer: Tensor  # holds [N, k, len(blocks), cols]
    blocks: range  # the tiles' indices
    expand_tile: Tile
    combine_tile: Tile


@triton.jit(do_not_specialize=["first_block", "n_blocks"])
def expand_kernel(
    codes: tl.tensor,  # [N, k, d]
    weight: tl.tensor,  # [m, D, d] with a bias, [m, d, D] without
    bias: tl.tensor,  # [m, D], or None
    charts: tl.tensor,  # [N, k]
    plan: tl.tensor,
    buffer: tl.tensor,  # out: [N, k, n_blocks, T.cols]
    first_block: tl.tensor,
    n_blocks: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    chart, _, stop, begin = find_run(plan, charts, tl.program_id(0), T.rows, P)
    if begin >= stop:
        return
    pairs, _, row_valid = load_pairs(plan, begin, stop, P, T)
    code = load_codes(codes, pairs, row_valid, P)
    lanes, lane_valid = span(0, T.cols, T.cols)
    tl.assume(n_blocks > 0)
    for block in range(n_blocks):
        cols, col_valid = span((first_block + block) * T.cols, T.cols, P.dim)
        if bias is None:
            axes, axis_valid = span(0, P.padded_chart_dim, P.chart_dim)
            encoder = load_tile(
                weight + chart * (P.chart_dim * P.dim), P.dim, axes, axis_valid, cols, col_valid
            )
            output = dot(code, encoder, None, P, T)
        else:
            decoder = load_decoder(weight, chart, cols, col_valid, P)
            output = activate(preactivation(code, decoder, bias + chart * P.dim, cols, col_valid, P, T), P)
        store_tile(buffer + block * T.cols, T.cols, pairs * n_blocks, row_valid, lanes, lane_valid, output)


def expand(
    codes: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    charts: Tensor | None,
    plan: Tensor,
    chunk: ColumnChunk,
    problem: Problem,
) -> None:
    tile = chunk.expand_tile
    expand_kernel[(count_runs(len(codes), tile.rows, problem),)](
        codes,
        weight,
        bias,
        charts,
        plan,
        chunk.buffer,
        chunk.blocks.start,
        len(chunk.blocks),
        problem,
        tile,
        **tile.options,
    )
