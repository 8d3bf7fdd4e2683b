"""Where the data lies, and so which rows are outliers.

Every test is relative to a row's own neighbours, so that a sparse part of the data counts like a dense one.
"""

import torch
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas._torch import median
from fastatlas.geometry.blocks import join_blocks, neighbour_blocks, squared_distances
from fastatlas.geometry.neighbours import Neighbours

# A row's radius is its distance from this neighbour. So a cluster needs about this many rows to be data.
_RADIUS_RANK = 10
# The quantile of the radii that stands for the data. So outliers may be up to about a fifth of the rows.
_BULK_QUANTILE = 0.75
# A row whose radius is this many times the bulk's lies in empty space.
_EMPTY_SPACE = 2.5
# A radius below this share of the data's own never means empty space.
_SMALL_RADIUS = 0.15
# A row whose radius is this many times its neighbours' stands off them.
_STANDING_OFF = 1.5
# The share of a neighbourhood's variance that may lie off its plane, if it is to count as flat.
_OFF_PLANE = 0.1
# The balls that hold the data are this many radii wide. More would set fewer rows aside.
_REACH = 1.25
# Rows are tested against this many balls at a time.
_BALLS_AT_A_TIME = 256


class Support:
    """A union of balls around the data's core rows. Whatever lies outside is an outlier.

    A core row is about as close to its neighbours as they are to theirs, and not far sparser than most rows.
    A sparser row is a core row too if it lies on a line or plane with its neighbours, as on a thin limb.
    """

    def __init__(self, neighbours: Neighbours) -> None:
        rows, indices, distances = neighbours
        radius = distances[:, :_RADIUS_RANK][:, -1]
        neighbours_radius = median(radius[indices], 1)

        # Outliers have the data for neighbours. A component of the graph that has only its own rows is data.
        n_components, labels = csgraph.connected_components(neighbours.edges(), directed=False)
        components = torch.from_numpy(labels).to(rows.device)
        bulks = [
            radius[components == component].quantile(_BULK_QUANTILE) for component in range(n_components)
        ]
        is_scattered = radius > (_EMPTY_SPACE * torch.stack(bulks)[components]).clamp(min=_SMALL_RADIUS)
        is_core = ~is_scattered & (radius <= _STANDING_OFF * neighbours_radius)

        # An outlier beside the data has other outliers for neighbours too, so the densest of them judge it.
        may_be_flat = ~is_core & (radius <= _EMPTY_SPACE * radius[indices].quantile(0.2, dim=1))
        with_neighbours = torch.cat([may_be_flat.nonzero(), indices[may_be_flat]], dim=1)
        for block in neighbour_blocks(with_neighbours, rows.shape[1]):
            is_core[block[:, 0]] = _is_flat(rows[block[:, 1:]] - rows[block[:, :1]])
        is_core &= ~is_scattered | (is_core[indices].float().mean(1) >= 0.5)  # or else it was flat by chance

        reach = _REACH * torch.minimum(radius, neighbours_radius)[is_core]
        self._centres = rows[is_core]
        # A gap that is common elsewhere in the data makes no outlier beside a dense part either.
        self._squared_reach = reach.clamp(min=reach.quantile(0.9)).square()

    def contains(self, rows: Tensor) -> Tensor:
        """[N] bool, for `rows` [N, D]."""
        outside = torch.arange(len(rows), device=rows.device)
        # The first few balls hold most rows, and the later ones see only the rows that are left.
        groups = self._centres.split(_BALLS_AT_A_TIME), self._squared_reach.split(_BALLS_AT_A_TIME)
        for centres, squared_reach in zip(*groups, strict=True):
            outside = outside[~_in_a_ball(rows[outside], centres, squared_reach)]
        inside = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        inside[outside] = False
        return inside


def _in_a_ball(rows: Tensor, centres: Tensor, squared_reach: Tensor) -> Tensor:
    """[N] bool: whether each of `rows` [N, D] lies in one of the balls around `centres`."""
    blocks = squared_distances(rows, centres)
    return join_blocks(([block.sub_(squared_reach).amin(1) <= 0] for block in blocks), len(rows))[0]


def _is_flat(offsets: Tensor) -> Tensor:
    """[n] bool: whether n rows lie on a plane with their neighbours, at `offsets` [n, k, D] from them."""
    plane_dim = min(2, offsets.shape[2] - 1, offsets.shape[1] // 3)  # with none to spare, anything is flat
    mean = offsets.mean(1, keepdim=True)
    _, singular_values, axes = torch.linalg.svd(offsets - mean, full_matrices=False)
    variances = singular_values.square() / offsets.shape[1]
    squared_height = mean.square().sum((1, 2)) - (mean @ axes[:, :plane_dim].mT).square().sum((1, 2))
    return torch.le(variances[:, plane_dim:].sum(1) + squared_height, _OFF_PLANE * variances.sum(1))
