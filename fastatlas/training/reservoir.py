"""A bounded, uniform sample of a stream's rows."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Reservoir:
    """A uniform sample of at most `size` rows, on the CPU. It does not depend on how the rows are batched.

    Its memory grows with the rows that come, so `size` may be far more than the data has.
    """

    def __init__(self, size: int, dim: int, rng: np.random.Generator) -> None:
        self._rows: NDArray[Any] = np.empty((0, dim), np.float32)
        self._positions = np.empty(0, np.int64)
        self._size, self._rng, self._seen = size, rng, 0

    def add(self, batch: Tensor) -> None:
        self._make_room(min(self._seen + len(batch), self._size))
        if batch.dtype == torch.float64:
            self._rows = self._rows.astype(np.float64, copy=False)
        # Row i takes a random one of i + 1 slots, and stays if that slot exists.
        index, size = np.arange(self._seen, self._seen + len(batch)), len(self._rows)
        slots = np.where(index < size, index, (self._rng.random(len(batch)) * (index + 1)).astype(np.int64))
        kept = np.flatnonzero(slots < size)
        self._rows[slots[kept]] = batch[torch.from_numpy(kept)].cpu().numpy()
        self._positions[slots[kept]] = index[kept]
        self._seen += len(batch)

    def _make_room(self, n_rows: int) -> None:
        if n_rows > len(self._rows):
            n_slots = min(max(n_rows, 2 * len(self._rows)), self._size)  # doubling keeps the copying linear
            rows = np.zeros((n_slots, self._rows.shape[1]), self._rows.dtype)
            rows[: self._seen] = self.rows
            self._rows, self._positions = rows, np.resize(self._positions, n_slots)

    @property
    def rows(self) -> NDArray[Any]:
        return self._rows[: self._seen]

    @property
    def positions(self) -> NDArray[np.int64]:
        return self._positions[: self._seen]
