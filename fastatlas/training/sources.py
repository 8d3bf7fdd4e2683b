"""Choosing the shuffler for each kind of data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastatlas._arrays import as_tensor, is_table
from fastatlas._torch import autocast_dtype
from fastatlas.models._collect import Activations
from fastatlas.models.cache import ActivationCache
from fastatlas.training.fingerprints import DataFingerprint
from fastatlas.training.ranks import Ranks
from fastatlas.training.shuffling import IndexedShuffler, Serving, Shuffler
from fastatlas.training.stream import Data, Stream
from fastatlas.training.stream_shuffling import StreamShuffler


def open_data(
    data: Data,
    serving: Serving,
    ranks: Ranks,
    *,
    fingerprint: DataFingerprint | None = None,
    lists_are_streams: bool = False,
    watches_drift: bool = False,
) -> Shuffler:
    """A shuffler of this rank's `data`. Ranks that can index the same rows share them out.

    Data that can be indexed is added to `fingerprint` here, and a stream as it is read.
    """
    dim = serving.like.shape[1]
    with ranks.together():
        if isinstance(data, ActivationCache) and data.dim != dim:
            raise ValueError(f"data must have the layer's width, D = {dim}, got a cache of width {data.dim}")
        stream = Stream(data, dim)
        indexed = _indexed(data, stream, serving, lists_are_streams)
        if indexed is not None and (fingerprint is not None or not _is_on_disk(data)):
            for batch in stream.batches(0):  # which also finds a bad value before any training
                if fingerprint is not None:
                    fingerprint.add(batch)
        identity = ranks.rank if indexed is None else indexed.identity()

    is_shared = set(ranks.each(identity)) == {identity}
    if indexed is None:
        return StreamShuffler(stream, serving, fingerprint, watches_drift)
    if is_shared:
        indexed.share = slice(ranks.rank, None, ranks.size)
    return indexed


def may_round_coarsely(data: Data, like: Tensor) -> bool:
    """Whether `data` may come from a model in 16 bits or on a GPU, which need not repeat its rows.

    `like` is a tensor on the device to train on.
    """
    if is_table(data) or isinstance(data, list | tuple):
        return False
    if not like.is_cpu:
        return True
    if isinstance(data, ActivationCache):
        return data.dtype.itemsize < 4
    if isinstance(data, Activations):
        weights = list(data.model.parameters())
        is_coarse = any(weight.element_size() < 4 or not weight.is_cpu for weight in weights)
        return is_coarse or autocast_dtype(like).itemsize < 4
    return False


def _is_on_disk(data: Data) -> bool:
    parts: Sequence[object] = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(part, np.memmap | ActivationCache) for part in parts)


def _indexed(data: Data, stream: Stream, serving: Serving, lists_are_streams: bool) -> IndexedShuffler | None:
    """A shuffler of all the rows, or None if they cannot be indexed or there are none."""
    if isinstance(data, ActivationCache):
        return IndexedShuffler(data.n_rows, data.take, serving)
    if stream.table is not None:
        tables = [stream.table]
    elif isinstance(data, list | tuple) and not lists_are_streams:
        tables = [stream.checked_table(batch) for batch in data]
    else:
        return None
    starts = np.cumsum([0, *(math.prod(table.shape[:-1]) for table in tables)])
    if starts[-1] == 0:
        return None
    return IndexedShuffler(int(starts[-1]), functools.partial(_take, tables, starts), serving)


def _take(tables: list[Any], starts: np.ndarray, positions: Tensor) -> Tensor:
    """The rows at sorted `positions`, if each table's rows are numbered on from its entry in `starts`."""
    cuts = np.searchsorted(positions.numpy(), starts)
    parts = []
    for which in np.flatnonzero(np.diff(cuts)):
        table = tables[which]
        own = positions.numpy()[cuts[which] : cuts[which + 1]] - starts[which]
        parts.append(as_tensor(_rows_of(table, own)))
    return parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].device) for part in parts])


def _rows_of(table: Any, positions: np.ndarray) -> Any:
    if table.ndim > 2:
        return table[np.unravel_index(positions, table.shape[:-1])]
    if isinstance(table, Tensor):  # this copies whole rows, several times as fast as indexing
        return table.index_select(0, torch.from_numpy(positions).to(table.device))
    return table[positions]
