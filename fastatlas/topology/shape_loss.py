"""A loss that trains a batch of rows towards given numbers of pieces and loops.

Join every two points that are closer than some distance, and fill in the triangles. As that distance grows,
pieces merge, and loops are born and later filled in. This is the Vietoris-Rips filtration. Each such event
happens at the length of one edge, so a loss on those lengths has a gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_matrix
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import at_least_float32, without_autocast, without_tf32
from fastatlas.topology._gudhi import SimplexTree, reduce_graph
from fastatlas.topology.persistence import FIELD
from fastatlas.topology.summary import cluster_means, standardized

# How many clusters stand for a batch. More see smaller gaps and holes, but each mean is noisier.
_CLUSTERS_PER_PIECE_OR_LOOP = 8
_MOST_CLUSTERS = 128  # the barcode of more would take too long for each training step
_MOST_PIECES_AND_LOOPS = _MOST_CLUSTERS // _CLUSTERS_PER_PIECE_OR_LOOP  # together

# What sampling alone leaves, as multiples of the clusters' spacing. It costs nothing.
# Less moves the rows together for longer, and more leaves wider gaps and holes.
_FREE_GAP = 1.5
_FREE_LOOP = 0.4

# The width that one wanted gap or loop is trained to, in rms radii. Several share it, by a square root.
# More makes them clearer and distorts the rows more. The most that can be had is 1.41 and 1.73.
_WANTED_GAP = 1.0
_WANTED_LOOP = 1.5

_COLLAPSED = 10.0  # the loss of rows that are all the same: more than an ordinary wrong shape costs


class _Barcode(NamedTuple):
    """The lengths of the edges at which the shape of some points changes."""

    gaps: Tensor  # [n_points - 1]: two pieces merge. The widest gap is first.
    births: Tensor  # [n_loops]: a loop closes. The loop that lasts longest is first.
    deaths: Tensor  # [n_loops]: that loop is filled in.


class ShapeLoss(nn.Module):
    """A loss that trains a network's activations to form b0 connected pieces with b1 loops.

    It widens the gaps and loops that you ask for, and narrows all others. The rows' scale, place and rotation
    do not matter. It has no parameters and no state.

    Add it to a loss that keeps the rows informative, such as a reconstruction error. A weight of 0.1 suits a
    main loss that starts near 1. It closes a gap or a hole more easily than it opens one. Rows that have no
    loop at any distance, as on a straight line, get no gradient towards one.

    It computes on the CPU and waits for the rows' device, so keep it outside compiled code and CUDA graphs.
    Under DDP, each rank shapes its own batch.

    Args:
        betti: the pair (b0, b1). b0 is at least 1, and b0 + b1 is at most 16.
        n_clusters: the loss sees a batch as the means of this many k-means clusters, at most 128. Gaps and
            holes that are narrower than the clusters' spacing remain. More clusters close narrower ones, but
            need more rows and time. It is raised to 8 for each piece and each loop.

    Example:
        >>> angles = torch.linspace(0, 2 * torch.pi, 256)
        >>> ring = torch.stack([angles.cos(), angles.sin()], dim=1)
        >>> one_loop = fastatlas.ShapeLoss((1, 1))
        >>> float(one_loop(ring))
        0.0
    """

    def __init__(self, betti: Sequence[int], *, n_clusters: int = 32) -> None:
        super().__init__()
        self.betti = _checked_betti(betti)
        _checks.positive_int("n_clusters", n_clusters)
        if n_clusters > _MOST_CLUSTERS:
            raise ValueError(f"n_clusters must be at most {_MOST_CLUSTERS}, got {n_clusters}")
        self.n_clusters = max(n_clusters, _CLUSTERS_PER_PIECE_OR_LOOP * sum(self.betti))

    def extra_repr(self) -> str:
        return f"betti={self.betti}, n_clusters={self.n_clusters}"

    def forward(self, z: Tensor) -> Tensor:
        """Measure how far a batch is from the shape.

        Args:
            z: the rows, `[..., D]`. All leading dimensions together form one batch. Give 128 rows or more,
                from all over the data, and leave padding out.

        Returns:
            A scalar on z's device, in at least float32. It is 0 if the rows clearly have the shape.

        Raises:
            ValueError: if z is empty, or holds NaN or infinity.

        Example:
            >>> angles = torch.linspace(0, 2 * torch.pi, 256)
            >>> ring = torch.stack([angles.cos(), angles.sin()], dim=1)
            >>> no_loop = fastatlas.ShapeLoss((1, 0))
            >>> bool(no_loop(ring) > 1)
            True
        """
        rows = _checked_rows(z)
        if (rows == rows[0]).all():
            return _COLLAPSED + (0 * rows).sum()  # with a gradient of zero, so that `backward` works

        with without_autocast(z.device), without_tf32():
            points = cluster_means(standardized(rows), min(self.n_clusters, len(rows)))
            return _cost(_barcode(points.cpu()), *self.betti).to(z.device)


def _checked_betti(betti: Sequence[int]) -> tuple[int, int]:
    try:
        n_pieces, n_loops = betti
    except (TypeError, ValueError) as error:
        raise type(error)(f"betti must be a pair (b0, b1) of pieces and loops, got {betti!r}") from None
    _checks.positive_int("betti's b0", n_pieces)
    _checks.count("betti's b1", n_loops)
    if n_pieces + n_loops > _MOST_PIECES_AND_LOOPS:
        raise ValueError(f"betti must have b0 + b1 at most {_MOST_PIECES_AND_LOOPS}, got {betti!r}")
    return int(n_pieces), int(n_loops)


def _checked_rows(z: Tensor) -> Tensor:
    _checks.floats("z", z)
    if z.ndim < 2 or z.numel() == 0:
        raise ValueError(f"z must have a non-empty shape [N, D] or [..., D], got {list(z.shape)}")
    rows = at_least_float32(z).reshape(-1, z.shape[-1])
    is_finite = rows.isfinite().all(1)
    if not is_finite.all():
        raise ValueError(f"z must be finite, got NaN or infinity in row {int((~is_finite).nonzero()[0])}")
    return rows


def _barcode(points: Tensor) -> _Barcode:
    """The barcode of `points` [n, D], which are on the CPU."""
    n_points = len(points)
    lengths, order = nn.functional.pdist(points).sort(stable=True)
    starts, ends = (index[order.numpy()] for index in np.triu_indices(n_points, 1))

    # GUDHI gets each edge's rank in place of its length. Its result then says which edge each event is at.
    ranks = coo_matrix((np.arange(len(lengths), dtype=float), (starts, ends)), shape=(n_points, n_points))
    tree = SimplexTree()
    tree.insert_batch(np.arange(n_points)[None], np.full(n_points, -1.0))
    tree.insert_edges_from_coo_matrix(reduce_graph(ranks))
    tree.expansion(2)
    tree.compute_persistence(FIELD, persistence_dim_max=tree.dimension() < 2)
    pieces, loops = (
        torch.from_numpy(tree.persistence_intervals_in_dimension(k).reshape(-1, 2)) for k in (0, 1)
    )

    merges = pieces[:, 1]
    gaps = lengths[merges[merges.isfinite()].long()].sort(descending=True, stable=True).values
    births, deaths = lengths[loops.long()].T
    longest_first = (deaths - births).argsort(descending=True, stable=True)
    return _Barcode(gaps, births[longest_first], deaths[longest_first])


def _cost(barcode: _Barcode, n_pieces: int, n_loops: int) -> Tensor:
    """By how much the wanted gaps and loops are too narrow, and all others too wide."""
    gaps, births, deaths = barcode
    n_gaps = n_pieces - 1
    other_gaps = gaps[n_gaps:]
    spacing = other_gaps.sum() / max(len(other_gaps), 1)

    # The edge that closes a wanted loop spans the widest gap along it.
    unwanted_gaps = torch.cat([other_gaps, births[:n_loops]])
    unwanted_loops = (deaths - births)[n_loops:]
    return (
        _shortfall(gaps, n_gaps, _WANTED_GAP)
        + _shortfall(deaths, n_loops, _WANTED_LOOP)
        + (unwanted_gaps - _FREE_GAP * spacing).relu().sum()
        + (unwanted_loops - _FREE_LOOP * spacing).relu().sum()
    )


def _shortfall(widths: Tensor, count: int, wanted: float) -> Tensor:
    """By how much the first `count` of `widths` miss their share of `wanted`. An absent one has width 0."""
    widths = torch.cat([widths, widths.new_zeros(count)])[:count]
    return (wanted / math.sqrt(max(count, 1)) - widths).relu().sum()
