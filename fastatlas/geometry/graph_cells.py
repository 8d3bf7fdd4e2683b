"""Cells that are cut on the neighbour graph, so that none spans a gap."""

import bisect

import numpy as np
import torch
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, squared_distances
from fastatlas.geometry.neighbours import Neighbours

_LEAST_COUNT = 4
_PROBES = 256
_RELAXATIONS = 10


def even_weights(points: Tensor, n_cells: int) -> Tensor:
    """Weights [n] that are the same for any ball of a cell's size, so that cells come out alike in size."""
    probes = torch.cat(list(squared_distances(points[:: max(len(points) // _PROBES, 1)], points)))

    def balls_needed(squared_radius: float) -> float:
        counts = probes.clone().lt_(squared_radius).sum(1).clamp(min=_LEAST_COUNT)
        return len(points) * float(counts.reciprocal().mean())

    options = torch.logspace(1, -5, 255, device="cpu").tolist()
    found = options[bisect.bisect(options, n_cells / 2.5, hi=len(options) - 1, key=balls_needed)]
    [counts] = join_blocks(
        ([block.lt_(found).sum(1)] for block in squared_distances(points, points)), len(points)
    )
    return counts.clamp(min=_LEAST_COUNT).reciprocal()


def cell_centres(
    neighbours: Neighbours,
    points: Tensor,
    beside: Tensor,
    weights: Tensor,
    n_cells: int,
    rng: np.random.Generator,
) -> Tensor:
    """k-means along the graph: at most `n_cells` centres for `points` [n, D] with their `weights` [n].

    The points start with the graph's own rows. `beside` [n] gives each the row whose neighbours it shares.
    """
    graph, n_rows = neighbours.graph(), len(neighbours.rows)
    odds = weights[:n_rows].cpu().double().numpy()
    reach, cells = np.full(n_rows, 1e6), np.zeros(n_rows, np.int64)  # a piece with no seed gets the next one
    for cell in range(n_cells):
        lots = np.cumsum(odds * reach**4)
        path = csgraph.dijkstra(graph, indices=lots.searchsorted(rng.random() * lots[-1]), limit=reach.max())
        cells[path < reach] = cell
        reach = np.minimum(reach, path)

    # On the CPU, where index_add_ repeats bit for bit.
    rows, shares, beside = points.cpu(), weights.cpu()[:, None], beside.cpu()
    around = torch.cat([beside[:, None], neighbours.indices.cpu()[beside]], dim=1)
    labels = torch.from_numpy(cells)[beside]
    for _ in range(_RELAXATIONS):
        mass = shares.new_zeros(n_cells, 1).index_add_(0, labels, shares)
        centres = rows.new_zeros(n_cells, rows.shape[1]).index_add_(0, labels, shares * rows) / mass
        options = labels[around]  # a point can only join a cell that one of its neighbours is in
        distances = torch.cat(list(squared_distances(rows, centres))).gather(1, options)
        labels = options.gather(1, distances.argmin(1, keepdim=True))[:, 0]
    return centres[mass[:, 0] > 0].to(points.device)
