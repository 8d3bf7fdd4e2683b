"""Grouping pairs by chart, on the device, into shapes that do not depend on the data.

The *plan* holds where each chart's pairs start (m + 1 entries), and then the pairs, stably sorted by chart.
A chart's pairs are cut into *runs* of a fixed length, and a program takes one run.

Run c < m is chart c's first. To number the later runs, cut the whole sorted list into *segments* of the same
length. A later run follows a full one, so at most one starts in each segment: run m + s is that of segment s.
That makes m + ceil(N k / length) programs however the pairs fall, with no prefix sum and no host read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastatlas_kernels.triton.config import Problem, cdiv


def make_plan(charts: Tensor, n_charts: int, mask: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """The plan for `charts` [N, k]. No run holds the pairs of a row that `mask` [N] leaves out."""
    plan = charts.new_empty(n_charts + 1 + charts.numel()) if out is None else out
    # Indices out of range sort before the first chart or after the last, where no run reaches them.
    # Narrow keys take fewer of the radix sort's passes.
    dtype = torch.int16 if n_charts < 2**15 else torch.int32
    keys = charts.clamp(-1, n_charts).to(dtype)
    if mask is not None:
        keys = keys.where(mask[:, None], n_charts)
    keys = keys.view(-1)
    ordered = torch.empty_like(keys)
    torch.sort(keys, stable=True, out=(ordered, plan[n_charts + 1 :]))
    every_chart = torch.arange(n_charts + 1, dtype=dtype, device=charts.device)
    torch.searchsorted(ordered, every_chart, out=plan[: n_charts + 1])
    return plan


def count_runs(n_rows: int, length: int, problem: Problem) -> int:
    return problem.n_charts + cdiv(n_rows * problem.width, length)


@triton.jit
def find_run(
    plan: tl.tensor,
    charts: tl.tensor,
    run: tl.tensor,
    length: tl.tensor,
    P: tl.constexpr,
    GROUP: tl.constexpr = 1,
) -> tl.tuple:
    """A valid chart, where its pairs start and stop, and where the run begins: at or past `stop` if empty.

    With GROUP, that many neighbouring charts count as one, and the first result is the group's number.
    """
    N_GROUPS: tl.constexpr = (P.n_charts + GROUP - 1) // GROUP
    later = run >= N_GROUPS
    segment = (run.to(tl.int64) - N_GROUPS) * length
    pair = tl.load(plan + (P.n_charts + 1) + segment, later, 0)
    chart = tl.where(later, tl.load(charts + pair) // GROUP, run)
    chart = tl.minimum(tl.maximum(chart, 0), N_GROUPS - 1)
    start = tl.load(plan + chart * GROUP)
    stop = tl.load(plan + tl.minimum((chart + 1) * GROUP, P.n_charts))
    following = tl.where(segment > start, start + (segment - start + length - 1) // length * length, stop)
    return chart, start, stop, tl.where(later, following, start)


@triton.jit
def load_pairs(
    plan: tl.tensor, begin: tl.tensor, stop: tl.tensor, P: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """One tile of the sorted list: its pairs, their rows, and which are valid."""
    places = begin + tl.arange(0, T.rows)
    row_valid = places < stop
    pairs = tl.load(plan + (P.n_charts + 1) + places, row_valid, 0)
    return pairs, pairs // P.width, row_valid
