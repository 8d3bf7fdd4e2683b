"""Covers made for reading topology: each piece at its own scale, in even cells centred clear of the noise."""

import math

import numpy as np
import torch
from torch import Tensor

from fastatlas.geometry import Cover, row_blocks
from fastatlas.geometry.denoising import THIN, flatten, noise_scale, settle, signal_axes
from fastatlas.geometry.graph_cells import cell_centres, even_weights
from fastatlas.geometry.kmeans import usual_temperature
from fastatlas.geometry.neighbours import NEIGHBOURS, find_neighbours, gap_fillers
from fastatlas.geometry.pieces import join
from fastatlas.layer import OverlapTracker
from fastatlas.layer.gates import n_tracked_charts
from fastatlas.ops._gate import run_gate
from fastatlas.topology.plateaus import FLOOR
from fastatlas.topology.reading import Filtration
from fastatlas_kernels.interface import Gate

MAX_RESOLVED_DIM = 3  # a few hundred cells show no detail of a manifold with more dimensions
_RESAMPLE_SHARE = 0.95
_ROWS_PER_CELL = 5.5
# Where the rows are sparsest: one chance gap can cut a curve, and a solid's fringe is all gaps.
_SPARSE_ROWS_PER_CELL = (12, 5)
_CELLS_PER_PATCH = 11.5  # on a surface, where a patch is just wider than the noise
_THICK = 0.5  # from `THIN` to here, noise takes over from uneven density as the thing to fight
_SOFTNESS = (2.1, 11)  # at those two, in usual temperatures. Softer cells let more rows vouch for an edge
_RESOLVED = 1e-4  # of the data's radius: float32 logits cannot cut a smaller piece into cells


class Piece:
    """Distinct, shuffled `rows` [n, D] that lie together, in a frame of their own and without noise axes.

    Attributes:
        n_cells: how many its rows can bear. A speck gets one.
        thickness: 0 for a clean curve or surface, and 1 for a round blob.
    """

    def __init__(self, rows: Tensor, chart_dim: int, share_of_data: float) -> None:
        self.rows, self._chart_dim = rows, chart_dim
        self._middle = rows.double().mean(0)
        local = (rows - self._middle).float()
        self._scale = float(local.square().sum(1).mean().sqrt())
        self.is_speck = self._scale < _RESOLVED or len(rows) <= NEIGHBOURS
        self.n_cells, self.thickness = 1.0, 0.0
        if self.is_speck:
            return
        self._axes = signal_axes(local.div_(self._scale), chart_dim + 1)  # one to spare shows the thickness
        self._local = local if self._axes is None else local @ self._axes.T
        patch, self.thickness = noise_scale(self._local, chart_dim)
        self._patch = patch if chart_dim <= MAX_RESOLVED_DIM else 0
        n_rows = _RESAMPLE_SHARE * len(rows)
        affordable = 24 * (n_rows / share_of_data) ** 0.25 * share_of_data
        most = min(n_rows / _ROWS_PER_CELL, affordable)
        if chart_dim != 2 and not self._patch:
            spacing = find_neighbours(self._local).distances[:, -1]
            sparse_rows = (spacing / spacing.quantile(0.98)).clamp(max=1) ** min(chart_dim, MAX_RESOLVED_DIM)
            most = min(most, float(sparse_rows.sum()) / _SPARSE_ROWS_PER_CELL[chart_dim > 1])
        self.n_cells = max(most, min(n_rows / 3, 32))
        if self._patch:
            # A curve gets the root: more cells would sit side by side in its band of noise.
            self.n_cells = min(self.n_cells, _CELLS_PER_PATCH * (n_rows / patch) ** min(chart_dim / 2, 1))

    def has_another_dimension(self) -> bool:
        """Whether what passes for noise is a clean shape of one more dimension."""
        return self.thickness >= THIN and 0 < noise_scale(self._local, self._chart_dim + 1)[1] < THIN

    def draw(self, n_cells: int, rng: np.random.Generator) -> tuple[Cover, Tensor]:
        """At most `n_cells` cells on a fresh resample, and points in its chance gaps. Both are float64."""
        if self.is_speck:
            return Cover(self._middle[None], math.inf), self._middle[None][:0]
        n_rows, dim = len(self.rows), self._chart_dim
        # Of a few rows none can be spared, and resamples differ in their cells alone.
        noisy = self._local[rng.permutation(n_rows)[: max(math.ceil(_RESAMPLE_SHARE * n_rows), 200)]]
        rows = flatten(noisy, dim, self._patch // 2) if self._patch else noisy
        neighbours = find_neighbours(rows, min(NEIGHBOURS, max(len(rows) // NEIGHBOURS, 3)))
        fillers, beside = gap_fillers(neighbours)
        points = torch.cat([rows, fillers])
        beside = torch.cat([torch.arange(len(rows), device=rows.device), beside])
        # In heavy noise the sparse places are the noise's tails, which must not be evened out or filled.
        noise = float(np.interp(self.thickness, (THIN, _THICK), (0, 1)))
        weights = even_weights(points, n_cells) ** (1 - noise)
        centres = cell_centres(neighbours, points, beside, weights, n_cells, rng)
        if self._patch and dim == 1:  # a surface's cells have too few rows each to gain by it
            centres = settle(centres, noisy, rows)
        temperature = float(np.interp(noise, (0, 1), _SOFTNESS)) * usual_temperature(points, weights, centres)
        fillers = fillers[: round((1 - noise) * len(fillers))]
        return Cover(self._outside(centres), temperature * self._scale**2), self._outside(fillers)

    def _outside(self, points: Tensor) -> Tensor:
        return (points if self._axes is None else points @ self._axes).double() * self._scale + self._middle


def draw(pieces: list[Piece], n_cells: int, rng: np.random.Generator) -> tuple[Cover, Tensor]:
    """One gate of about `n_cells` for all the pieces, and points in their chance gaps."""
    spare = np.cumsum([0.0, *(piece.n_cells - 1 for piece in pieces)])
    counts = 1 + np.diff((spare / max(spare[-1], 1) * max(n_cells - len(pieces), 0)).round())
    covers, fillers = zip(*(p.draw(int(n), rng) for p, n in zip(pieces, counts, strict=True)), strict=True)
    return join(covers, [piece.rows for piece in pieces]), torch.cat(fillers).float()


def filtration(rows: Tensor, cover: Cover, backend: str, top_k: int | None) -> Filtration:
    """The nerves that a layer with this gate would give on `rows`."""
    offsets = None if cover.offsets is None else cover.offsets.float()
    gate = Gate(cover.centres.float(), offsets, rows.new_tensor(cover.temperature))
    tracker = OverlapTracker(len(cover.centres), backend=backend, device=rows.device)
    for block in row_blocks(rows, len(cover.centres)):
        alpha, charts = run_gate(block, gate, n_tracked_charts(len(cover.centres), top_k), backend)[:2]
        tracker.update(alpha, charts=charts)
    return Filtration(tracker.compute(), FLOOR)
