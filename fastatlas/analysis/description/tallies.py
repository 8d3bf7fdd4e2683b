"""Summaries of a stream for each of many owners, in memory that does not grow with the stream."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastatlas.topology.persistence import Floats, Integers

_WAITING = 1 << 19  # entries between merges: more sorts less often, and keeps more counts exact
_ITEM_BITS = 32


def _ranked(owners: Integers, scores: NDArray[Any]) -> tuple[Integers, Integers]:
    """The order by owner and then by falling score, and in that order each entry's rank with its owner."""
    order = np.lexsort((-scores, owners))
    return order, np.arange(len(order)) - np.searchsorted(owners[order], owners[order])


class Commonest:
    """Each owner's commonest items, by the summary of Misra and Gries with `capacity` counters an owner.

    A count is exact until the owner has met more distinct items than that. From then on it can be too low, by
    at most the owner's total over `capacity`.
    """

    def __init__(self, n_owners: int, capacity: int) -> None:
        self._n_owners, self._capacity = n_owners, capacity
        # A credit decides whether an item stays. A count is of all its sightings since it last came in.
        self._keys, self._counts, self._credits = np.zeros((3, 0), dtype=np.int64)
        self._waiting: list[Integers] = []
        self._n_waiting = 0

    def add(self, owners: Integers, items: Integers) -> None:
        self._waiting.append(owners << _ITEM_BITS | items)
        self._n_waiting += len(items)
        if self._n_waiting > max(_WAITING, len(self._keys)):
            self._merge()
            self._prune()

    def _merge(self) -> None:
        ones = np.ones(self._n_waiting)
        self._keys, places = np.unique(np.concatenate([self._keys, *self._waiting]), return_inverse=True)
        self._counts, self._credits = (
            np.bincount(places, np.concatenate([old, ones])).astype(np.int64)
            for old in (self._counts, self._credits)
        )
        self._waiting, self._n_waiting = [], 0

    def _prune(self) -> None:
        owners = self._keys >> _ITEM_BITS
        order, ranks = _ranked(owners, self._credits)
        first_out, debts = order[ranks == self._capacity], np.zeros(self._n_owners, dtype=np.int64)
        debts[owners[first_out]] = self._credits[first_out]
        credits = self._credits - debts[owners]
        kept = credits > 0
        self._keys, self._counts, self._credits = self._keys[kept], self._counts[kept], credits[kept]

    def top(self, n_items: int) -> list[list[tuple[int, int]]]:
        """For each owner, up to `n_items` pairs (item, count), the commonest first."""
        self._merge()
        owners, items = np.divmod(self._keys, 1 << _ITEM_BITS)
        order, ranks = _ranked(owners, self._counts)
        found: list[list[tuple[int, int]]] = [[] for _ in range(self._n_owners)]
        for owner, item, count in np.stack([owners, items, self._counts], 1)[order[ranks < n_items]].tolist():
            found[owner].append((item, count))
        return found


class Best:
    """Each owner's `capacity` records with the highest scores. Of equal ones, the earlier stay."""

    def __init__(self, n_owners: int, capacity: int) -> None:
        self._capacity = capacity
        self._to_beat = np.full(n_owners, -np.inf)
        self._parts: list[tuple[Integers, Floats, NDArray[np.void]]] = []
        self._n_kept = self._n_waiting = 0

    def add(self, owners: Integers, scores: Floats, records: NDArray[np.void]) -> None:
        better = scores > self._to_beat[owners]
        self._parts.append((owners[better], scores[better], records[better]))
        self._n_waiting += int(better.sum()) + 64  # an empty part takes memory too
        if self._n_waiting > max(_WAITING // 16, self._n_kept):
            self._merge()

    def _merge(self) -> None:
        owners, scores, records = map(np.concatenate, zip(*self._parts, strict=True))
        order, ranks = _ranked(owners, scores)
        last, kept = order[ranks == self._capacity - 1], order[ranks < self._capacity]
        self._to_beat[owners[last]] = scores[last]
        self._parts = [(owners[kept], scores[kept], records[kept])]
        self._n_kept, self._n_waiting = len(kept), 0

    def by_owner(self) -> list[NDArray[np.void]]:
        """Each owner's records, the best first."""
        self._merge()
        owners, _, records = self._parts[0]
        return np.split(records, np.searchsorted(owners, np.arange(1, len(self._to_beat))))
