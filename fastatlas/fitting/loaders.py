"""A DataLoader that shuffles or samples, read so that each row can be traced to its place in the data set."""

import math
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler


def has_own_order(data: object) -> TypeGuard[DataLoader[Any]]:
    """Whether `data` is a DataLoader whose sampler alone decides which items come when."""
    if not isinstance(data, DataLoader) or type(data).__iter__ is not DataLoader.__iter__:
        return False
    has_own_batches = data.batch_size is None and data.batch_sampler is not None
    is_plain = type(data.sampler) is SequentialSampler and not has_own_batches
    return not (is_plain or isinstance(data.dataset, IterableDataset))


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
        loader = self._loader
        is_batched = loader.batch_sampler is not None
        batches = DataLoader(
            loader.dataset,
            batch_size=1 if is_batched else None,
            sampler=None if is_batched else self._draws,
            batch_sampler=self._draws if is_batched else None,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            timeout=loader.timeout,
        )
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
