"""Charts that follow the neighbour graph: which rows each one holds, and how far apart they are along it.

A straight line between two charts can cross a hole in the data. The graph has to go around it.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.sparse import csgraph
from scipy.spatial.distance import squareform
from torch import Tensor

from fastatlas.geometry.copies import Integers
from fastatlas.geometry.neighbours import Neighbours

# The weight of an edge that only one of its two rows has chosen, where a mutual edge has 1. A lone row in a
# gap has only such edges. Less would cut the data wherever its density changes quickly.
_ONE_WAY_WEIGHT = 0.05
# An edge's length is divided by this power of the spacing around it. With 0 the charts would have equal
# sizes, and starve where rows are sparse. With 1 they would have equally many rows, and miss detail there.
_DENSITY_POWER = 0.5
# The share of the seeds that are random rows, which need no search. The others fill the widest gaps.
_RANDOM_SEEDS = 0.25
_LLOYD_ITERATIONS = 5
# The charts spread until a typical one has this cosine with its second nearest. Less would let chance gaps
# between rows pass for holes, and more would blur small holes.
_NEIGHBOUR_COSINE = 0.5
_MOST_ROW_STEPS = 3
_MOST_CHART_STEPS = 60
# The straight line's share of a squared distance. More would forgive more chance gaps, and fill more holes.
_STRAIGHT_SHARE = 0.5
# Straight lines are divided by this power of the charts' size around them. With 0, sparse parts would tear.
_SIZE_POWER = 0.7
_LEAST_SIZE = 1e-6
_TYPICAL_CHARTS = 256  # the first charts, which are in random order, stand for all in a median


class Graph(NamedTuple):
    """The neighbour graph of n rows. Both matrices are symmetric, and [n, n]."""

    rows: NDArray[np.float32]  # [n, D]
    weights: sparse.csr_array  # how readily a random walk takes each edge
    lengths: sparse.csr_array

    def among(self, chosen: Integers) -> "Graph":
        """The graph of the `chosen` rows alone."""
        return Graph(self.rows[chosen], self.weights[chosen][:, chosen], self.lengths[chosen][:, chosen])


def neighbour_graph(neighbours: Neighbours) -> Graph:
    """The graph that joins two rows if either is among the other's `neighbours`."""
    chosen = neighbours.edges()
    mutual, either = chosen.minimum(chosen.T), chosen.maximum(chosen.T)
    weights = (1 - _ONE_WAY_WEIGHT) * mutual + _ONE_WAY_WEIGHT * either
    weights += sparse.eye_array(len(neighbours.rows), dtype=np.float32)  # a walk may stay where it is

    spacing = neighbours.distances.mean(1)
    spacing_at_edges = (spacing[:, None] * spacing[neighbours.indices]).sqrt()
    lengths = neighbours.edges((neighbours.distances / spacing_at_edges**_DENSITY_POWER).cpu().numpy())
    lengths = lengths.maximum(lengths.T).astype(np.float64)  # or else each search would convert them
    return Graph(neighbours.rows.cpu().numpy(), weights.tocsr().astype(np.float32), lengths.tocsr())


def assign_charts(graph: Graph, n_charts: int, rng: np.random.Generator) -> Integers:
    """Each row's chart [n], from 0 up, by k-means along the graph. So no chart reaches across a gap.

    There are about `n_charts`: every component of the graph gets at least one, and a chart can lose its rows.
    """
    labels = _nearest_seeds(graph, n_charts, rng)
    for _ in range(_LLOYD_ITERATIONS):
        means = chart_means(graph.rows, labels)
        options = (graph.weights @ _membership(labels)).tocsr()  # a row can join only a neighbour's chart
        rows = np.repeat(np.arange(len(labels)), np.diff(options.indptr))
        offsets = graph.rows[rows] - means[options.indices]
        squares = np.einsum("ij,ij->i", offsets, offsets)
        is_nearest = squares == np.minimum.reduceat(squares, options.indptr[:-1])[rows]
        labels[rows[is_nearest]] = options.indices[is_nearest]
        labels = _renumbered(labels)
    return labels


def chart_means(rows: NDArray[np.float32], labels: Integers) -> NDArray[np.float32]:
    """The mean [m, D] of the `rows` [n, D] in each chart."""
    sums: NDArray[np.float32] = _membership(labels).T @ rows
    return np.divide(sums, np.bincount(labels)[:, None], dtype=np.float32)


def chart_distances(graph: Graph, labels: Integers) -> Tensor:
    """The distances [m, m] between the charts, where a typical chart's second nearest is at 1.

    Each chart's weight spreads along the graph by a random walk, until it overlaps its neighbours. Two charts
    whose weights then have a cosine c are at a squared distance of -log c, as Gaussians would be. Charts that
    do not overlap at all are infinitely far apart.

    A walk must also go around the gaps that random rows leave by chance. So the result is averaged with the
    squared straight-line distance between the charts' means, which such gaps do not change.
    """
    cosines = _cosines(_spread_products(graph, labels))

    means = torch.from_numpy(chart_means(graph.rows, labels))
    straight = torch.cdist(means, means).square_()
    # Charts are larger where rows are sparse. Measure in the size of the charts around each end.
    nearby = cosines.square()
    sizes = nearby @ _second_nearest(straight).sqrt() / nearby.sum(1)
    scales = sizes.clamp(min=_LEAST_SIZE) ** -_SIZE_POWER
    straight.mul_(scales).mul_(scales[:, None])

    along_graph = cosines.log_().neg_()
    squares = (
        _to_units(along_graph).mul_(1 - _STRAIGHT_SHARE).add_(_to_units(straight), alpha=_STRAIGHT_SHARE)
    )
    squares = torch.minimum(squares, squares.T).fill_diagonal_(0)  # rounding aside, they are equal
    return _to_units(squares).sqrt_()


