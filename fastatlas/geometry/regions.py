"""Regions: groups of rows that the neighbour graph does not join, and one gate that covers them all.

Each region's shape is read alone, so a small one is seen as sharply as a large one.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas.geometry.blocks import nearest
from fastatlas.geometry.kmeans import Cover, usual_temperature
from fastatlas.geometry.neighbours import NEIGHBOURS, Neighbours

Labels = NDArray[np.int32]
T = TypeVar("T")

_CLUSTER_NEIGHBOURS = 8  # so few that the rows of the smallest cluster have only each other
MANY_NEIGHBOURS = 2 * NEIGHBOURS  # so many that they bridge any gap that chance leaves
_FAR = 2  # groups are far apart if their means are farther than this times the sum of their radii
_LEAST_RADIUS = 1e-3  # of the data's radius: about what float32 distances resolve
_LEAD = 100  # of a group's own logits over those of all the others
_LARGEST_LOGIT = 1e5  # which float32 still holds to a hundredth
_LARGEST_TEMPERATURE = 1e6  # stands for the infinite one of a cover with one chart


class Regions(NamedTuple):
    """The rows of each region, and whether some regions are so close that a few more neighbours join them."""

    rows: list[Tensor]
    nearly_touch: bool


def split_into_regions(rows: Tensor, sample: Neighbours, is_inlier: Tensor) -> Regions:
    """Split `rows` [N, D] where the graph of a `sample` of them is split. Each region keeps their order.

    The sample has `MANY_NEIGHBOURS` for each row, and `is_inlier` flags those of its rows that count.
    """
    inliers, chosen = sample.rows[is_inlier], is_inlier.cpu().numpy()

    def components(n_neighbours: int) -> Labels:
        edges = sample.nearest(n_neighbours).edges()[chosen][:, chosen]
        return csgraph.connected_components(edges, directed=False)[1]

    # Random rows leave gaps that few neighbours do not bridge. So such a gap counts only if it is very wide,
    # or if the rows are evenly spaced.
    fine = components(_CLUSTER_NEIGHBOURS)
    far = _far_groups([inliers[torch.from_numpy(fine == label)] for label in range(fine.max() + 1)])[fine]

    def split_by(n_neighbours: int) -> Labels:
        pairs = np.c_[far, components(n_neighbours)]
        return np.unique(pairs, axis=0, return_inverse=True)[1].ravel().astype(np.int32)

    labels = fine if sample.is_evenly_spaced() else split_by(NEIGHBOURS)
    if not labels.any():
        return Regions([rows], nearly_touch=False)
    regions = torch.from_numpy(labels).to(rows.device)[nearest(rows, inliers, 1)[1][:, 0]]
    nearly_touch = bool(labels.max() > split_by(MANY_NEIGHBOURS).max())
    return Regions([rows[regions == region] for region in regions.unique()], nearly_touch)


def _far_groups(regions: Sequence[Tensor]) -> Labels:
    """A label for each of the `regions`, which it shares with those that are not far from it."""
    labels = np.arange(len(regions), dtype=np.int32)
    while True:
        _, radii, apart = _balls([torch.cat(group) for group in _grouped(regions, labels)])
        are_close = apart <= _FAR * (radii[:, None] + radii)
        n_groups, merged = csgraph.connected_components(are_close.cpu().numpy())
        if n_groups == len(radii):
            return labels
        labels = merged[labels]


def _grouped(items: Sequence[T], labels: Labels) -> list[list[T]]:
    return [list(itertools.compress(items, labels == label)) for label in range(labels.max() + 1)]


def _balls(regions: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The float64 means [p, D] and radii [p] of balls that hold the regions, and their distances [p, p]."""
    means = torch.stack([rows.double().mean(0) for rows in regions])
    radii = [(rows - mean).norm(dim=1).max() for rows, mean in zip(regions, means, strict=True)]
    return means, torch.stack(radii).clamp(min=_LEAST_RADIUS), torch.cdist(means, means)


def join_covers(covers: Sequence[Cover], regions: Sequence[Tensor]) -> Cover:
    """One gate with the charts of all the float64 `covers`, one for each of the `regions`.

    Regions that are near each other share a temperature. Those that are far apart keep their own.
    """
    labels = _far_groups(regions)
    shared = [_at_one_temperature(group) for group in _grouped(covers, labels)]
    return _join_far_covers(shared, [torch.cat(group) for group in _grouped(regions, labels)])


def _at_one_temperature(covers: Sequence[Cover]) -> Cover:
    finite = [cover.temperature for cover in covers if math.isfinite(cover.temperature)]
    centres = torch.cat([cover.centres for cover in covers])
    temperature = statistics.median(finite) if finite else usual_temperature(centres, centres)
    offsets = [
        centres.new_zeros(len(cover.centres)) if cover.offsets is None else cover.offsets.to(centres)
        for cover in covers
    ]
    return Cover(centres, temperature, torch.cat(offsets)) if len(covers) > 1 else covers[0]


def _join_far_covers(covers: Sequence[Cover], regions: Sequence[Tensor]) -> Cover:
    """A gate that acts on the rows of each of the far `regions` as that region's own cover does.

    Apart from a term that they share, a cover's logits are affine in the row. So adding
    sharpness * (radius^2 - |row - mean|^2) changes nothing within a region. Between regions, it hands the
    rows of each ball to its own charts.
    """
    if len(covers) == 1:
        return covers[0]._replace(temperature=min(covers[0].temperature, _LARGEST_TEMPERATURE))
    means, radii, apart = _balls(regions)
    temperatures = means.new_tensor([cover.temperature for cover in covers])
    # [i, j]: the most that j's logits reach on i's rows, and the least that j's new term takes off there.
    foreign_logits = 2 * (apart + radii[:, None]) * radii / temperatures
    penalties = ((apart - radii[:, None]).square() - radii.square()).fill_diagonal_(torch.inf)
    needed = 2 * float(((foreign_logits + _LEAD) / penalties).max())
    # More than is needed keeps the centres near their rows, and new rows with the nearest region.
    sharpness = max(needed, min(float(1 / temperatures.min()), _LARGEST_LOGIT / float(apart.max()) ** 2))

    centres, offsets = [], []
    for cover, mean, radius in zip(covers, means, radii, strict=True):
        stretch = 1 / (sharpness * cover.temperature)
        squared_norms = (cover.centres - mean).square().sum(1)
        own_offsets = 0 if cover.offsets is None else cover.offsets
        centres.append(mean + stretch * (cover.centres - mean))
        offsets.append(
            own_offsets + sharpness * radius**2 + (stretch - 1) * squared_norms / cover.temperature
        )
    return Cover(torch.cat(centres), 1 / sharpness, torch.cat(offsets))
