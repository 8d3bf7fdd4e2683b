"""Several untrained covers of the same data, and the Betti numbers that they agree on."""

import math

import numpy as np
import torch

from fastatlas.fitting.covers import EvenCovers, filtration
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.neighbours import gap_fillers
from fastatlas.fitting.verdict import TAUS, judge
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.reading import Betti

_SIZES = (0.75, 0.9, 1.05, 1.2)  # of the covers, around the number of charts that the data can bear
_LEAST_ROWS_PER_CHART = 5.5
_SPARSE = 0.98  # the quantile of rows whose spacing the cells must span
_TRUSTED_ROWS = 400  # fewer hide even a torus's hole, with every cover agreeing


class Survey:
    """`covers` come from `maker`, in different seeds and sizes, and `verdict` is their answer."""

    def __init__(self, dataset: Dataset, chart_dim: int, backend: str, rng: np.random.Generator) -> None:
        neighbours, inliers = dataset.neighbours, dataset.inliers
        rows, fillers = neighbours.rows[inliers], gap_fillers(neighbours, inliers)
        spacing = float(neighbours.distances[inliers, -1].quantile(_SPARSE))
        most = min(len(rows) / _LEAST_ROWS_PER_CHART, 24 * len(rows) ** 0.25)
        self.maker = EvenCovers(rows, fillers, chart_dim, spacing, most)
        self.covers = [self.maker.draw(math.ceil(size * self.maker.n_charts), rng) for size in _SIZES]
        witnesses = torch.cat([dataset.in_frame(dataset.witnesses), self.maker.fillers])
        found = [filtration(witnesses, cover, TAUS[-1], backend, None).persistence for cover in self.covers]
        self.verdict, self._doubts = judge(found, chart_dim)
        if dataset.n_rows < (_TRUSTED_ROWS if chart_dim > 1 else _TRUSTED_ROWS / 4):
            self._doubts.append(f"{dataset.n_rows} rows are too few to be sure of any shape. Use more.")

    def doubts_about(self, betti: Betti, layer: AtlasAutoencoder) -> list[str]:
        """Why `betti`, as read from `layer`, may be wrong."""
        if betti == self.verdict.betti:
            return self._doubts
        sizes = [len(cover.centres) for cover in self.covers]
        advice = "Change n_charts, or leave it unset" + (", and raise top_k." if layer.top_k else ".")
        return [
            f"The layer's {layer.n_charts} charts give {betti}, but independent covers of {sizes[0]} to "
            f"{sizes[-1]} charts give {self.verdict.betti}. {'' if self._doubts else advice}".rstrip(),
            *self._doubts,
        ]
