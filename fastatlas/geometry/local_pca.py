"""A PCA of the rows that each chart holds. Rows here are centred and of rms radius 1."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas.geometry.blocks import BLOCK_ELEMENTS, join_blocks, row_blocks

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
    sums, mass = rows.new_zeros(n_charts, rows.shape[1]), rows.new_zeros(n_charts, 1)

    def heaviest_charts(block: Tensor) -> tuple[Tensor, Tensor]:
        alpha = alpha_of(block).to(rows.dtype)
        sums.addmm_(alpha.T, block)
        mass.add_(alpha.sum(0)[:, None])
        return alpha.topk(per_row)

    weights, charts = join_blocks(map(heaviest_charts, row_blocks(rows, n_charts)), len(rows))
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
        size = max(BLOCK_ELEMENTS // (max(length, probe.shape[1]) * dim), 1)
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
    means = torch.where((counts[:, None] == 0) & (mass > 0), sums / mass, means)
    # A chart with few rows underestimates its spread.
    return LocalCharts(means, bases, _MARGIN * torch.maximum(deviations, deviations.mean(0)))


def _principal_axes(spread: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
    """Variances [B, q], falling, and axes [B, q, D] of `spread` [B, n, D], by iterating on `probe` [D, q]."""
    basis = probe
    for _ in range(1 if probe.shape[0] == probe.shape[1] else 3):
        basis = torch.linalg.qr(((spread @ basis).mT @ spread).mT).Q
    projected = (spread @ basis).double()
    variances, rotation = torch.linalg.eigh(projected.mT @ projected)
    return variances.flip(1).to(spread.dtype), (basis @ rotation.flip(2).to(spread.dtype)).mT
