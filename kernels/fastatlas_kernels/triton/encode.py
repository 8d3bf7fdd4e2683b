"""The encoders: codes = relu(x We^T + be). A *unit* is one of their m d outputs.

Dense, this is one [N, D] by [D, m d] product. Routed, a program gathers a run's rows for one chart.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import MixCall, MixOutputs
from fastatlas_kernels.triton.blocks import dot, load_tile, relu, row_span, span, store_codes, store_tile
from fastatlas_kernels.triton.config import Problem, Tile, cdiv
from fastatlas_kernels.triton.routing import count_runs, find_run, load_pairs


@triton.jit
def _encoded(
    x: tl.tensor,
    enc_weight: tl.tensor,
    enc_bias: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    units: tl.tensor,  # int64 rows of enc_weight as [m d, D]
    unit_valid: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    total = tl.full((T.rows, units.shape[0]), 0, tl.float32)
    for first in range(0, P.dim, T.depth):
        cols, col_valid = span(first, T.depth, P.dim)
        x_tile = load_tile(x, P.dim, rows, row_valid, cols, col_valid)
        encoder = load_tile(enc_weight, P.dim, units, unit_valid, cols, col_valid)
        total = dot(x_tile, tl.trans(encoder), total, P, T)
    return relu(total + tl.load(enc_bias + units, unit_valid, 0.0).to(tl.float32)[None, :])


@triton.jit
def encode_units(
    x: tl.tensor,
    enc_weight: tl.tensor,
    enc_bias: tl.tensor,
    codes: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Write T.units of the rows' m d dense codes."""
    units, unit_valid = span(first, T.units, P.n_charts * P.chart_dim)
    code = _encoded(x, enc_weight, enc_bias, rows, row_valid, units.to(tl.int64), unit_valid, P, T)
    store_tile(codes, P.n_charts * P.chart_dim, rows, row_valid, units, unit_valid, code)


@triton.jit(do_not_specialize=["n_rows"])
def encode_kernel(
    x: tl.tensor,  # [N, D]
    enc_weight: tl.tensor,  # [m, d, D]
    enc_bias: tl.tensor,  # [m, d]
    charts: tl.tensor,  # [N, k], or None
    plan: tl.tensor,  # or None
    codes: tl.tensor,  # out: [N, width, d]
    n_rows: tl.tensor,
    P: tl.constexpr,
    T: tl.constexpr,
) -> None:
    if P.routed:
        chart, _, stop, begin = find_run(plan, charts, tl.program_id(0), T.rows, P)
        if begin < stop:
            pairs, rows, row_valid = load_pairs(plan, begin, stop, P, T)
            units, unit_valid = span(0, P.padded_chart_dim, P.chart_dim)
            chart_units = chart * P.chart_dim + units
            code = _encoded(x, enc_weight, enc_bias, rows, row_valid, chart_units, unit_valid, P, T)
            store_codes(codes, pairs, row_valid, code, P)
    else:
        # Neighbouring programs share their rows, which then come from L2.
        blocks = tl.cdiv(P.n_charts * P.chart_dim, T.units)
        rows, row_valid = row_span(tl.program_id(0) // blocks, n_rows, T.rows)
        first = tl.program_id(0) % blocks * T.units
        encode_units(x, enc_weight, enc_bias, codes, rows, row_valid, first, P, T)


def codes_buffer(call: MixCall, outputs: MixOutputs, problem: Problem) -> Tensor:
    """[N, width, d]: the codes that are saved for backward, or else scratch memory."""
    if not call.save:
        return outputs.codes.new_empty(len(call.alpha), problem.width, problem.chart_dim)
    if (
        problem.routed and call.mask is not None
    ):  # no run holds a masked row, so nothing else writes its codes
        outputs.codes.zero_()
    return outputs.codes


def encode(call: MixCall, plan: Tensor | None, codes: Tensor, problem: Problem, tile: Tile) -> None:
    n_rows = len(call.x)
    if problem.routed:
        programs = count_runs(n_rows, tile.rows, problem)
    else:
        programs = cdiv(n_rows, tile.rows) * cdiv(problem.n_charts * problem.chart_dim, tile.units)
    encode_kernel[(programs,)](
        call.x,
        call.enc_weight,
        call.enc_bias,
        call.charts,
        plan,
        codes,
        n_rows,
        problem,
        tile,
        **tile.options,
    )
