"""Add the slices' overlap sums in order. One sum serves (i, j) and (j, i), so W is exactly symmetric."""

import triton
import triton.language as tl

from fastatlas_kernels.triton.blocks import span


@triton.jit(do_not_specialize=["n_slices"])
def overlap_finish_kernel(
    sums: tl.tensor,  # [slices, m, m] float64, valid on and above the diagonal
    overlap: tl.tensor,  # out: [m, m] float64
    n_slices: tl.tensor,
    N_CHARTS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    left = tl.program_id(0)
    right, exists = span(tl.program_id(1) * T.cols, T.cols, N_CHARTS)
    if left >= (tl.program_id(1) + 1) * T.cols:
        return
    wanted = exists & (right >= left)
    totals = tl.full((T.depth, T.cols), 0, tl.float64)
    for first in range(0, n_slices, T.depth):
        slices = (first + tl.arange(0, T.depth)).to(tl.int64)[:, None]
        places = (slices * N_CHARTS + left) * N_CHARTS + right[None, :]
        totals += tl.load(sums + places, (slices < n_slices) & wanted[None, :], 0.0)
    total = tl.sum(totals, 0)
    tl.store(overlap + left * N_CHARTS + right, total, wanted)
    tl.store(overlap + right * N_CHARTS + left, total, wanted & (right > left))
