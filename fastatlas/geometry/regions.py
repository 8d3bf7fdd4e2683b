"""Regions: groups of rows that lie far apart for their size. One gate can cover each at its own scale."""

from collections.abc import Sequence

import torch
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, row_blocks
from fastatlas.geometry.kmeans import Cover
from fastatlas.geometry.neighbours import Neighbours

_LINKS = 8  # neighbours that keep a row in their region: so few that the smallest cluster has only its own
_FAR = 2  # two regions' means are more than this times the sum of their radii apart
_LEAST_RADIUS = 1e-3  # of the data's radius: about what float32 distances resolve
_LEAD = 100  # of a region's own logits over those of all the others
_LARGEST_LOGIT = 1e5  # which float32 still holds to a hundredth
_LARGEST_TEMPERATURE = 1e6  # stands for the infinite one of a cover with one chart


def split_into_regions(rows: Tensor, sample: Neighbours, is_inlier: Tensor) -> list[Tensor]:
    """Split `rows` [N, D] where the graph of a `sample` of them is split, and the parts lie far apart.

    `is_inlier` flags the sample's rows that count. Each region keeps the order of its rows.
    """
    chosen = is_inlier.cpu().numpy()
    inliers = sample.rows[is_inlier]
    links = sample.nearest(_LINKS).edges()[chosen][:, chosen]
    n_regions, labels = csgraph.connected_components(links, directed=False)
    while True:
        means, radii, apart = _balls([inliers[torch.from_numpy(labels == label)] for label in range(n_regions)])
        are_close = apart <= _FAR * (radii[:, None] + radii)
        n_merged, merged = csgraph.connected_components(are_close.cpu().numpy())
        if n_merged == n_regions:
            break
        n_regions, labels = n_merged, merged[labels]

    if n_regions == 1:
        return [rows]
    blocks = row_blocks(rows, max(rows.shape[1], n_regions))
    nearest_balls = ([(torch.cdist(block.double(), means) - radii).argmin(1)] for block in blocks)
    [regions] = join_blocks(nearest_balls, len(rows))
    return [rows[regions == region] for region in regions.unique()]


def _balls(regions: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The float64 means [p, D] and radii [p] of balls that hold the regions, and their distances [p, p]."""
    means = torch.stack([rows.double().mean(0) for rows in regions])
    radii = [(rows - mean).norm(dim=1).max() for rows, mean in zip(regions, means, strict=True)]
    return means, torch.stack(radii).clamp(min=_LEAST_RADIUS), torch.cdist(means, means)


def join_covers(covers: Sequence[Cover], regions: Sequence[Tensor]) -> Cover:
    """A gate that acts on the rows of each region as that region's own float64 cover does.

    Apart from a term that they share, a cover's logits are affine in the row. So adding
    sharpness * (radius^2 - |row - mean|^2) changes nothing within a region. Between regions, it hands the rows
    of each ball to its own charts.
    """
    if len(covers) == 1:
        return covers[0]._replace(temperature=min(covers[0].temperature, _LARGEST_TEMPERATURE))
    means, radii, apart = _balls(regions)
    temperatures = means.new_tensor([cover.temperature for cover in covers])
    # [i, j]: the most that the logits of j's charts reach on i's rows, and the least that j's new term takes off.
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
        offsets.append(own_offsets + sharpness * radius**2 + (stretch - 1) * squared_norms / cover.temperature)
    return Cover(torch.cat(centres), 1 / sharpness, torch.cat(offsets))
