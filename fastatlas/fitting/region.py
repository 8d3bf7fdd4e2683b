"""A region's rows, in a frame of their own. `geometry/regions.py` says what a region is."""

import functools

from torch import Tensor

from fastatlas.geometry import Cover
from fastatlas.geometry.denoising import signal_axes
from fastatlas.geometry.dimension import Thickness
from fastatlas.geometry.neighbours import NEIGHBOURS

# The rows that a region's axes and its thickness are estimated from. More would hardly change either.
SAMPLE_ROWS = 4096
# Float32 logits cannot cut a region into charts if its radius is under this share of the data's.
_LEAST_RADIUS = 1e-4


class Region:
    """Distinct, shuffled `rows` [n, D] that lie together, in the data set's frame.

    Attributes:
        points: the rows [n, r], centred, at an rms radius of 1, and without the axes that hold only noise.
        is_tiny: whether the region is too small, or has too few rows, for more than one chart.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._mean = rows[:SAMPLE_ROWS].mean(0)
        centred = rows - self._mean
        self._radius = float(centred[:SAMPLE_ROWS].square().sum(1).mean().sqrt())
        self.is_tiny = self._radius < _LEAST_RADIUS or len(rows) <= NEIGHBOURS
        self._axes = None
        if not self.is_tiny:
            self._axes = signal_axes(centred.div_(self._radius)[:SAMPLE_ROWS])
        self.points = centred if self._axes is None else centred @ self._axes.T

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