def smallest_piece(distances: Tensor, labels: Integers, n_pieces: int) -> float:
    """The share of the rows in the smallest piece, if charts at `distances` [m, m] make `n_pieces`."""
    if n_pieces == 1:
        return 1.0
    tree = hierarchy.single(squareform(distances.nan_to_num().double().numpy()))
    pieces = hierarchy.fcluster(tree, n_pieces, "maxclust")
    return float(np.unique(pieces[labels], return_counts=True)[1].min() / len(labels))


def spread_weights(graph: Graph, labels: Integers, n_steps: int) -> NDArray[np.float32]:
    """[n, m]: the chance that a random walk from each row is in each chart after `n_steps`."""
    walk = _divide_rows(graph.weights, graph.weights.sum(1))
    spread = _membership(labels)
    for _ in range(n_steps):
        spread = walk @ spread
    return spread.toarray()


def _nearest_seeds(graph: Graph, n_seeds: int, rng: np.random.Generator) -> Integers:
    """Spread about `n_seeds` rows evenly over the graph, and label each row by the nearest of them."""
    order = rng.permutation(len(graph.rows))
    components = csgraph.connected_components(graph.lengths, directed=False)[1]
    seeds = np.union1d(_first_of_each(order, components), order[: int(_RANDOM_SEEDS * n_seeds)])
    while True:
        distances, _, sources = csgraph.dijkstra(
            graph.lengths, indices=seeds, min_only=True, return_predecessors=True
        )
        if len(seeds) >= min(n_seeds, len(order)):
            return _renumbered(sources)
        # Each seed proposes its farthest row. Taking the farthest quarter of those at once saves searches.
        farthest = np.zeros(len(order))
        np.maximum.at(farthest, sources, distances)
        proposed = np.flatnonzero(distances == farthest[sources])
        proposed = _first_of_each(proposed[np.argsort(-distances[proposed], kind="stable")], sources)
        seeds = np.append(seeds, proposed[: min(n_seeds - len(seeds), max(len(seeds) // 4, 1))])


def _first_of_each(order: Integers, labels: NDArray[np.int32]) -> Integers:
    """Those rows of `order` that are the first to have their label, in that order."""
    return order[np.sort(np.unique(labels[order], return_index=True)[1])]


def _renumbered(labels: NDArray[np.integer]) -> Integers:
    """The same groups, numbered from 0 with none left out."""
    new_numbers = np.cumsum(np.bincount(labels) > 0) - 1
    renumbered: Integers = new_numbers[labels]
    return renumbered


def _membership(labels: Integers) -> sparse.csr_array:
    """[n, m], with a 1 at each row's chart."""
    n_rows = len(labels)
    entries = (np.ones(n_rows, np.float32), labels, np.arange(n_rows + 1))
    return sparse.csr_array(entries, shape=(n_rows, labels.max() + 1))


def _spread_products(graph: Graph, labels: Integers) -> sparse.csr_array:
    """The inner products [m, m] between the charts' weights, once those have spread far enough."""
    degrees = graph.weights.sum(1)
    spread = _membership(labels)
    for _ in range(_MOST_ROW_STEPS):
        weighted = graph.weights @ spread  # rows count in proportion to their degrees
        spread = _divide_rows(weighted, degrees)
        products: sparse.csr_array = weighted.T.tocsr() @ spread
        if _have_spread(products):
            return products

    # Large charts would need very many steps from row to row. Walk on from chart to chart, which is cheaper.
    identity = sparse.eye_array(products.shape[0], dtype=np.float32, format="csr")
    change = _divide_rows(products, products.sum(1)).T.tocsr() - identity
    leaving = -change.diagonal()
    # In one step a typical chart hands on a quarter of its weight, and no chart more than it has.
    walk = identity + change / np.float32(max(4 * np.median(leaving), leaving.max(), 1e-6))
    for _ in range(_MOST_CHART_STEPS):
        products = walk @ products
        if _have_spread(products):
            break
    return products


def _divide_rows(matrix: sparse.csr_array, divisors: NDArray[np.float32]) -> sparse.csr_array:
    data = matrix.data / np.repeat(divisors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices.copy(), matrix.indptr), shape=matrix.shape)


def _cosines(products: sparse.csr_array, count: int | None = None) -> Tensor:
    """The cosines [count, m] between the first `count` of m vectors and all, given their inner `products`."""
    inner = torch.from_numpy(products[:count].toarray()).float()
    norms = torch.from_numpy(products.diagonal()).float().sqrt()
    return inner.div_(norms).div_(norms[:count, None]).clamp_(0, 1)


def _have_spread(products: sparse.csr_array) -> bool:
    squares = -_cosines(products, _TYPICAL_CHARTS).log()
    return _usual(_second_nearest(squares)) <= -math.log(_NEIGHBOUR_COSINE)


def _second_nearest(distances: Tensor) -> Tensor:
    """Each chart's distance from its second nearest, which on a curve is the neighbour on its other side."""
    return distances.topk(min(3, distances.shape[1]), largest=False).values[:, -1]


def _usual(distances: Tensor) -> float:
    """The median of those that are finite. If none is, no charts overlap, and any unit will do."""
    finite = distances[distances.isfinite() & (distances > 0)]
    return float(finite.median()) if len(finite) else 0.5


def _to_units(squares: Tensor) -> Tensor:
    """Scale squared distances [m, m] in place, so that a typical chart's second nearest is at 1."""
    return squares.div_(_usual(_second_nearest(squares[:_TYPICAL_CHARTS])))
