"""What rows' nearest neighbours tell: which rows are outliers, and which gaps are only chance.

Every test is relative to a row's own neighbours, so that a sparse part of the data counts like a dense one.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas._torch import median
from fastatlas.geometry.blocks import join_blocks, nearest, neighbour_blocks, row_blocks, squared_distances

# The widest gap among n random rows would hold about log n of them. Twice that reaches across it.
NEIGHBOURS = 16
_DENSITY_RANK = 10  # so the smallest cluster that counts as data has about this many rows
_BULK = 0.75  # the quantile that stands for the data, so outliers may be up to about a fifth of the rows
_BACKGROUND = 2.5  # a row this many times farther from its neighbours than the bulk is in empty space
_FINE = 0.15  # of the data's radius: rows that are closer together than this are never background
_FLAT = 0.1  # the share of a neighbourhood's variance that may lie off its plane
_STRAY = 1.5  # a row this many times farther from its neighbours than they are from theirs stands off them
_REACH = 1.25
_ROUNDING = 1e-5  # of float32 squared distances between rows of about unit length


class Neighbours(NamedTuple):
    rows: Tensor  # [n, D], centred and scaled, in random order
    indices: Tensor  # [n, k], nearest first
    distances: Tensor  # [n, k]

    def graph(self) -> sparse.csr_matrix:
        """[n, n], symmetric, with the distances on its edges."""
        indices, distances = self.indices.cpu().numpy(), self.distances.cpu().double().numpy()
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        graph = sparse.csr_matrix((distances.ravel(), indices.flatten(), starts), shape=(len(indices),) * 2)
        return sparse.csr_matrix(graph.maximum(graph.T))


def find_neighbours(rows: Tensor, count: int = NEIGHBOURS) -> Neighbours:
    squares, indices = nearest(rows, rows, min(count + 1, len(rows)))
    return Neighbours(rows, indices[:, 1:], squares[:, 1:].clamp(min=_ROUNDING).sqrt())


class Support:
    """Where the data lies: a union of balls around its core rows. Whatever is outside is an outlier.

    A core row is about as close to its neighbours as they are to theirs, and not far sparser than the bulk.
    Or it lies with them on a `chart_dim`-plane, as on a thin limb and not in clutter.
    """

    def __init__(self, neighbours: Neighbours, chart_dim: int) -> None:
        rows, indices, distances = neighbours
        radius = distances[:, :_DENSITY_RANK][:, -1]
        usual = median(radius[indices], 1)
        # Clutter has the data for neighbours. A part that has only its own rows is its own bulk.
        n_parts, labels = csgraph.connected_components(neighbours.graph())
        parts = torch.from_numpy(labels).to(rows.device)
        bulk = torch.stack([radius[parts == part].quantile(_BULK) for part in range(n_parts)])[parts]
        scattered = radius > (_BACKGROUND * bulk).clamp(min=_FINE)
        core = ~scattered & (radius <= _STRAY * usual)
        # Clutter beside the data has other clutter for neighbours too, so the densest of them judge it.
        tested = ~core & (radius <= _BACKGROUND * radius[indices].quantile(0.2, dim=1))
        with_neighbours = torch.cat([tested.nonzero(), indices[tested]], dim=1)
        for block in neighbour_blocks(with_neighbours, rows.shape[1]):
            core[block[:, 0]] = _is_flat(rows[block[:, 1:]] - rows[block[:, :1]], chart_dim)
        core &= ~scattered | (core[indices].float().mean(1) >= 0.5)  # or it was flat by chance
        reach = _REACH * torch.minimum(radius, usual)[core]
        self._points = rows[core]
        # A gap that is common elsewhere in the data makes no outlier beside a dense part either.
        self._squared_reach = reach.clamp(min=reach.quantile(0.9)).square()

    def contains(self, rows: Tensor) -> Tensor:
        """[N] bool, for `rows` [N, D]."""
        outside = torch.arange(len(rows), device=rows.device)
        # The first few balls hold most rows, and the later ones see only those that are left.
        for points, reach in zip(self._points.split(256), self._squared_reach.split(256), strict=True):
            outside = outside[~(_gaps(rows[outside], points, reach) <= 0)]
        inside = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        inside[outside] = False
        return inside


def _gaps(rows: Tensor, points: Tensor, squared_reach: Tensor) -> Tensor:
    """[N]: above 0 for the `rows` that lie in none of the balls around `points`."""
    blocks = squared_distances(rows, points)
    return join_blocks(([block.sub_(squared_reach).amin(1)] for block in blocks), len(rows))[0]


def _is_flat(offsets: Tensor, chart_dim: int) -> Tensor:
    """[n] bool, for the offsets [n, k, D] from n rows to their neighbours."""
    # With no dimension to spare, anything would be flat.
    plane = min(chart_dim, offsets.shape[2] - 1, offsets.shape[1] // 3)
    middle = offsets.mean(1, keepdim=True)
    _, spread, axes = torch.linalg.svd(offsets - middle, full_matrices=False)
    variances = spread.square() / offsets.shape[1]
    height = middle.square().sum((1, 2)) - (middle @ axes[:, :plane].mT).square().sum((1, 2))
    return torch.le(variances[:, plane:].sum(1) + height, _FLAT * variances.sum(1))


def gap_fillers(neighbours: Neighbours) -> tuple[Tensor, Tensor]:
    """Points [n / 2, D] in the widest gaps between mutual neighbours, and a row [n / 2] beside each.

    Such a gap is no wider than chance makes them at that density, so it is no hole in the shape.
    """
    rows, indices, distances = neighbours
    radius = distances[:, -1]
    mutual = distances <= radius[indices]

    def widest_gaps(block: Tensor) -> tuple[Tensor, Tensor]:
        """For the rows at `block`: each one's widest gap, and the neighbour across it."""
        offsets = rows[indices[block]] - rows[block, None]
        products = offsets @ offsets.mT  # [block, k, k]
        norms = products.diagonal(dim1=1, dim2=2)
        # From the midpoint of offset a, the row and its neighbours b lie at |a|^2 / 4 + (0, |b|^2 - a.b).
        clearance = norms / 4 + (norms[:, None] - products).amin(2).clamp(max=0)
        width, best = (clearance * mutual[block]).max(1)
        return width, indices[block, best]

    blocks = row_blocks(torch.arange(len(rows), device=rows.device), indices.shape[1] * rows.shape[1])
    widths, across = join_blocks(map(widest_gaps, blocks), len(rows))
    width, widest = widths.topk(len(rows) // 2)
    widest = widest[width > 0]
    return (rows[widest] + rows[across[widest]]) / 2, widest
