"""Repeated rows, which would fill each other's neighbourhoods and pass for a denser sample than there is."""

import numpy as np
import torch
from torch import Tensor

from fastatlas.topology.persistence import Integers

_GRID = 1e-4  # of the data's radius, and far finer than any cell
_DIRECTIONS = 4
# A row that is repeated this often, and this much more than a typical one, is a cluster in its own right,
# like the activations of a model's first token.
_CLUSTER_COPIES = 10
_CLUSTER_EXCESS = 5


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
