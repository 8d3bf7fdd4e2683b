"""The nerve as a graph, with a centre for each chart.

Positions and lengths in this package are in the layer's frame, where a row x is (x - shift) / scale.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array

from fastatlas.geometry import nearest
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

_PAIRS_IN_A_BLOCK = 1024  # bounds the memory of a temporary [pairs, D]


class ChartGraph(NamedTuple):
    """A layer's m charts, joined by the E edges of its nerve. The nerve leaves out the dead charts."""

    centres: Floats  # [m, D]
    edges: Integers  # [E, 2]
    # [m]: a live chart's own number. A dead chart can still win a new row, and has the nearest live chart's.
    nearest_live: Integers
    # [m]: each live chart's connected piece, counted from the one with the most charts. -1 for a dead chart.
    pieces: Integers


def chart_graph(layer: AtlasAutoencoder, topology: Topology) -> ChartGraph:
    centres = chart_centres(layer)
    edges, live = topology.nerve.edges, topology.charts

    nearest_live = np.arange(layer.n_charts)
    dead = np.setdiff1d(nearest_live, live)
    if len(dead):
        nearest_live[dead] = nearest_others(centres, dead, among=live)

    pieces = np.full(layer.n_charts, -1, dtype=np.int64)
    pieces[live] = _numbered_by_size(components(layer.n_charts, edges)[live])
    return ChartGraph(centres, edges, nearest_live, pieces)


def _numbered_by_size(labels: Integers) -> Integers:
    """The same groups as `labels`, numbered from 0 with the largest first."""
    _, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    largest_first = np.argsort(-sizes, kind="stable")
    return np.argsort(largest_first)[groups]


def chart_centres(layer: AtlasAutoencoder) -> Floats:
    """[m, D]: the point that each chart decodes from the middle of its coordinates.

    The gate's own centres would not do: a linear gate has none, and others need not lie in the data.
    """
    return layer._decoded_origins().detach().cpu().double().numpy()


def adjacency(n_vertices: int, edges: Integers, values: Floats | None = None) -> csr_array:
    """The symmetric matrix of a graph. It holds `values` [E] for the `edges` [E, 2], or else ones."""
    values = np.ones(len(edges)) if values is None else values
    upper = csr_array((values, (edges[:, 0], edges[:, 1])), shape=(n_vertices, n_vertices))
    return csr_array(upper + upper.T)


def incidence(n_vertices: int, edges: Integers) -> csr_array:
    """[E, n_vertices]: takes a value at each vertex to its change along each of `edges` [E, 2]."""
    signs = np.tile([-1.0, 1.0], len(edges))
    row_starts = 2 * np.arange(len(edges) + 1)
    return csr_array((signs, edges.flatten(), row_starts), shape=(len(edges), n_vertices))


def components(n_vertices: int, edges: Integers) -> Integers:
    """[n_vertices]: a label that two vertices share if a path along `edges` [E, 2] joins them."""
    _, labels = csgraph.connected_components(adjacency(n_vertices, edges))
    return labels.astype(np.int64)


def in_blocks(pairs: Integers) -> list[Integers]:
    """Split `pairs` along its first axis, so that a vector of width D for each pair takes little memory."""
    return np.array_split(pairs, len(pairs) // _PAIRS_IN_A_BLOCK + 1)


def edge_lengths(points: Floats, edges: Integers) -> Floats:
    """[E]: the distances between the `points` [n, D] that `edges` [E, 2] join."""
    steps = (points[block[:, 1]] - points[block[:, 0]] for block in in_blocks(edges))
    return np.concatenate([np.linalg.norm(step, axis=1) for step in steps])


def nearest_others(centres: Floats, charts: Integers, among: Integers) -> Integers:
    """For each of `charts`, the nearest of the charts `among`, other than itself."""
    centred = torch.from_numpy(centres - centres[among].mean(0))
    _, nearest_two = nearest(centred[charts], centred[among], min(2, len(among)))
    first = among[nearest_two[:, 0].numpy()]
    second = among[nearest_two[:, -1].numpy()]
    return np.asarray(np.where(first == charts, second, first))
