"""Reading the batches of a DataLoader, or of a sequence, in another order than their own."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler


def is_indexed_loader(data: object) -> TypeGuard[DataLoader[Any]]:
    """Whether `data` is a DataLoader that does no more than fetch the items that its sampler names."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and not isinstance(data.dataset, IterableDataset)
    )


def is_sequential(loader: DataLoader[Any]) -> bool:
    """Whether `loader` gives its data set's items from the first to the last."""
    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    return type(loader.sampler) is SequentialSampler and not has_own_batches


def with_draws(loader: DataLoader[Any], draws: Any) -> DataLoader[Any]:
    """A loader like `loader` that fetches `draws`: for each batch, the index or the indices of its items."""
    is_batched = loader.batch_sampler is not None
    return DataLoader(
        loader.dataset,
        batch_size=1 if is_batched else None,
        sampler=None if is_batched else draws,
        batch_sampler=draws if is_batched else None,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
    )


def _random_order(length: int) -> Iterator[int]:
    return map(int, torch.randperm(length, device="cpu").numpy())


class ReorderedSequence:
    """The `batches`, in an order from torch's global generator."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return (self._batches[index] for index in _random_order(len(self._batches)))


class ReorderedLoader:
    """The batches of a sequential `loader`, in an order from torch's global generator."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(with_draws(self._loader, self._draws()))

    def _draws(self) -> Iterator[int | Sequence[int]]:
        size, n_items = self._loader.batch_size, len(self._loader.sampler)  # type: ignore[arg-type]
        for index in _random_order(len(self._loader)):
            yield index if size is None else list(range(index * size, min((index + 1) * size, n_items)))
