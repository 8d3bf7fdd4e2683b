"""Sums of min(alpha_i, alpha_j) over one slice of the rows, for one tile on or above the diagonal."""

import triton
import triton.language as tl

from fastatlas_kernels.triton.blocks import load_tile, span_below

# float32 sums span this many rows and then join a float64 one, which is slow on consumer cards.
_FLOAT32_ROWS = tl.constexpr(256)


@triton.jit(do_not_specialize=["n_rows", "length", "n_charts"])
def overlap_sums_kernel(
    alpha: tl.tensor,  # [N, m]
    sums: tl.tensor,  # out: [slices, m, m] float64, written on and above the diagonal
    n_rows: tl.tensor,
    length: tl.tensor,  # rows in a slice
    n_charts: tl.tensor,
    T: tl.constexpr,
) -> None:
    if tl.program_id(0) > tl.program_id(1):
        return
    left, left_valid = span_below(tl.program_id(0) * T.cols, T.cols, n_charts)
    right, right_valid = span_below(tl.program_id(1) * T.cols, T.cols, n_charts)
    begin = tl.program_id(2).to(tl.int64) * length
    count = tl.minimum(n_rows - begin, length).to(tl.int32)
    rows = tl.arange(0, T.rows)
    total = tl.full((T.cols, T.cols), 0, tl.float64)
    for outer in range(0, count, _FLOAT32_ROWS):
        part = tl.full((T.cols, T.cols), 0, tl.float32)
        for done in range(outer, tl.minimum(outer + _FLOAT32_ROWS, count), T.rows):
            origin = alpha + (begin + done) * n_charts
            row_valid = rows < count - done
            a = load_tile(origin, n_charts, rows, row_valid, left, left_valid)
            b = load_tile(origin, n_charts, rows, row_valid, right, right_valid)
            part += tl.sum(tl.minimum(a[:, :, None], b[:, None, :], propagate_nan=tl.PropagateNan.ALL), 0)
        total += part.to(tl.float64)
    places = (tl.program_id(2).to(tl.int64) * n_charts + left[:, None]) * n_charts + right[None, :]
    tl.store(sums + places, total, left_valid[:, None] & right_valid[None, :])
