"""Covers made for reading topology: cells of one size whatever the density, centred clear of the noise."""

import bisect
import functools

import numpy as np
import torch
from torch import Tensor

from fastatlas.layer import OverlapTracker
from fastatlas.layer.placement import Cover, find_cover, gated_charts, row_blocks, squared_distances
from fastatlas.topology.reading import Filtration

# Clamping here keeps subnormal numbers, which are slow, out of weights too small to matter.
_LEAST_LOGIT = -50.0
_LEAST_COUNT = 4
_PROBES = 256
# Multiples of the usual temperature. Softer cells let more rows vouch for each edge, and blur finer detail.
_SOFTNESS = 3
_NOISY_SOFTNESS = 4
_THICK = 0.35  # a cell's spread across the data over its spread along it
_MAX_RESOLVED_DIM = 3  # a few hundred cells show no detail of a manifold with more dimensions
_SETTLING_STEPS = 20


def _logits(rows: Tensor, cover: Cover) -> Tensor:
    centres, temperature = cover
    logits = torch.addmm(
        centres.square().sum(1), rows, centres.T, alpha=2 / temperature, beta=-1 / temperature
    )
    return logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=_LEAST_LOGIT)


def filtration(rows: Tensor, cover: Cover, floor: float, backend: str, top_k: int | None) -> Filtration:
    """The nerves that a layer with this gate would give on `rows`."""
    tracker = OverlapTracker(len(cover.centres), backend=backend, device=rows.device)
    for block in row_blocks(rows, len(cover.centres)):
        logits = _logits(block, cover)
        logits, charts = (logits, None) if top_k is None else logits.topk(top_k)
        tracker.update(logits.softmax(1), charts=charts)
    return Filtration(tracker.compute(), floor)


class EvenCovers:
    """Draws covers of `rows` [N, D]. `spacing` is the distance between rows where they are sparse."""

    def __init__(self, rows: Tensor, chart_dim: int, spacing: float, max_charts: float) -> None:
        self.rows, self._chart_dim = rows, chart_dim
        probes = torch.cat(list(squared_distances(rows[:: max(len(rows) // _PROBES, 1)], rows)))

        def balls_needed(squared_radius: float) -> float:
            counts = probes.clone().lt_(squared_radius).sum(1).clamp(min=_LEAST_COUNT)
            return len(rows) * float(counts.reciprocal().mean())

        # Cells narrower than the spacing would take chance gaps for holes. A ball holds 2^d cells.
        self.n_charts = max(min(max_charts, (2 if chart_dim == 1 else 4) * balls_needed(spacing**2)), 2)
        options = torch.logspace(1, -5, 255, device="cpu").tolist()
        found = bisect.bisect(options, self.n_charts / 2.5, hi=len(options) - 1, key=balls_needed)
        counts = torch.cat([block.lt_(options[found]).sum(1) for block in squared_distances(rows, rows)])
        # With every ball weighing the same, k-means makes cells of one size, and one temperature suits all.
        self._weights = counts.clamp(min=_LEAST_COUNT).reciprocal()
        self._noisy: bool | None = None

    def draw(self, n_charts: int, rng: np.random.Generator) -> Cover:
        centres, temperature = cover = find_cover(
            self.rows, n_charts, int(rng.integers(2**62)), self._weights
        )
        if self._noisy is None:
            self._noisy = self._has_thick_cells(cover)
        if self._noisy:
            return self._settle(Cover(centres, _NOISY_SOFTNESS * temperature))
        return Cover(centres, _SOFTNESS * temperature)

    def _has_thick_cells(self, cover: Cover) -> bool:
        """A thick curve is still a good tube, and settling would pull its centres into clumps."""
        if not 1 < self._chart_dim < min(self.rows.shape[1], _MAX_RESOLVED_DIM + 1):
            return False
        logits = functools.partial(_logits, cover=cover)
        spread = gated_charts(self.rows, logits, len(cover.centres), self._chart_dim + 1).margins
        return float((spread[:, -1] / spread[:, 0]).median()) > _THICK

    def _settle(self, cover: Cover) -> Cover:
        """Move each centre to the mean of the rows that its soft cell weighs.

        This is EM for a mixture of round Gaussians. Centres cannot stay apart in a direction where the data
        is thinner than the Gaussians, so they leave a layer of noise for the surface in the middle of it.
        """
        for _ in range(_SETTLING_STEPS):
            alpha = _logits(self.rows, cover).softmax(1).mul_(self._weights[:, None])
            cover = cover._replace(centres=alpha.T @ self.rows / alpha.sum(0)[:, None])
        return cover
