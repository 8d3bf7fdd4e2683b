"""The data to fit, as checked float32 batches and as random samples of bounded size."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Data = Tensor | NDArray[Any] | Iterable[Tensor | NDArray[Any]]

_BATCH_ELEMENTS = 1 << 21
_LARGEST = 1e15  # its square, summed over a row, must fit float32


class Sample(NamedTuple):
    """Rows in random order, and where each stands in the data."""

    rows: Tensor  # [n, D]
    positions: NDArray[np.int64]  # [n]


class Source:
    """An array [..., D], or a re-iterable stream of them. `n_rows` and `dim` are known after one pass."""

    def __init__(self, data: Data, seed: int) -> None:
        if isinstance(data, Iterator):
            raise TypeError(
                f"data must be re-iterable, got a {type(data).__name__}, which can be read only once; "
                "pass a list, a DataLoader, or an object whose __iter__ starts again"
            )
        if isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
            raise TypeError(f"data must be an array, a tensor or a stream of them, got {type(data).__name__}")
        if hasattr(data, "__array__"):
            data = [data if isinstance(data, Tensor) else np.asanyarray(data)]
        self._stream: Iterable[object] = data
        self._seed = seed
        self.n_rows = 0
        self.dim = 0
        self.device = torch.device("cpu")

    def __iter__(self) -> Iterator[Tensor]:
        """One pass, in float32 batches [n, D] that may share memory with the data."""
        seen = 0
        for item in self._items():
            for batch in self._pieces(item):
                if not batch.abs().amax() <= _LARGEST:
                    row, column = (~(batch.abs() <= _LARGEST)).nonzero()[0].tolist()
                    raise ValueError(
                        f"data must be finite and at most {_LARGEST:g} in size, got "
                        f"{float(batch[row, column]):g} at row {seen + row}, column {column}"
                    )
                seen += len(batch)
                yield batch
        if self.n_rows and not seen:
            raise ValueError(
                f"data must be re-iterable, got {self.n_rows} rows on one pass and none on the next"
            )
        self.n_rows = seen

    def _items(self) -> Iterator[object]:
        """A DataLoader draws from torch's generator. With one of its own, every pass has the same order."""
        state = torch.Generator().manual_seed(self._seed).get_state()
        items = chain(self._stream)  # which starts the stream only when asked for an item
        while True:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(state)
                taken = list(islice(items, 1))
                state = torch.get_rng_state()
            if not taken:
                return
            yield taken[0]

    def _pieces(self, item: object) -> Iterator[Tensor]:
        if isinstance(item, tuple | list) and len(item) == 1:  # a DataLoader over a TensorDataset
            item = item[0]
        if not isinstance(item, Tensor | np.ndarray):
            raise TypeError(
                "data must be an array, a tensor or a stream of them, got a stream of "
                f"{type(item).__name__}. Make nested lists an array, and leave a loader's labels out"
            )
        if np.ma.is_masked(item):
            raise ValueError("data must have no masked entries; numpy.ma.compress_rows drops their rows")
        if item.is_complex() if isinstance(item, Tensor) else item.dtype.kind not in "biuf":
            raise TypeError(f"data must hold real numbers, got dtype {item.dtype}")
        if item.ndim < 2 or item.shape[-1] == 0:
            raise ValueError(f"data must have shape [rows, D] or [..., D], got {list(item.shape)}")
        if self.dim not in (0, item.shape[-1]):
            raise ValueError(f"data must have D = {self.dim} in every batch, got shape {list(item.shape)}")
        self.dim = item.shape[-1]
        step = max(_BATCH_ELEMENTS // max(int(np.prod(item.shape[1:])), 1), 1)
        for start in range(0, len(item), step):
            piece = item[start : start + step]
            if isinstance(piece, Tensor):
                self.device = piece.device
                rows = piece.detach().float()
            else:
                with np.errstate(over="ignore"):
                    rows = torch.from_numpy(np.array(piece, dtype=np.float32))
            if rows.numel():
                yield from rows.reshape(-1, self.dim).split(max(_BATCH_ELEMENTS // self.dim, 1))

    def sample(self, max_rows: int, max_elements: int, min_rows: int, rng: np.random.Generator) -> Sample:
        """A uniform sample on the CPU, by one pass. It does not depend on how the rows are batched."""
        rows = np.empty((0, 0), np.float32)
        positions = np.empty(0, np.int64)
        seen = 0
        for batch in self:
            if not seen:
                size = max(min(max_rows, max_elements // self.dim), min_rows)
                rows, positions = np.empty((size, self.dim), np.float32), np.empty(size, np.int64)
            # Reservoir sampling: row i takes a random one of i + 1 slots, and stays if that slot exists.
            index = np.arange(seen, seen + len(batch))
            drawn = (rng.random(len(batch)) * (index + 1)).astype(np.int64)
            slots = np.where(index < len(rows), index, drawn)
            kept = slots < len(rows)
            rows[slots[kept]], positions[slots[kept]] = batch.cpu().numpy()[kept], index[kept]
            seen += len(batch)
        order = rng.permutation(min(seen, len(rows)))
        return Sample(torch.from_numpy(rows[order]), positions[order])
