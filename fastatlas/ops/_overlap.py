"""How much each pair of charts shares: the mean, or the sum, of min(alpha_i, alpha_j) over rows."""

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas._precision import at_least_float32
from fastatlas.ops import _library, backends
from fastatlas.ops._mix import as_rows


def _counted(alpha: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows [N, width] with the masked ones zeroed, and how many count."""
    rows = at_least_float32(as_rows(alpha))
    if mask is None:
        return rows, rows.new_full((), rows.shape[0], dtype=torch.int64)
    counts = mask.bool().reshape(-1, 1)
    return torch.where(counts, rows, 0), counts.sum()


def overlap_sum(alpha: Tensor, mask: Tensor | None, backend: str) -> tuple[Tensor, Tensor]:
    """The float64 [m, m] sum over the rows that count, and their number."""
    _checks.weighted_rows(alpha, mask)
    n_charts = alpha.shape[-1]
    chosen = backends.choose(backend, alpha, n_charts)
    rows, count = _counted(alpha, mask)
    if chosen != "reference":
        return _library.overlap_sum(rows, chosen), count
    # A compiler fuses the minimum into the sum, and would have to specialise on the number of chunks.
    size = max(1, backends.REFERENCE_CHUNK // n_charts**2)
    chunks = [rows] if torch.compiler.is_compiling() else rows.split(size)
    total = rows.new_zeros((n_charts, n_charts), dtype=torch.float64)
    return sum((reference.overlap(chunk).double() * chunk.shape[0] for chunk in chunks), total), count


def add_routed_overlap(
    total: Tensor, keep: float, alpha: Tensor, charts: Tensor, mask: Tensor | None
) -> Tensor:
    """Scale `total` [m, m] by `keep`, and add the `overlap_sum` of alpha [..., k] in O(N k^2).

    A row's k `charts` are distinct. Returns the number of rows that count.
    """
    rows, count = _counted(alpha, mask)
    charts = as_rows(charts) if mask is None else torch.where(mask.bool().reshape(-1, 1), as_rows(charts), 0)
    if charts.is_cpu and (stray := charts[(charts < 0) | (charts >= len(total))]).numel():
        raise IndexError(f"charts must be in [0, {len(total)}), got {int(stray[0])}")
    if keep != 1:
        total.mul_(keep)
    shared = torch.minimum(rows[:, :, None], rows[:, None, :]).double()  # [N, k, k]
    # Unlike index_add, an accumulating index_put adds in a fixed order on a GPU too.
    total.index_put_((charts[:, :, None], charts[:, None, :]), shared, accumulate=True)
    return count


def overlap(alpha: Tensor, *, mask: Tensor | None = None, backend: str = "auto") -> Tensor:
    """W [m, m], the mean over rows of min(alpha_i, alpha_j), in at least float32.

    Args:
        alpha: [..., m], any non-negative weights.
        mask: [...], bool or 0/1, true for the rows that count. W is zero when none does.
        backend: as in `atlas_mix`.
    """
    if backend == "reference":
        return reference.overlap(alpha, mask=mask)
    total, count = overlap_sum(alpha, mask, backend)
    return (total / count.clamp(min=1)).to(torch.promote_types(alpha.dtype, torch.float32))
