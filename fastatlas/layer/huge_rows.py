"""Telling the few rows that are far larger than the rest, such as a language model's first tokens.

A row is huge if it lies far outside the ball that holds most rows. All others are ordinary.
Huge rows that lie close together, or along a shape that charts can follow, form a far cluster. That is real
data. The other huge rows are scattered.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas._torch import median, without_autocast, without_tf32
from fastatlas.geometry import row_blocks

# The share of the rows that the ball holds. So at most a tenth of them can be huge.
_BALL_SHARE = 0.9
# A huge row is this many of the ball's radii from its centre. Less would cut off the tail of ordinary data.
_HUGE_RADII = 5
# The most rows from which a median is taken or clusters are found. More would cost time and change little.
_ROWS_EXAMINED = 2048
# Two huge rows are neighbours if they are closer than this share of their distance from the centre.
# More lets chains of scattered rows join a cluster. Less breaks up a wide cluster.
_NEIGHBOUR_SHARE = 0.3
_NARROW_RADII = 3  # a group is wide if its radius is more than this many of the ball's

# Scattered rows also fall into groups, by chance. The limits below tell those from real clusters.
# Laxer ones give scattered rows charts that the ordinary rows then lack. Stricter ones lose clusters.
# A group's tightness is its distance from the centre over its own radius.
_LEAST_ROWS = 4
_LEAST_TIGHTNESS = 3
_CERTAIN_TIGHTNESS = 50
_LEAST_ROWS_TIMES_TIGHTNESS_IF_WIDE = 64
# Shares of all rows. Ordinary rows that were scaled up form a shape around the centre, so that needs more.
_LEAST_SHARE_IF_WIDE = 0.002
_LEAST_SHARE_AROUND_CENTRE = 0.02
# A shape is judged on some neighbourhoods. Each is made of one row's nearest neighbours.
_N_NEIGHBOURHOODS = 32
_LEAST_NEIGHBOURS_PER_AXIS = 8
# A neighbourhood's share of the group. A smaller one would show only its noise, and a larger one its bends.
_NEIGHBOURHOOD_SHARE = 1 / 8
_MOST_UNEXPLAINED = 0.15  # of a neighbourhood's variance, by a flat chart


class Extent(NamedTuple):
    """Where the ordinary rows and the far clusters of some data lie."""

    centre: Tensor  # [D], the median of each column
    radius: Tensor  # [], of the ball around `centre` that holds most rows
    cluster_centres: Tensor  # [c, D], the cluster with the most rows first
    cluster_radii: Tensor  # [c], within which a huge row belongs to the cluster

    def is_huge(self, rows: Tensor) -> Tensor:
        """Flags [N] for `rows` [N, D]."""
        return _distances(rows, self.centre) > _HUGE_RADII * self.radius

    def cluster_of(self, huge_rows: Tensor) -> Tensor:
        """The cluster [n] of each of `huge_rows` [n, D], or -1 if it is scattered."""
        if not len(self.cluster_centres):
            return torch.full((len(huge_rows),), -1, device=huge_rows.device)
        distances = torch.stack([_distances(huge_rows, centre) for centre in self.cluster_centres], dim=1)
        # Measured in each cluster's own radius, since a small one may lie within a large one.
        least, nearest = (distances / self.cluster_radii).min(1)
        return torch.where(least <= 1, nearest, -1)

    def is_in_narrow_cluster(self, huge_rows: Tensor) -> Tensor:
        """Flags [n] for those of `huge_rows` [n, D] that are in a cluster which is not wide."""
        cluster_of = self.cluster_of(huge_rows)
        flags = torch.zeros_like(cluster_of, dtype=torch.bool)
        for index in range(len(self.cluster_centres)):
            members = cluster_of == index
            flags[members] = rms_radius(huge_rows[members]) <= _NARROW_RADII * self.radius
        return flags

    def ordinary_rows(self, rows: Tensor) -> Tensor:
        """Those of `rows` [N, D] that are not huge. If none is huge, they are not copied."""
        is_huge = self.is_huge(rows)
        return rows[~is_huge] if is_huge.any() else rows

    def scattered_rows(self, rows: Tensor) -> Tensor:
        """Those of `rows` [N, D] that are huge and in no cluster."""
        huge_rows = rows[self.is_huge(rows)]
        return huge_rows[self.cluster_of(huge_rows) < 0]

    def loss_weights(self, rows: Tensor) -> Tensor:
        """A weight [N] for the loss of each of `rows` [N, D].

        An ordinary row has 1 and a scattered row 0. A row of a far cluster counts as if it had been scaled
        down to the ball's radius. Its own charts still learn at the full rate, since Adam scales their steps.
        """
        distances = _distances(rows, self.centre)
        is_huge = distances > _HUGE_RADII * self.radius
        is_clustered = self.cluster_of(rows[is_huge]) >= 0
        weights = torch.ones_like(distances)
        weights[is_huge] = (self.radius / distances[is_huge]).square() * is_clustered
        return weights


def find_ball(rows: Tensor) -> Extent:
    """The extent of `rows` [N, D] without its clusters, which is enough to tell the huge rows."""
    centre = median(_some_of(rows), 0)
    radius = _distances(rows, centre).cpu().kthvalue(int(_BALL_SHARE * len(rows)) + 1).values.to(rows.device)
    if radius == 0:  # most rows are one repeated row, which gives no size to compare the others with
        radius = torch.full_like(radius, torch.inf)
    return Extent(centre, radius, rows.new_empty(0, rows.shape[1]), rows.new_empty(0))


def find_extent(rows: Tensor, chart_dim: int) -> Extent:
    """The extent of `rows` [N, D], with N at least 1, for a layer whose charts have `chart_dim` axes."""
    extent = find_ball(rows)
    centre, is_huge = extent.centre, extent.is_huge(rows)
    huge_rows = _some_of(rows[is_huge])
    huge_share = int(is_huge.sum()) / len(rows)

    clusters = []
    for group in _groups_of_neighbours(huge_rows, centre):
        share_of_huge = len(group) / len(huge_rows)
        share = huge_share * share_of_huge
        if _is_compact(group, share, share_of_huge, extent) or _is_shape(group, share, centre, chart_dim):
            clusters.append(group)
    if not clusters:
        return extent
    centres = [cluster.mean(0) for cluster in clusters]
    radii = [
        _distances(cluster, own_centre).max() + _NEIGHBOUR_SHARE * (own_centre - centre).norm()
        for cluster, own_centre in zip(clusters, centres, strict=True)
    ]
    return extent._replace(cluster_centres=torch.stack(centres), cluster_radii=torch.stack(radii))


def rms_radius(rows: Tensor) -> Tensor:
    """The root mean square distance of `rows` [N, D] from their mean."""
    return _distances(rows, rows.mean(0)).square().mean().sqrt()


def _distances(rows: Tensor, point: Tensor) -> Tensor:
    distances = rows.new_empty(len(rows))
    start = 0
    for block in row_blocks(rows, rows.shape[1]):
        distances[start : start + len(block)] = torch.linalg.vector_norm(block - point, dim=1)
        start += len(block)
    return distances


def _some_of(rows: Tensor) -> Tensor:
    """A bounded, random choice of `rows`. Evenly spaced rows could all be a sequence's first tokens."""
    if len(rows) <= _ROWS_EXAMINED:
        return rows
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    return rows[order[:_ROWS_EXAMINED].to(rows.device)]


