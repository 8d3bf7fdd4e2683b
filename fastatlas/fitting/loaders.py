"""A DataLoader that shuffles or samples, read so that each row can be traced to its place in the data set."""

import math
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from fastatlas.training.loaders import is_indexed_loader, is_sequential, with_draws


def has_own_order(data: object) -> TypeGuard[DataLoader[Any]]:
    """Whether `data` is a DataLoader whose sampler alone decides which items come when."""
    return is_indexed_loader(data) and not is_sequential(data)


class TracedLoader:
    """The items that `loader`'s sampler draws with `seed`: the same ones, in the same order, on each pass."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._loader = loader
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            # For each batch, the index or the indices of its items.
            self._draws = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        # In the data set's order, positions need no tracing even if the items differ in length.
        if loader.batch_size is not None:
            items, size = sorted(item for draw in self._draws for item in draw), loader.batch_size
            self._draws = [items[start : start + size] for start in range(0, len(items), size)]
        elif not any(map(np.ndim, self._draws)):
            self._draws.sort()
        self._rows_per_item: set[float] = set()

    def __iter__(self) -> Iterator[Any]:
        batches = with_draws(self._loader, self._draws)
        for draw, batch in zip(self._draws, batches, strict=True):
            yield batch  # whose reader refuses all but an array [..., D], alone or in a list of one
            rows = batch[0] if isinstance(batch, tuple | list) else batch
            self._rows_per_item.add(math.prod(np.shape(rows)[:-1]) / np.size(draw))

    def trace(self, positions: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """Where the rows at `positions` of a pass stand among the data set's, or None if that is unknown."""
        items = np.concatenate([np.ravel(draw) for draw in self._draws])
        if np.array_equal(items, np.arange(len(items))):
            return positions
        length, *other_lengths = self._rows_per_item
        if other_lengths or not length.is_integer() or items.dtype.kind not in "iu":
            return None
        item, row = np.divmod(positions, int(length))
        return np.unique(items[item].astype(np.int64) * int(length) + row)
