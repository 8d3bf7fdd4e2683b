"""Add the slices' overlap sums in order. One sum serves (i, j) and (j, i), so W is exactly symmetric."""

import triton
import triton.language as tl

from fastatlas_kernels.triton.blocks import span_below


@triton.jit(do_not_specialize=["n_slices", "n_charts"])
def overlap_finish_kernel(
    sums: tl.tensor,  # [slices, m, m] float64, valid on and above the diagonal
    overlap: tl.tensor,  # out: [m, m] float64
    n_slices: tl.tensor,
    n_charts: tl.tensor,
    T: tl.constexpr,
) -> None:
    left = tl.program_id(0)
    right, chart_valid = span_below(tl.program_id(1) * T.cols, T.cols, n_charts)
    if left >= (tl.program_id(1) + 1) * T.cols:
        return
    upper_valid = chart_valid & (right >= left)
    totals = tl.full((T.depth, T.cols), 0, tl.float64)
    for first in range(0, n_slices, T.depth):
        slices = (first + tl.arange(0, T.depth)).to(tl.int64)[:, None]
        places = (slices * n_charts + left) * n_charts + right[None, :]
        totals += tl.load(sums + places, (slices < n_slices) & upper_valid[None, :], 0.0)
    total = tl.sum(totals, 0)
    tl.store(overlap + left * n_charts + right, total, upper_valid)
    tl.store(overlap + right * n_charts + left, total, upper_valid & (right > left))
