"""Whether a nerve takes shortcuts: joins charts that are near in space, and far apart along the data.

On a rolled-up sheet, enough shortcuts fill every loop that they make. The Betti numbers then cannot show
them.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, row_blocks
from fastatlas.geometry.kmeans import Cover
from fastatlas.geometry.neighbours import Neighbours

# An edge is a shortcut if the way along the graph is this many times as long as the straight line. Half a
# circle is 1.6 times as long as its diameter, and a path from row to row zigzags a little.
_DETOUR = 2.5


def has_shortcuts(neighbours: Neighbours, cover: Cover, edges: NDArray[np.int64]) -> bool:
    """Whether any of the `edges` [E, 2] between charts of `cover` is a shortcut through the `neighbours`.

    Each chart stands at the row on which its weight is largest. A chart with none of these rows is left out.
    """
    charts, middles = _middle_rows(neighbours.rows, cover)
    edges = np.searchsorted(charts, edges[np.isin(edges, charts).all(1)])
    first, second = middles[edges.T]
    straight = (neighbours.rows[first] - neighbours.rows[second]).norm(dim=1).cpu().numpy()

    if not len(straight):
        return False
    allowed = _DETOUR * np.maximum(straight, np.median(straight))  # a short edge may lead around a chance gap

    graph = neighbours.edges(neighbours.distances.cpu().numpy())
    along_graph = csgraph.dijkstra(graph, directed=False, indices=middles, limit=allowed.max())
    return bool((along_graph[edges[:, 0], second] > allowed).any())


def _middle_rows(rows: Tensor, cover: Cover) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The charts that lead on some of `rows` [n, D], and for each the row on which its weight is largest."""
    offsets = 0 if cover.offsets is None else cover.offsets

    def leaders(block: Tensor) -> tuple[Tensor, Tensor]:
        logits = offsets - torch.cdist(block.double(), cover.centres.double()).square() / cover.temperature
        return logits.log_softmax(1).max(1)

    blocks = map(leaders, row_blocks(rows, len(cover.centres)))
    weights, leading = (each.cpu().numpy() for each in join_blocks(blocks, len(rows)))
    order = np.argsort(-weights, kind="stable")
    charts, firsts = np.unique(leading[order], return_index=True)
    return charts, order[firsts]
