"""Each row's nearest neighbours, and the graph that they make."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from torch import Tensor

from fastatlas.geometry.blocks import nearest

# The widest gap among n random rows would hold about log n of them. Twice that many reach across it.
NEIGHBOURS = 16
# Chance cannot cut a surface as it can a curve. So it can do with fewer, which bridge fewer of its folds.
SURFACE_NEIGHBOURS = 9
# With more columns than this, a k-d tree is slower than computing all the distances.
_MOST_COLUMNS_FOR_A_TREE = 10
# What float32 resolves of the distances between rows of about unit length.
_LEAST_DISTANCE = 3e-4


class Neighbours(NamedTuple):
    """n rows, and the k nearest neighbours of each."""

    rows: Tensor  # [n, D], centred, of rms radius 1, and in random order
    indices: Tensor  # [n, k], nearest first
    distances: Tensor  # [n, k]

    def nearest(self, count: int) -> "Neighbours":
        """The same rows, with only their `count` nearest neighbours."""
        return Neighbours(self.rows, self.indices[:, :count], self.distances[:, :count])

    def edges(self, values: NDArray[np.float32] | float = 1.0) -> sparse.csr_array:
        """[n, n], with `values` [n, k] on the edges from each row to its neighbours. Not symmetric."""
        indices = self.indices.cpu().numpy()
        n_rows, count = indices.shape
        data = np.broadcast_to(values, indices.shape).astype(np.float32).ravel()
        starts = np.arange(0, indices.size + 1, count)
        return sparse.csr_array((data, indices.flatten(), starts), shape=(n_rows, n_rows))

    def is_split_by_chance(self, count: int) -> bool:
        """Whether the graph of `count` neighbours has more components than that of twice as many."""
        graphs = self.nearest(count).edges(), self.nearest(2 * count).edges()
        with_few, with_more = (csgraph.connected_components(graph, directed=False)[0] for graph in graphs)
        return bool(with_few > with_more)

    def is_evenly_spaced(self) -> bool:
        """Whether the rows follow each other at even steps, as the frames of a film do.

        Then two neighbours each hold them together. Random rows leave gaps, and need more.
        """
        return not self.is_split_by_chance(2)


def find_neighbours(rows: Tensor, count: int = NEIGHBOURS) -> Neighbours:
    """The `count` nearest neighbours of each of two or more `rows` [n, D], or all the others if fewer."""
    with_itself = min(count + 1, len(rows))
    if rows.shape[1] <= _MOST_COLUMNS_FOR_A_TREE:
        points = rows.cpu().numpy()
        found = KDTree(points).query(points, with_itself, workers=torch.get_num_threads())
        distances = torch.from_numpy(np.asarray(found[0])).to(rows)
        indices = torch.from_numpy(np.asarray(found[1])).to(rows.device)
    else:
        squares, indices = nearest(rows, rows, with_itself)
        distances = squares.clamp(min=0).sqrt()
    return Neighbours(rows, indices[:, 1:], distances[:, 1:].clamp(min=_LEAST_DISTANCE))
