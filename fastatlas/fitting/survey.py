"""Untrained covers of several resamples of the data, and what they say of a layer's reading."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csgraph

from fastatlas.fitting.covers import MAX_RESOLVED_DIM, Piece, draw, filtration
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.source import MIN_ROWS
from fastatlas.fitting.verdict import Verdict
from fastatlas.geometry.pieces import far_pieces
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.reading import Filtration, Topology

_SIZES = (0.8, 1.2, 0.95, 1.05, 1.0)  # of the resamples' covers, over the cells that the data can bear
_TRUSTED_ROWS = (100, 800)  # on a curve and on a surface: fewer hide a hole, with every resample agreeing
_CELLS_OF_A_LOOP = 6


class Survey:
    """`covers` are drawn on the data's `pieces`, and `verdict` is their answer."""

    def __init__(self, dataset: Dataset, chart_dim: int, backend: str, rng: np.random.Generator) -> None:
        self._dataset, self._chart_dim = dataset, chart_dim
        parts = far_pieces(dataset.neighbours, dataset.inliers)
        self.pieces = [Piece(rows, chart_dim, len(rows) / sum(map(len, parts))) for rows in parts]
        witnesses, n_cells = dataset.in_frame(dataset.witnesses), sum(piece.n_cells for piece in self.pieces)
        self.covers, readings = [], []
        for size in _SIZES:
            cover, fillers = draw(self.pieces, math.ceil(size * n_cells), rng)
            self.covers.append(cover)
            readings.append(filtration(torch.cat([witnesses, fillers]), cover, backend, None))
        self.verdict = Verdict([reading.plateau() for reading in readings])
        pairs = zip(readings, self.verdict.answers, strict=True)
        self._n_coarse = min(
            (
                _coarse_pieces(one, its.window[0])
                for one, its in pairs
                if its and its.betti == self.verdict.betti
            ),
            default=0,
        )
        # What the layer is made to show. A blob of many dimensions has no shape worth paying for in error.
        shapeless = chart_dim > MAX_RESOLVED_DIM and self.verdict.betti == (1, 0, 0)
        self.wanted = None if shapeless else self.verdict.betti

    def judged(self, topology: Topology, layer: AtlasAutoencoder) -> Topology:
        """`topology`, as read from `layer`, with the support for it and the doubts about it."""
        doubts = list(self._doubts())
        if topology.betti != self.verdict.betti:
            sizes = [len(cover.centres) for cover in self.covers]
            advice = " Change n_charts, or leave it unset" + (", and raise top_k." if layer.top_k else ".")
            doubts.insert(
                0,
                f"The layer's {layer.n_charts} charts give {topology.betti}, but covers of {min(sizes)} to "
                f"{max(sizes)} charts give {self.verdict.betti}.{'' if doubts else advice}",
            )
        n_agreeing, margin = self.verdict.support(topology.betti)
        return dataclasses.replace(
            topology,
            reliable=not doubts,
            warnings=(*doubts, *topology.warnings),
            n_agreeing=n_agreeing,
            n_resamples=len(_SIZES),
            margin=margin,
        )

    def _doubts(self) -> Iterator[str]:
        dataset = self._dataset
        yield from self.verdict.doubts(self._chart_dim, max(piece.thickness for piece in self.pieces))
        if any(piece.has_another_dimension() for piece in self.pieces):
            yield f"The rows lie on a shape of more dimensions. Try chart_dim={self._chart_dim + 1}."
        n_points = sum(piece.is_speck and len(piece.rows.unique(dim=0)) < MIN_ROWS for piece in self.pieces)
        if self._n_coarse > n_points:
            yield "A piece is too small beside the rest to show a loop, if it has one. Fit its rows alone."
        if dataset.lacks_digits:
            yield "The rows differ only in the last digits of float32. Subtract their mean before rounding."
        if dataset.n_distinct < _TRUSTED_ROWS[self._chart_dim > 1]:
            yield (
                f"{dataset.n_distinct} distinct rows are too few to be sure of any shape. Use more. Rows "
                "within a ten-thousandth of the data's radius count as one."
            )


def _coarse_pieces(reading: Filtration, tau: float) -> int:
    """How many pieces of the nerve have too few charts to go around a loop."""
    joined = reading.relative[np.ix_(reading.charts, reading.charts)] > tau
    return int((np.bincount(csgraph.connected_components(joined)[1]) < _CELLS_OF_A_LOOP).sum())
