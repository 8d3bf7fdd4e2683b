"""The data to fit, as checked float32 batches and as random samples of bounded size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas._torch import to_float64
from fastatlas.fitting.loaders import TracedLoader, has_own_order
from fastatlas.training import Data, Reservoir, Stream

MIN_ROWS = 10  # one of them is held out
_MAX_SAMPLE_VALUES = 1 << 32  # 16 GB in float32, of which a fit makes several copies
_JUDGED_ROWS = 4096
_FAR = 1e3  # times their spread from the origin, where float32 leaves rows four digits


class Sample(NamedTuple):
    """Rows in random order, and where each stands in the data."""

    rows: Tensor  # [n, D]
    positions: NDArray[np.int64]  # [n]


class Source:
    """An array [..., D], or a re-iterable stream of them. `n_rows` and `dim` are known after one pass.

    The first sample sets `origin`: None, or a float64 [D] that far-off rows lose before they are rounded.
    `loader` is None, or what is read in place of a DataLoader that shuffles or samples.
    """

    def __init__(self, data: Data, seed: int) -> None:
        if isinstance(data, Iterator):
            raise TypeError(
                f"data must be re-iterable, got a {type(data).__name__}, which can be read only once; "
                "pass a list, a DataLoader, or an object whose __iter__ starts again"
            )
        self.loader = TracedLoader(data, seed) if has_own_order(data) else None
        self._stream, self._seed = Stream(self.loader or data), seed
        self.n_rows = 0
        self.origin: Tensor | None = None

    @property
    def dim(self) -> int:
        return self._stream.dim

    @property
    def device(self) -> torch.device:
        return self._stream.device

    def __iter__(self) -> Iterator[Tensor]:
        """One pass, in float32 batches [n, D] that may share memory with the data.

        Samples are drawn with another random state, so a stream that shuffles itself shows that it does.
        """
        return map(self._rounded, self._exact(self._seed + 1))

    def _rounded(self, rows: Tensor) -> Tensor:
        if self.origin is not None:
            rows = to_float64(rows)
            rows = rows - self.origin.to(rows.device)
        return rows.float()

    def _exact(self, seed: int) -> Iterator[Tensor]:
        seen = 0
        for batch in self._stream.batches(seed):
            seen += len(batch)
            yield batch
        if self.n_rows and not seen:
            raise ValueError(
                f"data must be re-iterable, got {self.n_rows} rows on one pass and none on the next"
            )
        self.n_rows = seen

    def sample(self, max_rows: int, max_elements: int, min_rows: int, rng: np.random.Generator) -> Sample:
        """A uniform sample on the CPU, by one pass. It does not depend on how the rows are batched."""

        def size() -> int:
            return max(min(max_rows, max_elements // self.dim), min_rows)

        if self._stream.table is not None:  # before a sparse row is made dense
            self._check_size(min(math.prod(self._stream.table.shape[:-1]), size()))
        reservoir, is_first = Reservoir(0, 0, rng), not self.n_rows
        for number, batch in enumerate(self._exact(self._seed)):
            if number == 0:
                reservoir = Reservoir(size(), self.dim, rng)
            self._check_size(min(len(reservoir.rows) + len(batch), size()))
            reservoir.add(batch)
        rows, positions = reservoir.rows, reservoir.positions
        order = rng.permutation(len(rows))
        if is_first and rows.dtype == np.float64:
            self.origin = _far_origin(rows[order[:_JUDGED_ROWS]])
        return Sample(self._rounded(torch.from_numpy(rows[order])), positions[order])

    def _check_size(self, n_rows: int) -> None:
        n_rows = max(n_rows, MIN_ROWS)
        if n_rows * self.dim > _MAX_SAMPLE_VALUES:
            raise ValueError(
                f"data is too wide: fit would hold {n_rows:,} rows of D = {self.dim:,} columns, and its "
                f"limit is {_MAX_SAMPLE_VALUES:,} values. Reduce the columns first, as by PCA"
            )


def _far_origin(rows: NDArray[np.float64]) -> Tensor | None:
    """The middle of the distinct rows, if they lie far from the origin for their spread."""
    rows = rows[np.unique(rows @ np.random.default_rng(0).normal(size=rows.shape[1]), return_index=True)[1]]
    middle = np.median(rows, axis=0)
    spread = np.median(np.linalg.norm(rows - middle, axis=1))
    return torch.from_numpy(middle) if 0 < _FAR * spread < np.linalg.norm(middle) else None
