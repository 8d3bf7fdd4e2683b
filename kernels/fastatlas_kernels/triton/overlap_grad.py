"""grad_alpha_i = sum_j (G + G^T)_ij [alpha_i < alpha_j], where a tie counts a half as in `torch.minimum`."""

import triton
import triton.language as tl

from fastatlas_kernels.triton.blocks import load_tile, row_span, span, store_tile


@triton.jit(do_not_specialize=["n_rows"])
def overlap_grad_kernel(
    symmetric: tl.tensor,  # [m, m]: G + G^T
    alpha: tl.tensor,  # [N, m]
    grad_alpha: tl.tensor,  # out: [N, m]
    n_rows: tl.tensor,
    N_CHARTS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows, live = row_span(tl.program_id(0), n_rows, T.rows)
    charts, exists = span(tl.program_id(1) * T.cols, T.cols, N_CHARTS)
    own = load_tile(alpha, N_CHARTS, rows, live, charts, exists)[None, :, :]
    total = tl.full((T.rows, T.cols), 0, tl.float32)
    for first in range(0, N_CHARTS, T.depth):
        others, real = span(first, T.depth, N_CHARTS)
        grad = load_tile(symmetric, N_CHARTS, others, real, charts, exists)[:, None, :]
        other = tl.trans(load_tile(alpha, N_CHARTS, rows, live, others, real))[:, :, None]
        total += tl.sum(tl.where(own > other, 0.0, tl.where(own == other, 0.5 * grad, grad)), 0)
    store_tile(grad_alpha, N_CHARTS, rows, live, charts, exists, total)
