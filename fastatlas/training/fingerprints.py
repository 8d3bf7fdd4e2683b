"""What a saved run is known by: the layer that it started from, and its data."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas._folders import checksum
from fastatlas.layer import AtlasAutoencoder

_UNTOUCHED = "untouched"
# Rows are dealt out to this many sums. More notice a smaller change, and make the checkpoint larger.
_N_SUMS = 1024
_N_DIRECTIONS = 4
# How much of their size rows may differ by and count as the same. Rows that are computed anew can round
# differently, and a model's activations do so by far more, in 16 bits or on another GPU.
ROUNDING_TOLERANCE = 1e-4
MODEL_TOLERANCE = 0.05


class DataFingerprint:
    """A few numbers that change if any row changes or moves, by more than `tolerance` of its size.

    A checksum would not allow for rounding. The result does not depend on how the rows are batched.
    """

    def __init__(self, dim: int) -> None:
        self.n_rows = 0
        self.tolerance = ROUNDING_TOLERANCE
        # Each line has the sums of some rows' projections, and last the sum of their squared lengths.
        self.sums = torch.zeros(_N_SUMS, _N_DIRECTIONS + 1, dtype=torch.float64, device="cpu")
        self._directions = _irregular(0, dim * _N_DIRECTIONS).view(dim, _N_DIRECTIONS)

    def add(self, rows: Tensor) -> None:
        """Add the data's next `rows` [n, D]."""
        rows = rows.cpu().double()
        start, end = self.n_rows, self.n_rows + len(rows)
        projections = rows @ self._directions * _irregular(start, end)[:, None]
        squared_lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square()
        lines = torch.arange(start, end, device="cpu") % _N_SUMS
        self.sums.index_add_(0, lines, torch.cat([projections, squared_lengths], dim=1))
        self.n_rows = end

    def matches(self, n_rows: int, sums: Tensor) -> bool:
        """Whether these saved attributes came from the same rows."""
        gaps = (self.sums - sums)[:, :-1].norm(dim=1)
        sizes = sums[:, -1].sqrt()
        return n_rows == self.n_rows and bool((gaps <= self.tolerance * sizes).all())


def _irregular(start: int, end: int) -> Tensor:
    """Part of a fixed series of factors, of size 0.25 to 0.75. A library's random numbers may change."""
    index = torch.arange(start, end, dtype=torch.float64, device="cpu")
    wave = (index * (index % 997)).cos()
    return (0.25 + wave.abs() / 2).copysign(wave)


def weights_checksum(layer: AtlasAutoencoder) -> str:
    return _checksum({**dict(layer.named_parameters()), "shift": layer.shift, "scale": layer.scale})


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    return checksum({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def start_of(layer: AtlasAutoencoder) -> str:
    """What identifies `layer` as the start of a run. Untouched layers are alike, however they were drawn."""
    if not layer._is_untouched():
        return weights_checksum(layer)
    frozen = {name: weight for name, weight in layer.named_parameters() if not weight.requires_grad}
    return f"{_UNTOUCHED} {_checksum(frozen)}"


def is_untouched(start: str | None) -> bool:
    return start is not None and start.startswith(_UNTOUCHED)


class _Stop(NamedTuple):
    run_id: str
    weights: str


# A layer whose run was interrupted is ahead of the checkpoint, so only this shows where its weights are from.
_STOPS: "weakref.WeakKeyDictionary[AtlasAutoencoder, _Stop]" = weakref.WeakKeyDictionary()


def note_stop(layer: AtlasAutoencoder, run_id: str) -> None:
    _STOPS[layer] = _Stop(run_id, weights_checksum(layer))


def is_as_it_stopped(layer: AtlasAutoencoder, run_id: str) -> bool:
    """Whether this run was the last to change this very object."""
    return _STOPS.get(layer) == _Stop(run_id, weights_checksum(layer))
