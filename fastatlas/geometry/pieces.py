"""Parts of the data that lie far apart, and one gate that covers each at its own scale."""

from collections.abc import Sequence

import torch
from scipy.sparse import csgraph
from torch import Tensor

from fastatlas.geometry.kmeans import Cover
from fastatlas.geometry.neighbours import Neighbours

_LINKS = 8  # of each row: so few that the smallest cluster keeps them to itself
_APART = 2  # times the sum of their radii, between the middles of two pieces
_LEAST_RADIUS = 1e-3  # of the data's: about what float32 distances resolve
_LEAD = 100  # of a piece's own logits over all others'
_LARGEST_LOGIT = 1e5  # which float32 still holds to a hundredth


def far_pieces(neighbours: Neighbours, kept: Tensor) -> list[Tensor]:
    """The `kept` [n] rows, split where the graph is and the parts lie far apart for their size."""
    chosen = kept.cpu().numpy()
    rows = neighbours.rows[kept]
    links = Neighbours(neighbours.rows, neighbours.indices[:, :_LINKS], neighbours.distances[:, :_LINKS])
    labels = csgraph.connected_components(links.graph()[chosen][:, chosen])[1]
    while True:
        pieces = [rows[torch.from_numpy(labels == label)] for label in range(labels.max() + 1)]
        _, radii, apart = _balls(pieces)
        close = apart <= _APART * (radii[:, None] + radii)
        count, merged = csgraph.connected_components(close.cpu().numpy())
        if count == len(pieces):
            return pieces
        labels = merged[labels]


def _balls(pieces: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The float64 middles [p, D] and radii [p] of balls that hold the pieces, and their distances [p, p]."""
    middles = torch.stack([piece.double().mean(0) for piece in pieces])
    radii = [(piece - middle).norm(dim=1).max() for piece, middle in zip(pieces, middles, strict=True)]
    return middles, torch.stack(radii).clamp(min=_LEAST_RADIUS), torch.cdist(middles, middles)


def join(covers: Sequence[Cover], pieces: Sequence[Tensor]) -> Cover:
    """A gate that acts on each of the far `pieces` as its own float64 cover does, at its own temperature.

    Less a term that they share, a cover's logits are affine in the row. Adding sharpness * (radius^2 -
    |row - middle|^2) changes nothing within a piece, and hands each ball's rows to its own charts.
    """
    if len(covers) == 1:
        return covers[0]._replace(temperature=min(covers[0].temperature, 1e6))  # a speck's is infinite
    middles, radii, apart = _balls(pieces)
    temperatures = middles.new_tensor([cover.temperature for cover in covers])
    claims = 2 * (apart + radii[:, None]) * radii / temperatures  # [i, j]: of j's charts, on i's rows
    gaps = ((apart - radii[:, None]).square() - radii.square()).fill_diagonal_(torch.inf)
    needed = 2 * float(((claims + _LEAD) / gaps).max())
    # More than is needed keeps the centres near their cells, and new rows with the nearest piece.
    sharpness = max(needed, min(float(1 / temperatures.min()), _LARGEST_LOGIT / float(apart.max()) ** 2))
    centres, offsets = [], []
    for (own, temperature, _), middle, radius in zip(covers, middles, radii, strict=True):
        stretch = 1 / (sharpness * temperature)
        centres.append(middle + stretch * (own - middle))
        offsets.append(sharpness * radius**2 + (stretch - 1) * (own - middle).square().sum(1) / temperature)
    return Cover(torch.cat(centres), 1 / sharpness, torch.cat(offsets))
