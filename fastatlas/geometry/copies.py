"""Repeated rows, which would fill each other's neighbourhoods and pass for a denser sample than there is."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, row_blocks

Integers = NDArray[np.int64]

_GRID = 1e-4  # of the data's radius, and far finer than any cell
_DIRECTIONS = 4
# A row that is repeated this often, and this much more than a typical one, is a cluster in its own right,
# like the activations of a model's first token.
_CLUSTER_COPIES = 10
_CLUSTER_EXCESS = 5
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples spread evenly, over any regular pattern of rows


def label_copies(rows: Tensor) -> Integers:
    """[n], from 0 up, and equal for those of `rows` [n, D], in the frame, that are all but equal."""
    directions = torch.from_numpy(np.random.default_rng(0).normal(size=(rows.shape[1], _DIRECTIONS)))
    places = (rows @ directions.to(rows) / _GRID).round().cpu().numpy()
    return np.unique(places, axis=0, return_inverse=True)[1].ravel()


def without_copies(labels: Integers, least: int) -> Integers:
    """The positions of each label's first row and of all a cluster's. Every one, if under `least` differ."""
    _, first, inverse, copies = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    if len(first) < least:
        return np.arange(len(labels))
    kept = copies[inverse] >= max(_CLUSTER_COPIES, _CLUSTER_EXCESS * float(np.median(copies)))
    kept[first] = True
    return np.flatnonzero(kept)


class Thinning:
    """Where most rows are copies of a few, as padding or a sensor at rest makes them, drops most of those.

    Otherwise they would take up every sample, and leave the rest of the shape's charts too light to count.
    """

    def __init__(self, sample: Tensor, least: int) -> None:
        keys, copies = _keys(sample).unique(return_counts=True)
        most = max(_CLUSTER_EXCESS * max(int(copies.median()), _CLUSTER_COPIES), len(keys) // 10, least)
        heavy = copies > most
        heavy &= copies[heavy].sum() > len(sample) / 2
        self._keys, self._shares = keys[heavy], most / copies[heavy]

    def keeps(self, rows: Tensor, positions: Integers) -> Tensor:
        """[n] bool. A row's position in the data draws its lot, so every pass keeps the same ones."""
        if not len(self._keys):
            return torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        keys = _keys(rows)
        nearest = torch.searchsorted(self._keys, keys).clamp(max=len(self._keys) - 1)
        lots = torch.from_numpy(positions * _GOLDEN_RATIO % 1).to(rows.device)
        return torch.logical_or(self._keys[nearest] != keys, lots < self._shares[nearest])


def _keys(rows: Tensor) -> Tensor:
    """A hash of each float32 row's bits."""
    factors = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=rows.shape[1]) | 1).to(
        rows.device
    )
    blocks = (block.contiguous().view(torch.int32) for block in row_blocks(rows, rows.shape[1]))
    return join_blocks(([(bits * factors).sum(1)] for bits in blocks), len(rows))[0]
