"""A region's rows, in a frame of their own. `geometry/regions.py` says what a region is."""

import functools

import torch
from torch import Tensor

from fastatlas.geometry import Cover
from fastatlas.geometry.copies import label_copies, without_copies
from fastatlas.geometry.denoising import signal_axes
from fastatlas.geometry.dimension import Thickness
from fastatlas.geometry.neighbours import NEIGHBOURS

# The rows that a region's axes and its thickness are estimated from. More would hardly change either.
SAMPLE_ROWS = 4096
# Float32 logits cannot cut a region into charts if its radius is under this share of the data's.
_LEAST_RADIUS = 1e-4


class Region:
    """Shuffled `rows` [n, D] that lie together, in the dataset's frame.

    Attributes:
        rows: those rows, without copies. What counts as a copy depends on the region's own size.
        points: the same rows [n, r], centred, at an rms radius of 1, and without the axes of mere noise.
        n_distinct: how many of the rows differ.
        is_point: whether the region is too small for more than one chart.
        is_tiny: whether it is a point, or has too few rows for more than one chart.
    """

    def __init__(self, rows: Tensor) -> None:
        self._mean = rows[:SAMPLE_ROWS].mean(0)
        self.rows, self.points = rows, rows - self._mean
        self._radius = float(self.points[:SAMPLE_ROWS].square().sum(1).mean().sqrt())
        self._axes = None
        self.is_point = self._radius < _LEAST_RADIUS
        self.is_tiny = self.is_point or len(rows) <= NEIGHBOURS
        if self.is_tiny:
            self.n_distinct = len(rows.unique(dim=0))
            return

        self.points /= self._radius
        labels = label_copies(self.points)
        self.n_distinct = int(labels.max()) + 1
        distinct = torch.from_numpy(without_copies(labels)).to(rows.device)
        if len(distinct) < len(rows):
            self.rows, self.points = rows[distinct], self.points[distinct]
        self._axes = signal_axes(self.points[:SAMPLE_ROWS])
        if self._axes is not None:
            self.points = self.points @ self._axes.T

    @functools.cached_property
    def thickness(self) -> Thickness:
        return Thickness(self.points[:SAMPLE_ROWS])

    def in_data_frame(self, cover: Cover) -> Cover:
        """A cover of `points` as the same cover of `rows`, in float64."""
        centres = cover.centres if self._axes is None else cover.centres @ self._axes
        scale = 1.0 if self.is_tiny else self._radius
        return cover._replace(
            centres=centres.double() * scale + self._mean, temperature=cover.temperature * scale**2
        )