def _groups_of_neighbours(huge_rows: Tensor, centre: Tensor) -> list[Tensor]:
    """The rows of each group that chains of neighbours connect, the largest group first."""
    if len(huge_rows) < _LEAST_ROWS:
        return []
    offsets = huge_rows - centre
    lengths = offsets.norm(dim=1)
    with without_autocast(offsets.device), without_tf32():
        gaps = torch.cdist(offsets, offsets)
    are_neighbours = (gaps <= _NEIGHBOUR_SHARE * torch.minimum(lengths, lengths[:, None])).cpu()

    groups = []
    is_free = torch.ones(len(huge_rows), dtype=torch.bool, device="cpu")
    for first in (are_neighbours.sum(1) > 1).nonzero()[:, 0].tolist():
        if not is_free[first]:
            continue
        members = torch.zeros_like(is_free)
        newest = are_neighbours[first]
        while newest.any():
            members |= newest
            newest = are_neighbours[newest].any(0) & ~members
        is_free &= ~members
        groups.append(huge_rows[members.to(huge_rows.device)])
    return sorted(groups, key=len, reverse=True)


def _tightness(group: Tensor, centre: Tensor) -> float:
    return float((group.mean(0) - centre).norm() / rms_radius(group))


def _is_compact(group: Tensor, share: float, share_of_huge: float, extent: Extent) -> bool:
    """Whether a `group` of huge rows lies closer together than chance would put it.

    It stands for `share` of all rows, and for `share_of_huge` of the huge ones.
    """
    tightness = _tightness(group, extent.centre)
    if len(group) < _LEAST_ROWS or tightness < _LEAST_TIGHTNESS:
        return False
    if rms_radius(group) <= _NARROW_RADII * extent.radius or tightness >= _CERTAIN_TIGHTNESS:
        return True
    # Chance makes many small groups, and not one that holds most of the huge rows.
    is_large = share >= _LEAST_SHARE_IF_WIDE or share_of_huge > 1 / 2
    return is_large and len(group) * tightness >= _LEAST_ROWS_TIMES_TIGHTNESS_IF_WIDE


def _is_shape(group: Tensor, share: float, centre: Tensor, chart_dim: int) -> bool:
    """Whether flat charts fit a `group` of huge rows, which stands for `share` of all rows."""
    least_share = _LEAST_SHARE_IF_WIDE if _tightness(group, centre) > 1 else _LEAST_SHARE_AROUND_CENTRE
    n_neighbours = max(_LEAST_NEIGHBOURS_PER_AXIS * (chart_dim + 1), int(_NEIGHBOURHOOD_SHARE * len(group)))
    if share < least_share or len(group) < 2 * n_neighbours:
        return False

    group = group - group.mean(0)
    unexplained_shares = []
    for row in group[:: -(-len(group) // _N_NEIGHBOURHOODS)]:
        neighbours = group[_distances(group, row).topk(n_neighbours, largest=False).indices]
        variances = torch.linalg.svdvals((neighbours - neighbours.mean(0)).cpu()).square()
        unexplained_shares.append(variances[chart_dim:].sum() / variances.sum())
    return bool(torch.stack(unexplained_shares).nanmedian() <= _MOST_UNEXPLAINED)
