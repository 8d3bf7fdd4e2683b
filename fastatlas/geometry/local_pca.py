"""A PCA of the rows that each chart holds. Rows here are centred and of rms radius 1."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas._torch import float64_device, to_float64
from fastatlas.geometry.blocks import block_elements, join_blocks, row_blocks

_CHARTS_PER_ROW = 8
_LEAST_WEIGHT = 0.01
_MARGIN = 4  # standard deviations: more clips fewer codes, less leaves 16-bit types more digits


class LocalCharts(NamedTuple):
    """code = basis (row - mean) + margin, which keeps the encoder's ReLU in its linear range."""

    means: Tensor  # [m, D]
    bases: Tensor  # [m, d, D], orthonormal rows
    margins: Tensor  # [m, d]


def gated_charts(
    rows: Tensor, alpha_of: Callable[[Tensor], Tensor], n_charts: int, chart_dim: int
) -> LocalCharts:
    """Each chart's PCA of `rows` [N, D], weighted by a gate that maps [n, D] to weights [n, m]."""
    per_row = min(_CHARTS_PER_ROW, n_charts)
    blocks = row_blocks(rows, n_charts)
    weights, charts = join_blocks(
        (alpha_of(block).to(rows.dtype).topk(per_row) for block in blocks), len(rows)
    )
    members, rank = (weights >= _LEAST_WEIGHT * weights[:, :1]).nonzero().T
    labels, order = charts[members, rank].sort(stable=True)
    weights, members = weights[members, rank][order], members[order]
    counts = labels.bincount(minlength=n_charts)
    starts = counts.cumsum(0) - counts

    dim = rows.shape[1]
    rank_limit = min(chart_dim, dim)
    means = rows.new_zeros(n_charts, dim)
    bases = rows.new_zeros(n_charts, chart_dim, dim)
    deviations = rows.new_zeros(n_charts, chart_dim)
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(dim, min(dim, chart_dim + 8), generator=generator, device="cpu").to(rows)
    # Charts of like size go together, padded to the largest of them with weight 0.
    waiting = counts.argsort(descending=True, stable=True)
    while len(waiting):
        length = max(int(counts[waiting[0]]), 1)
        size = max(block_elements(rows.device) // (max(length, probe.shape[1]) * dim), 1)
        group, waiting = waiting[:size], waiting[size:]
        offsets = torch.arange(length, device=rows.device)
        slots = (starts[group, None] + offsets).clamp(max=len(members) - 1)
        shares = weights[slots] * (offsets < counts[group, None])  # [group, length]
        shares = shares / shares.sum(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
        local = rows[members[slots]]
        means[group] = (shares[:, None] @ local)[:, 0]
        variances, axes = _principal_axes(
            local.sub_(means[group, None]).mul_(shares.sqrt()[..., None]), probe
        )
        bases[group, :rank_limit] = axes[:, :rank_limit]
        deviations[group, :rank_limit] = variances[:, :rank_limit].clamp(min=0).sqrt()
    # Where many charts share the same rows, as on repeated data, some have weight but are nobody's favourite.
    has_no_rows = counts == 0
    if has_no_rows.any():
        means[has_no_rows] = _weighted_means(blocks, lambda block: alpha_of(block)[:, has_no_rows])
    # A chart with few rows underestimates its spread.
    return LocalCharts(means, bases, _MARGIN * torch.maximum(deviations, deviations.mean(0)))


def _weighted_means(blocks: Sequence[Tensor], alpha_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The mean [n, D] of all rows under each of n columns of weights. It is 0 for a column of zeros."""
    sums = mass = blocks[0].new_zeros(())
    for block in blocks:
        alpha = alpha_of(block).to(block.dtype)
        sums = sums + alpha.T @ block
        mass = mass + alpha.sum(0)[:, None]
    return torch.where(mass > 0, sums / mass, 0)


def _principal_axes(spread: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
    """Variances [B, q], falling, and axes [B, q, D] of `spread` [B, n, D], by iterating on `probe` [D, q]."""
    basis, solver_device = probe, float64_device(spread.device)  # a device without float64 lacks the solvers
    for _ in range(1 if probe.shape[0] == probe.shape[1] else 3):
        product = ((spread @ basis).mT @ spread).mT
        basis = torch.linalg.qr(product.to(solver_device)).Q.to(spread.device)
    projected = to_float64(spread @ basis)
    variances, rotation = torch.linalg.eigh(projected.mT @ projected)
    return variances.flip(1).to(spread), (basis @ rotation.flip(2).to(spread)).mT
