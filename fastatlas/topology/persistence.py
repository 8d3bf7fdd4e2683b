"""Persistent homology of a weighted graph's flag complex, in dimensions 0 to 2 and in bounded time."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Betti = tuple[int, int, int]  # the numbers of pieces, loops and voids

# Z/p gives the real Betti numbers unless the homology has p-torsion. Z/2 is wrong on a Klein bottle.
FIELD = 251
# Each limit stands for a few seconds. Collapsing edges costs about the sum of the squared degrees.
_MAX_SQUARED_DEGREES = 20_000_000
_MAX_TETRAHEDRA = 150_000
# Past this many edges that do not collapse, a graph with no geometry makes the elimination fill in.
_MAX_EDGES_PER_VERTEX = 12
_SPARE_EDGES = 1500


@dataclass(frozen=True)
class Persistence:
    """`bars[k]` is [n_k, 2]: a class lives for birth >= weight > death, and death is 0 if none was seen.

    The bars are exact for thresholds from `floor` up, and from `cone` down, where one vertex is
    joined to all others and the complex is contractible. Between the two they were too costly.
    """

    bars: tuple[Floats, Floats, Floats]
    floor: float
    cone: float

    def covers(self, low: float, high: float) -> bool:
        return low >= self.floor or high < self.cone or self.floor <= self.cone

    def betti(self, tau: Floats) -> Integers:
        """[K, 3], for the complexes of the edges whose weight exceeds each of tau [K]."""
        counts = [_above(bars[:, 0], tau) - _above(bars[:, 1], tau) for bars in self.bars]
        return np.where((tau < self.cone)[:, None], [1, 0, 0], np.stack(counts, axis=1))


def _above(values: Floats, tau: Floats) -> Integers:
    return len(values) - np.searchsorted(np.sort(values), tau, side="right")


def flag_persistence(weights: Floats, floor: float, field: int, effort: float = 1.0) -> Persistence:
    """Add the edges by falling weight, down to `floor`. `weights` [n, n] is symmetric, with diagonal 1.

    A dense graph is read only as far as the limits above allow. `effort` scales the time that they stand for.
    """
    # Imported here, so that the rest of `fit` can be checked on a GPU machine that lacks GUDHI.
    from fastatlas.topology._gudhi import SimplexTree, reduce_graph

    n = len(weights)
    if n == 0:
        return Persistence((np.empty((0, 2)), np.empty((0, 2)), np.empty((0, 2))), floor, 0.0)
    cone = float(weights.min(axis=1).max())
    rows, cols = np.nonzero(np.triu((weights > floor) & (weights >= cone), 1))
    # GUDHI filters upwards. Negation is exact where a logarithm would round, so ties stay ties.
    graph = sparse.coo_matrix((-weights[rows, cols], (rows, cols)), shape=(n, n))
    graph, first_cut = _strongest(graph, _squared_degrees, effort * _MAX_SQUARED_DEGREES)
    graph = reduce_graph(graph, nb_iterations=2)
    graph, second_cut = _strongest(graph, lambda part: part.nnz, _MAX_EDGES_PER_VERTEX * n + _SPARE_EDGES)
    graph, third_cut = _strongest(graph, _tetrahedra, effort * _MAX_TETRAHEDRA)

    tree = SimplexTree()
    tree.insert_batch(np.arange(n)[None], np.full(n, -1.0))
    tree.insert_edges_from_coo_matrix(graph)
    tree.expansion(3)  # without tetrahedra, any four charts that all overlap would enclose a void
    tree.compute_persistence(homology_coeff_field=field, persistence_dim_max=tree.dimension() < 3)
    b0, b1, b2 = (_longest_first(tree.persistence_intervals_in_dimension(k)) for k in range(3))
    return Persistence((b0, b1, b2), max(floor, first_cut, second_cut, third_cut), cone)


def _longest_first(intervals: Floats) -> Floats:
    bars = np.maximum(-intervals.reshape(-1, 2), 0.0)
    return bars[np.lexsort((-bars[:, 0], bars[:, 1] / bars[:, 0]))]


def _strongest(
    graph: sparse.coo_matrix, cost: Callable[[sparse.coo_matrix], float], limit: float
) -> tuple[sparse.coo_matrix, float]:
    """The earliest edges whose cost fits the limit, and the weight of the first one left out (or 0)."""
    if cost(graph) <= limit:
        return graph, 0.0

    def before(value: float) -> sparse.coo_matrix:
        kept = graph.data < value
        return sparse.coo_matrix((graph.data[kept], (graph.row[kept], graph.col[kept])), shape=graph.shape)

    values = np.unique(graph.data)
    values = values[:: max(1, len(values) // 64)]
    cut = values[bisect.bisect(values, limit, key=lambda value: cost(before(value))) - 1]
    return before(cut), -float(cut)


def _squared_degrees(graph: sparse.coo_matrix) -> float:
    return float(np.square(np.bincount(np.concatenate([graph.row, graph.col]))).sum())


def _tetrahedra(graph: sparse.coo_matrix) -> float:
    """An upper bound: each one is a pair of common neighbours of each of its six edges."""
    upper = sparse.csr_matrix((np.ones(graph.nnz), (graph.row, graph.col)), shape=graph.shape)
    adjacency = upper + upper.T
    common = (adjacency @ adjacency).multiply(upper).data
    return float((common * (common - 1)).sum() / 12)
