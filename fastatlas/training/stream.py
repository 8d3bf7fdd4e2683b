"""The user's data as checked batches of rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas._arrays import as_table, as_tensor, is_table
from fastatlas._torch import with_callers_precision
from fastatlas.models._collect import Activations
from fastatlas.training.loaders import ReorderedLoader, ReorderedSequence, is_indexed_loader, is_sequential

Data = Tensor | NDArray[Any] | Iterable[Tensor | NDArray[Any]]

_BATCH_ELEMENTS = 1 << 21
_LARGEST = 1e15  # its square, summed over a row, must fit float32


def check_values(rows: Tensor, positions: Sequence[int] | NDArray[np.int64]) -> None:
    """Raise if `rows` [n, D] hold a value that is too large or NaN. `positions` are their row numbers."""
    if len(rows) and not all(abs(float(end)) <= _LARGEST for end in rows.aminmax()):
        row, column = (~(rows.abs() <= _LARGEST)).nonzero()[0].tolist()
        raise ValueError(
            f"data must be finite and at most {_LARGEST:g} in size, got "
            f"{float(rows[row, column]):g} at row {positions[row]}, column {column}"
        )


class Stream:
    """An array [..., D] of any kind, or an iterable of them, all of width `dim` if that is given.

    Attributes:
        table: the array, if there is just one.
        is_one_shot: whether it can be read only once.
        dim, device: those of the latest batch; `dim` is 0 until there has been one.
    """

    def __init__(self, data: Data, dim: int = 0) -> None:
        if not is_table(data) and (isinstance(data, str | bytes | dict) or not isinstance(data, Iterable)):
            raise TypeError(f"data must be an array, a tensor or a stream of them, got {type(data).__name__}")
        self.dim, self.device = dim, torch.device("cpu")
        self.table = self.checked_table(data) if is_table(data) else None
        self.is_one_shot = isinstance(data.batches if isinstance(data, Activations) else data, Iterator)
        self._items: Iterable[object] = data if self.table is None else [self.table]
        self._grad_enabled = torch.is_grad_enabled()

    def batches(self, seed: int) -> Iterator[Tensor]:
        """One pass, in batches [n, D] of float32 or float64 that may share memory with the data."""
        seen = 0
        for item in self._isolated_items(seed):
            table = self.checked_table(item)
            step = max(_BATCH_ELEMENTS // max(math.prod(table.shape[1:]), 1), 1)
            for start in range(0, table.shape[0], step):
                rows = as_tensor(table[start : start + step]).reshape(-1, self.dim)
                for batch in rows.split(max(_BATCH_ELEMENTS // self.dim, 1)) if len(rows) else ():
                    check_values(batch, range(seen, seen + len(batch)))
                    seen += len(batch)
                    yield batch

    def reordered(self) -> "Stream | None":
        """The same batches in a random order, if they are a sequence or come from a sequential DataLoader."""
        if isinstance(self._items, Sequence):
            return Stream(ReorderedSequence(self._items), self.dim)
        if is_indexed_loader(self._items) and is_sequential(self._items):
            return Stream(ReorderedLoader(self._items), self.dim)
        return None

    def _isolated_items(self, seed: int) -> Iterator[object]:
        """The stream runs with a random state and a grad mode of its own.

        So a shuffling DataLoader repeats its order, and a generator that yields inside `no_grad` or
        `inference_mode` leaves neither on.
        """
        state, grad_enabled = torch.Generator().manual_seed(seed).get_state(), self._grad_enabled
        items = chain(self._items)  # which starts the stream only when asked for an item
        while True:
            with torch.random.fork_rng(devices=[]), with_callers_precision(), torch.inference_mode(False):
                torch.set_rng_state(state)
                torch.set_grad_enabled(grad_enabled)
                taken = list(islice(items, 1))
                state, grad_enabled = torch.get_rng_state(), torch.is_grad_enabled()
            if not taken:
                return
            yield taken.pop()

    def checked_table(self, item: object) -> Any:
        """One item of the stream, as an array [..., D] that can be sliced."""
        if isinstance(item, tuple | list) and len(item) == 1:  # a DataLoader over a TensorDataset
            item = item[0]
        if not is_table(item):
            raise TypeError(
                "data must be an array, a tensor or a stream of them, got a stream of "
                f"{type(item).__name__}. Make nested lists an array, and leave a loader's labels out"
            )
        table = as_table(item)
        if table.ndim < 2 or table.shape[-1] == 0:
            raise ValueError(f"data must have shape [rows, D] or [..., D], got {list(table.shape)}")
        if self.dim not in (0, table.shape[-1]):
            raise ValueError(f"data must have D = {self.dim} in every batch, got shape {list(table.shape)}")
        self.dim = table.shape[-1]
        if isinstance(table, Tensor):
            self.device = table.device
        return table
