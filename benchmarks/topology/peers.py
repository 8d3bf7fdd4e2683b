"""Ripser on three distances, judged by the widest gap as in Damrich, Berens and Kobak 2024."""

import functools
import importlib
from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.topology.shapes import Points

ROWS = 1000  # as in that paper
_VOID_ROWS = 500  # of those, once the distances are known: all take over a minute and 4 GB for each barcode


def effective_resistance(rows: Points, k: int) -> Points:
    """On the symmetric graph of `k` neighbours, less the part that depends on the two degrees alone."""
    n = len(rows)
    adjacent = np.zeros((n, n))
    np.put_along_axis(adjacent, cdist(rows, rows).argsort(1)[:, 1 : k + 1], 1, axis=1)
    adjacent = np.maximum(adjacent, adjacent.T)
    degrees = adjacent.sum(1)
    # The small leak puts unconnected parts far apart.
    inverse = np.linalg.inv(np.diag(degrees + 1e-6) - adjacent)
    own = inverse.diagonal() - 1 / degrees
    resistance = own[:, None] + own - 2 * inverse + 2 * adjacent / np.outer(degrees, degrees)
    np.fill_diagonal(resistance, 0)
    return np.maximum(resistance, resistance.T).clip(min=0)


DISTANCES: dict[str, Callable[[Points], Points]] = {
    "Euclidean": lambda rows: cdist(rows, rows),
    "resistance, k = 15": functools.partial(effective_resistance, k=15),
    "resistance, k = 100": functools.partial(effective_resistance, k=100),
}


def finds(distances: Points, betti: tuple[int, int, int]) -> bool:
    """Whether the widest gap in bar length comes after the true count, for the loops and for the voids.

    That is kinder than `fit` is judged: pieces are not counted, nor is a dimension whose true count is 0.
    """
    ripser = importlib.import_module("ripser").ripser
    for dim, size in ((1, ROWS), (2, _VOID_ROWS)):
        if betti[dim]:
            among = distances[:size, :size]
            enclosing = among.max(1).min()  # from here on the complex is a cone
            bars = ripser(among, distance_matrix=True, maxdim=dim, thresh=enclosing)["dgms"][dim]
            lengths = np.sort(np.r_[0, 0, np.minimum(bars[:, 1], enclosing) - bars[:, 0]])[::-1]
            if not lengths[0] or np.diff(lengths).argmin() + 1 != betti[dim]:
                return False
    return True
