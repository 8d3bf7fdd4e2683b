"""The ladder: covers of a region at resolutions from coarse to fine, each read along the neighbour graph."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.fitting.votes import Vote, without_pinched_voids
from fastatlas.geometry import Cover
from fastatlas.geometry.graph_charts import (
    Graph,
    assign_charts,
    chart_distances,
    chart_means,
    neighbour_graph,
    smallest_piece,
    spread_weights,
)
from fastatlas.geometry.graph_gate import train_gate
from fastatlas.geometry.kmeans import usual_temperature
from fastatlas.geometry.neighbours import NEIGHBOURS, SURFACE_NEIGHBOURS, Neighbours, find_neighbours
from fastatlas.topology.lifetimes import lasting_features

_N_RESOLUTIONS = 14  # more would give each answer more votes, and take longer
_LEAST_STEP = 1.15  # from one resolution to the next, so that few rows get few covers
_COARSEST = 14  # charts. With fewer, a ring hardly outlives chance
_MOST_CHARTS = 2048  # the distances between charts cost the square of this
# The finest cover has this many rows for each chart: of random rows, and of rows evenly spaced on a curve.
_LEAST_ROWS_PER_CHART, _LEAST_EVEN_ROWS_PER_CHART = 5.0, 2.5
# A cover is drawn from `USUAL_ROWS`, or from `MOST_ROWS` if those would leave its charts short of rows. More
# would resolve finer features, and their neighbours can cost the square of their number.
USUAL_ROWS, MOST_ROWS = 8192, 16384
_AMPLE_ROWS_PER_CHART = 12
# Each cover is drawn from a new resample of this share of the rows, unless that would starve its charts.
_RESAMPLE_SHARE = 0.9
# A row has this many neighbours for each row in its chart, within limits. More would bridge wider gaps.
_NEIGHBOURS_PER_ROW_IN_CHART = 0.7
_FEW_NEIGHBOURS = 3  # enough for evenly spaced rows: one on each side, and one to spare
_ROWS_PER_NEIGHBOUR = 8  # among few rows, more neighbours than this allows would reach across the shape
_LARGE_CHART_ROWS = 16  # on a surface, charts with this many rows span its chance gaps by themselves
# A cover's gate has this many times the usual temperature, so that enough rows fall where its charts meet.
_SOFTNESS = 2.1
_TEMPERATURE_ROWS = 2048
_TARGET_STEPS = 4  # of the random walk that a trained gate imitates. More would make the gate softer
# A chart's fourth nearest is about twice as far as its second on a curve, and hardly farther on a surface.
_FOURTH_ON_A_CURVE = 1.4


class Ladder:
    """Covers of shuffled `points` [n, r], which are centred and have an rms radius of 1.

    `is_surface` says that they are known to lie on a thin surface.

    Attributes:
        is_evenly_spaced: whether the points follow each other along a curve at even steps, as the frames of a
            film do. Random points leave gaps by chance, and these do not.
        sizes: the number of charts at each resolution, rising.
    """

    def __init__(self, points: Tensor, is_surface: bool = False) -> None:
        self._is_surface = is_surface
        self._points = points[:MOST_ROWS]
        self._neighbours: dict[int, Neighbours] = {}  # by the number of rows
        self._graphs: dict[tuple[int, int], Graph] = {}  # by the numbers of rows and of neighbours

        n_rows = len(self._points)
        self._most_neighbours = min(NEIGHBOURS, max(n_rows // _ROWS_PER_NEIGHBOUR, _FEW_NEIGHBOURS))
        self._least_neighbours = self._neighbours_that_bridge_gaps()
        self.is_evenly_spaced = self._least_neighbours == _FEW_NEIGHBOURS < self._most_neighbours

        finest = n_rows / (_LEAST_EVEN_ROWS_PER_CHART if self.is_evenly_spaced else _LEAST_ROWS_PER_CHART)
        finest = max(finest, min(n_rows / _LEAST_EVEN_ROWS_PER_CHART, 2 * _COARSEST))  # room for one loop
        finest = min(finest, _MOST_CHARTS)
        coarsest = min(_COARSEST, finest / 2)
        count = min(_N_RESOLUTIONS, 1 + math.ceil(math.log(finest / coarsest, _LEAST_STEP)))
        self.sizes: list[int] = np.geomspace(coarsest, finest, count).round().astype(int).tolist()

    def votes(self, sizes: Sequence[int], rng: np.random.Generator) -> list[Vote]:
        """What a new cover of each of the rising `sizes` shows. It stops at one that is too dense to read."""
        votes = []
        for size in sizes:
            graph = self.resample(size, rng)
            labels = assign_charts(graph, size, rng)
            distances = chart_distances(graph, labels)
            count = lasting_features(distances.double().numpy(), len(graph.rows) / size)
            if count is None:
                break
            fourth = distances.topk(min(5, len(distances)), largest=False).values[:, -1].median()
            cover = self._cover(chart_means(graph.rows, labels))
            is_curve = bool(fourth > _FOURTH_ON_A_CURVE)
            least_share = smallest_piece(distances, labels, count.betti[0])
            votes.append(Vote(count.betti, count.clarity, cover, is_curve, least_share))
        return without_pinched_voids(votes)

    def way_to_finer_covers(self) -> str:
        """Advice for a user whose covers were too coarse."""
        if len(self._points) < MOST_ROWS:
            return "More rows may settle it."
        return "The covers are as fine as they get, but fitting a part of the data alone may settle it."

    def cover(self, n_charts: int, rng: np.random.Generator) -> Cover:
        """A new cover with about `n_charts`, which is not read."""
        graph = self.resample(n_charts, rng)
        return self._cover(chart_means(graph.rows, assign_charts(graph, n_charts, rng)))

    def trained_cover(self, n_charts: int, rng: np.random.Generator) -> Cover:
        """A new cover with about `n_charts`, whose gate has learnt to follow the graph."""
        graph = self.resample(n_charts, rng)
        labels = assign_charts(graph, n_charts, rng)
        targets = spread_weights(graph, labels, _TARGET_STEPS)
        rows_and_targets = (torch.from_numpy(each).to(self._points) for each in (graph.rows, targets))
        return train_gate(self._cover(chart_means(graph.rows, labels)), *rows_and_targets)

    def resample(self, n_charts: int, rng: np.random.Generator) -> Graph:
        """The graph of a new resample of the rows, which suits a cover with `n_charts`."""
        is_short = _AMPLE_ROWS_PER_CHART * n_charts > USUAL_ROWS
        n_rows = min(MOST_ROWS if is_short else USUAL_ROWS, len(self._points))
        wanted = int(_NEIGHBOURS_PER_ROW_IN_CHART * n_rows / n_charts)
        count = min(max(wanted, self._least_neighbours), self._most_neighbours)
        if self._is_surface and n_rows >= _LARGE_CHART_ROWS * n_charts:
            count = min(count, SURFACE_NEIGHBOURS)
        if (n_rows, count) not in self._graphs:
            self._graphs[n_rows, count] = neighbour_graph(self._neighbours_among(n_rows).nearest(count))
        graph = self._graphs[n_rows, count]
        if self.is_evenly_spaced or n_rows < _AMPLE_ROWS_PER_CHART * n_charts:
            return graph
        return graph.among(np.flatnonzero(rng.random(n_rows) < _RESAMPLE_SHARE))

    def _neighbours_among(self, n_rows: int) -> Neighbours:
        if n_rows not in self._neighbours:
            self._neighbours[n_rows] = find_neighbours(self._points[:n_rows], self._most_neighbours)
        return self._neighbours[n_rows]

    def _neighbours_that_bridge_gaps(self) -> int:
        """The fewest neighbours that reach across the gaps which chance leaves between these rows."""
        neighbours = self._neighbours_among(min(len(self._points), USUAL_ROWS))
        if neighbours.is_evenly_spaced():
            return _FEW_NEIGHBOURS
        return NEIGHBOURS if neighbours.is_split_by_chance(_FEW_NEIGHBOURS) else SURFACE_NEIGHBOURS

    def _cover(self, means: NDArray[np.float32]) -> Cover:
        centres = torch.from_numpy(means).to(self._points)
        return Cover(centres, _SOFTNESS * usual_temperature(self._points[:_TEMPERATURE_ROWS], centres))
