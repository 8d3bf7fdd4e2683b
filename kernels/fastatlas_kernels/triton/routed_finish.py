"""Add up, in order, the partial weight gradients of each chart that took more than one run."""

import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.interface import Weights
from fastatlas_kernels.triton.config import Problem, Tile, cdiv
from fastatlas_kernels.triton.routing import find_run

_BLOCK = 512  # one 16-byte load for each thread


@triton.jit
def partial_slot(start: tl.tensor, begin: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Each window has two slots: in it begin at most one later run and one long chart's first."""
    return 2 * (begin // length) + (begin == start).to(tl.int64)


@triton.jit(do_not_specialize=["length"])
def finish_kernel(
    charts: tl.tensor,  # [N, k]
    plan: tl.tensor,
    part_enc_weight: tl.tensor,  # these four have slots in place of charts
    part_enc_bias: tl.tensor,
    part_dec_weight: tl.tensor,
    part_dec_bias: tl.tensor,
    grad_enc_weight: tl.tensor,  # out: these four are shaped as the weights
    grad_enc_bias: tl.tensor,
    grad_dec_weight: tl.tensor,
    grad_dec_bias: tl.tensor,
    length: tl.tensor,  # pairs in a run
    P: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The window that holds a chart's second run does that chart's sums.
    chart, start, stop, begin = find_run(plan, charts, P.n_charts + tl.program_id(0), length, P)
    if (begin >= stop) | (begin != start + length):
        return
    parts = (part_enc_weight, part_enc_bias, part_dec_weight, part_dec_bias)
    grads = (grad_enc_weight, grad_enc_bias, grad_dec_weight, grad_dec_bias)
    sizes: tl.constexpr = (P.chart_dim * P.dim, P.chart_dim, P.dim * P.chart_dim, P.dim)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, second = partial_slot(start, start, length), partial_slot(start, begin, length)
    for i in tl.static_range(4):
        inside = places < sizes[i]
        total = tl.load(parts[i] + first * sizes[i] + places, inside, 0.0)
        for later in range(tl.cdiv(stop - begin, length)):
            total += tl.load(parts[i] + (second + 2 * later) * sizes[i] + places, inside, 0.0)
        tl.store(grads[i] + chart * sizes[i] + places, total, inside)


def finish(
    charts: Tensor, plan: Tensor, parts: Weights, grads: Weights, length: int, problem: Problem
) -> None:
    grid = cdiv(charts.numel(), length), cdiv(problem.dim * problem.chart_dim, _BLOCK)
    finish_kernel[grid](charts, plan, *parts, *grads, length, problem, _BLOCK, **Tile().options)
