"""Add up, in order, the partial weight gradients of each chart that took more than one run."""

import triton
import triton.language as tl

from fastatlas_kernels.interface import MixBackwardCall, Weights
from fastatlas_kernels.triton.config import Problem, Tile, cdiv
from fastatlas_kernels.triton.routing import find_run

_BLOCK = 512  # one 16-byte load for each thread


@triton.jit
def partial_slot(start: tl.tensor, begin: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Where the run at `begin`, of the chart at `start`, keeps its partial sums.

    Each segment has two slots. One is for a later run that begins in it. The other is for the first run of a
    chart with several, of which it also holds at most one.
    """
    return 2 * (begin // length) + (begin == start).to(tl.int64)


@triton.jit(do_not_specialize=["length"])
def finish_kernel(
    charts: tl.tensor,  # [N, k]
    plan: tl.tensor,
    parts: tl.tuple,  # `Weights` of partial sums, with slots in place of charts
    grads: tl.tuple,  # out: `Weights`
    length: tl.tensor,  # pairs in a run
    P: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The segment that holds a chart's second run does that chart's sums.
    chart, start, stop, begin = find_run(plan, charts, P.n_charts + tl.program_id(0), length, P)
    if (begin >= stop) | (begin != start + length):
        return
    sizes: tl.constexpr = (P.chart_dim * P.dim, P.chart_dim, P.dim * P.chart_dim, P.dim)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, second = partial_slot(start, start, length), partial_slot(start, begin, length)
    for i in tl.static_range(2 if P.given_codes else 0, 4):  # the first two are the encoders'
        place_valid = places < sizes[i]
        total = tl.load(parts[i] + first * sizes[i] + places, place_valid, 0.0)
        for later in range(tl.cdiv(stop - begin, length)):
            total += tl.load(parts[i] + (second + 2 * later) * sizes[i] + places, place_valid, 0.0)
        tl.store(grads[i] + chart * sizes[i] + places, total, place_valid)


def finish(call: MixBackwardCall, parts: Weights, grads: Weights, length: int, problem: Problem) -> None:
    n_segments = cdiv(call.forward.alpha.numel(), length)
    grid = n_segments, cdiv(problem.dim * problem.chart_dim, _BLOCK)
    finish_kernel[grid](
        call.forward.charts, call.plan, parts, grads, length, problem, _BLOCK, **Tile().options
    )
