"""Telling a noisy curve from a thin tube.

A slice across a curve is densest in its middle. A slice across a tube is empty there.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from fastatlas.geometry.graph_charts import Graph, assign_charts, chart_distances, chart_means

_LEAST_ROWS_PER_SLICE = 30
# The centre line at a row is the mean of this share of its slice's rows, those that are level with it.
# Less would follow sharper bends, and blur a tube with the mean's own error.
_LEVEL_SHARE = 1 / 3
# In a slice's middle, the squared distance from the centre line is under this, in standard deviations.
_MIDDLE = 0.5
# Gaussian noise puts 0.22 of its rows there, a flat band 0.17, and a clean tube none.
_HOLLOW = 0.12
# Rows that follow each other along a tube lie anywhere around it. If they are typically nearer than this, in
# standard deviations and squared, they lie on one smooth curve whose bends the centre line has missed.
_SMOOTH = 0.3


def has_hollow_slices(graph: Graph, n_slices: int, rng: np.random.Generator) -> bool:
    """Whether rows that look like a curve from afar avoid its centre line, as those of a tube do.

    The curve is cut into `n_slices`, or fewer if rows are scarce. Each should be longer than the curve is
    wide.
    """
    n_slices = min(n_slices, len(graph.rows) // _LEAST_ROWS_PER_SLICE)
    if graph.rows.shape[1] < 3 or n_slices < 3:
        return False
    labels = assign_charts(graph, n_slices, rng)
    means = chart_means(graph.rows, labels)
    nearest = chart_distances(graph, labels).argsort(dim=1, stable=True).numpy()

    slices = []
    for chart, (_, before, after) in enumerate(nearest[:, :3]):
        rows = graph.rows[labels == chart]
        if len(rows) >= _LEAST_ROWS_PER_SLICE / 2:
            slices.append(_offsets(rows, along=means[after] - means[before]))
    offsets = np.concatenate(slices)
    if np.median(np.square(np.diff(offsets, axis=0)).sum(1)) < _SMOOTH:
        return False
    return bool(np.mean(np.square(offsets).sum(1) < _MIDDLE) < _HOLLOW)


def _offsets(rows: NDArray[np.float32], along: NDArray[np.float32]) -> NDArray[np.float64]:
    """The offsets [k, 2] of a slice's `rows` [n, D] from its centre line, in their order `along` [D] it.

    They are in standard deviations, in the two directions in which the slice is widest.
    """
    ordered = rows[np.argsort(rows @ along)].astype(np.float64)
    half = round(_LEVEL_SHARE * len(rows) / 2)
    offsets = ordered - uniform_filter1d(ordered, 2 * half + 1, axis=0)
    offsets = offsets[half:-half]  # at the slice's ends, the mean would lie to one side
    offsets -= offsets.mean(0)  # in a bend, the mean cuts the corner
    direction = along / np.linalg.norm(along)
    offsets -= np.outer(offsets @ direction, direction)
    whitened: NDArray[np.float64] = np.linalg.svd(offsets, full_matrices=False)[0][:, :2]
    return whitened * math.sqrt(len(offsets))
