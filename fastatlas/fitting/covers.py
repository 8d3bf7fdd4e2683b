"""Covers made for reading topology: cells of one size whatever the density, centred clear of the noise."""

import bisect
import math

import numpy as np
import torch
from torch import Tensor

from fastatlas.geometry import Cover, find_cover, gated_charts, row_blocks, squared_distances
from fastatlas.layer import OverlapTracker
from fastatlas.ops._gate import Weighed, weigh
from fastatlas.topology.reading import Filtration
from fastatlas_kernels.interface import Gate

_LEAST_COUNT = 4
_PROBES = 256
_THICK = 0.35  # from this thickness on, the centres are settled
_NOISY = (0.48, 0.66)  # and over this range, noise takes over from uneven density as the thing to fight
# Multiples of the usual temperature at those three. Softer cells let more rows vouch for each edge, and
# blur finer detail.
_SOFTNESS = (3, 4, 6.5)
MAX_RESOLVED_DIM = 3  # a few hundred cells show no detail of a manifold with more dimensions
_SETTLING_STEPS = 20


def _weigh(rows: Tensor, cover: Cover, top_k: int | None = None, backend: str = "reference") -> Weighed:
    return weigh(rows, Gate(cover.centres, None, rows.new_tensor(cover.temperature)), top_k, backend)


def filtration(rows: Tensor, cover: Cover, floor: float, backend: str, top_k: int | None) -> Filtration:
    """The nerves that a layer with this gate would give on `rows`."""
    tracker = OverlapTracker(len(cover.centres), backend=backend, device=rows.device)
    for block in row_blocks(rows, len(cover.centres)):
        alpha, charts, *_ = _weigh(block, cover, top_k, backend)
        tracker.update(alpha, charts=charts)
    return Filtration(tracker.compute(), floor)


class EvenCovers:
    """Draws covers of about `n_charts` on `rows` [N, D] and their `fillers`, which come widest gap first."""

    def __init__(self, rows: Tensor, fillers: Tensor, chart_dim: int, n_charts: float) -> None:
        points = torch.cat([rows, fillers])
        probes = torch.cat(list(squared_distances(points[:: max(len(points) // _PROBES, 1)], points)))

        def balls_needed(squared_radius: float) -> float:
            counts = probes.clone().lt_(squared_radius).sum(1).clamp(min=_LEAST_COUNT)
            return len(points) * float(counts.reciprocal().mean())

        options = torch.logspace(1, -5, 255, device="cpu").tolist()
        found = bisect.bisect(options, n_charts / 2.5, hi=len(options) - 1, key=balls_needed)
        counts = torch.cat([block.lt_(options[found]).sum(1) for block in squared_distances(points, points)])
        # With every ball weighing the same, k-means makes cells of one size, and one temperature suits all.
        weights = counts.clamp(min=_LEAST_COUNT).reciprocal()

        thickness = _thickness(points, weights, math.ceil(0.75 * n_charts), chart_dim)
        self._settles = thickness > _THICK
        # In heavy noise the sparse places are the noise's tails, which must not be evened out or filled.
        noise = float(np.interp(thickness, _NOISY, (0, 1)))
        self.fillers = fillers[: round((1 - noise) * len(fillers))]
        self.points = points[: len(rows) + len(self.fillers)]
        self._weights = weights[: len(self.points)] ** (1 - noise)
        self._softness = float(np.interp(thickness, (_THICK, *_NOISY), _SOFTNESS))

    def draw(self, n_charts: int, rng: np.random.Generator) -> Cover:
        centres, temperature = find_cover(self.points, n_charts, int(rng.integers(2**62)), self._weights)
        cover = Cover(centres, self._softness * temperature)
        # EM for a mixture of round Gaussians. Centres cannot stay apart in a direction where the data is
        # thinner than the Gaussians, so they leave a layer of noise for the surface in the middle of it.
        for _ in range(_SETTLING_STEPS if self._settles else 0):
            alpha = _weigh(self.points, cover).alpha.mul_(self._weights[:, None])
            mass = alpha.sum(0)[:, None]
            cover = cover._replace(centres=torch.where(mass > 0, alpha.T @ self.points / mass, cover.centres))
        return cover


def _thickness(points: Tensor, weights: Tensor, n_charts: int, chart_dim: int) -> float:
    """A typical cell's spread across the data over its spread along it.

    A curve counts as 0: a thick one is still a good tube, and settling would clump its centres.
    """
    if not 1 < chart_dim < min(points.shape[1], MAX_RESOLVED_DIM + 1):
        return 0.0
    cover = find_cover(points, n_charts, 0, weights)
    spread = gated_charts(points, lambda block: _weigh(block, cover).alpha, n_charts, chart_dim + 1).margins
    return float((spread[:, -1] / spread[:, 0]).nan_to_num().median())
