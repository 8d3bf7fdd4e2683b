"""grad_alpha_i = sum_j (G + G^T)_ij [alpha_i < alpha_j], where a tie counts a half as in `torch.minimum`."""

import triton
import triton.language as tl

from fastatlas_kernels.triton.blocks import load_tile, row_span, span_below, store_tile


@triton.jit(do_not_specialize=["n_rows", "n_charts"])
def overlap_grad_kernel(
    symmetric: tl.tensor,  # [m, m]: G + G^T
    alpha: tl.tensor,  # [N, m]
    grad_alpha: tl.tensor,  # out: [N, m]
    n_rows: tl.tensor,
    n_charts: tl.tensor,
    T: tl.constexpr,
) -> None:
    rows, row_valid = row_span(tl.program_id(0), n_rows, T.rows)
    charts, chart_valid = span_below(tl.program_id(1) * T.cols, T.cols, n_charts)
    own = load_tile(alpha, n_charts, rows, row_valid, charts, chart_valid)[None, :, :]
    total = tl.full((T.rows, T.cols), 0, tl.float32)
    for first in range(0, n_charts, T.depth):
        others, other_valid = span_below(first, T.depth, n_charts)
        grad = load_tile(symmetric, n_charts, others, other_valid, charts, chart_valid)[:, None, :]
        other = tl.trans(load_tile(alpha, n_charts, rows, row_valid, others, other_valid))[:, :, None]
        total += tl.sum(tl.where(own > other, 0.0, tl.where(own == other, 0.5 * grad, grad)), 0)
    store_tile(grad_alpha, n_charts, rows, row_valid, charts, chart_valid, total)
