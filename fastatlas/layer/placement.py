"""Placing charts on data: centres by k-means, a temperature from their spacing, and a local PCA for each."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cover(NamedTuple):
    """The gate softmax(-|row - centre|^2 / temperature)."""

    centres: Tensor  # [m, D]
    temperature: float


class LocalCharts(NamedTuple):
    """code = basis (row - mean) + margin, which keeps the encoder's ReLU in its linear range."""

    means: Tensor  # [m, D]
    bases: Tensor  # [m, d, D], orthonormal rows
    margins: Tensor  # [m, d]


def find_cover(rows: Tensor, n_charts: int, seed: int) -> Cover:
    """Cover float32 `rows` [N, D], centred and of rms radius 1."""
    from sklearn.cluster import KMeans

    found = KMeans(n_charts, n_init=1, random_state=seed).fit(rows.cpu().numpy()).cluster_centers_
    centres = torch.from_numpy(found).to(rows)
    nearest = torch.cdist(rows, centres).square().topk(min(2, n_charts), largest=False).values.mean(0)
    return Cover(centres, max(float((nearest[-1] - nearest[0]) / 6 + nearest[0] / 12), 1e-6))


def local_charts(rows: Tensor, alpha: Tensor, chart_dim: int) -> LocalCharts:
    """Each chart's PCA of `rows` [N, D], weighted by its column of `alpha` [N, m]."""
    n_charts, dim = alpha.shape[1], rows.shape[1]
    charts = LocalCharts(
        rows.new_zeros(n_charts, dim),
        rows.new_zeros(n_charts, chart_dim, dim),
        rows.new_zeros(n_charts, chart_dim),
    )
    for chart in range(n_charts):
        weights, members = alpha[:, chart].topk(min(len(rows), 4 * len(rows) // n_charts + chart_dim))
        weights = (weights + 1e-30) / (weights + 1e-30).sum()
        charts.means[chart] = weights @ rows[members]
        spread = weights.sqrt()[:, None] * (rows[members] - charts.means[chart])
        _, deviations, directions = torch.linalg.svd(spread, full_matrices=False)
        rank = min(chart_dim, len(deviations))
        charts.bases[chart, :rank] = directions[:rank]
        charts.margins[chart, :rank] = 4 * deviations[:rank]
    return charts
