"""Repeated rows, which would fill each other's neighbourhoods and pass for a denser sample than there is."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, row_blocks

Integers = NDArray[np.int64]

# Rows are copies if they fall in the same box of this size, along a few random directions. The size is a
# share of the data's radius, and far below that of any chart.
_GRID = 1e-4
_DIRECTIONS = 4
LEAST_DISTINCT_ROWS = 20  # fewer are points, and have no shape between them
# A row that is repeated this often, and this much more than a typical one, is a cluster in its own right,
# like the activations of a model's first token.
_CLUSTER_COPIES = 10
_CLUSTER_EXCESS = 5
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples spread evenly, over any regular pattern of rows


def label_copies(rows: Tensor) -> Integers:
    """A label [n] for each of `rows` [n, D], from 0 up. Copies share theirs. The rows' rms radius is 1."""
    directions = torch.from_numpy(np.random.default_rng(0).normal(size=(rows.shape[1], _DIRECTIONS)))
    places = (rows @ directions.to(rows) / _GRID).round().cpu().numpy()
    return np.unique(places, axis=0, return_inverse=True)[1].ravel()


def without_copies(labels: Integers) -> Integers:
    """The positions of the first row with each label, and of all the rows of a cluster of copies.

    If very few rows differ, all are kept.
    """
    _, first, inverse, copies = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    if len(first) < LEAST_DISTINCT_ROWS:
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
        """[n] bool. A row's position in the data decides if it is kept, so every pass keeps the same ones."""
        if not len(self._keys):
            return torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        keys = _keys(rows)
        nearest = torch.searchsorted(self._keys, keys).clamp(max=len(self._keys) - 1)
        draws = torch.from_numpy(positions * _GOLDEN_RATIO % 1).to(rows.device)
        return torch.logical_or(self._keys[nearest] != keys, draws < self._shares[nearest])


def _keys(rows: Tensor) -> Tensor:
    """A hash of each float32 row's bits."""
    factors = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=rows.shape[1]) | 1).to(
        rows.device
    )
    blocks = (block.contiguous().view(torch.int32) for block in row_blocks(rows, rows.shape[1]))
    return join_blocks(([(bits * factors).sum(1)] for bits in blocks), len(rows))[0]
