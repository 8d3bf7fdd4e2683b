"""Fingerprints that identify a saved run: of the layer that it started from, and of its data."""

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
_LAST_BITS = 4e-7  # a few steps of float32, as a share of a row's length


class DataFingerprint:
    """A few numbers that change if any row changes or moves, by more than `tolerance` of its size.

    A checksum would not allow for rounding. The result does not depend on how the rows are batched.

    Attributes:
        n_rows, sums: what a checkpoint saves. Each line of `sums` adds up some rows' projections.
    """

    def __init__(self, dim: int, tolerance: float) -> None:
        self.n_rows = 0
        self.sums = torch.zeros(_N_SUMS, _N_DIRECTIONS, dtype=torch.float64, device="cpu")
        self._tolerance = tolerance
        self._directions = _irregular(0, dim * _N_DIRECTIONS).view(dim, _N_DIRECTIONS)
        self._squared_lengths = self.sums.new_zeros(_N_SUMS)  # summed over the rows of each line
        self._first_row = self.sums.new_zeros(dim)
        self._squared_distances = self.sums.new_zeros(())  # from the first row, summed over all rows

    def add(self, rows: Tensor) -> None:
        """Add the data's next `rows` [n, D], with n at least 1."""
        rows = rows.cpu().double()
        start, end = self.n_rows, self.n_rows + len(rows)
        if start == 0:
            self._first_row = rows[0].clone()
        lines = torch.arange(start, end, device="cpu") % _N_SUMS
        self.sums.index_add_(0, lines, rows @ self._directions * _irregular(start, end)[:, None])
        self._squared_lengths.index_add_(0, lines, rows.norm(dim=1).square())
        self._squared_distances += torch.dist(rows, self._first_row).square()
        self.n_rows = end

    def matches(self, n_rows: int, sums: Tensor) -> bool:
        """Whether these saved attributes came from the same rows."""
        lengths = self._squared_lengths.sqrt()
        # Far from the origin, a row's size is the data's spread. By its length, all rows there are alike.
        spread = (self._squared_distances / min(max(self.n_rows, 1), _N_SUMS)).sqrt()
        allowed_gaps = self._tolerance * lengths.clamp(max=spread) + _LAST_BITS * lengths
        gaps = (self.sums - sums).norm(dim=1)
        return n_rows == self.n_rows and bool((gaps <= allowed_gaps).all())


def _irregular(start: int, end: int) -> Tensor:
    """Terms `start` to `end` of a fixed pseudo-random series, each of size 0.25 to 0.75 and of either sign.

    It is a formula of ours, since a library's random numbers may change between its versions.
    """
    index = torch.arange(start, end, dtype=torch.float64, device="cpu")
    cosine = (index * (index % 997)).cos()
    return (0.25 + cosine.abs() / 2).copysign(cosine)


def weights_checksum(layer: AtlasAutoencoder) -> str:
    return _checksum({**dict(layer.named_parameters()), "shift": layer.shift, "scale": layer.scale})


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    return checksum({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def start_of(layer: AtlasAutoencoder) -> str:
    """A fingerprint of `layer` as the start of a run. All layers that still have random weights share one."""
    if not layer._is_untouched():
        return weights_checksum(layer)
    # Nothing shows whether a custom gate's weights are random or trained, so they count as the user's.
    has_custom_gate = layer._arguments()["gate"] == "custom"
    gate_weights = dict(layer.gate.named_parameters()) if has_custom_gate else {}
    return f"{_UNTOUCHED} {_checksum(gate_weights)}"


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
