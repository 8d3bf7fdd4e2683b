"""Counts and best records of a stream, in memory that does not grow with the stream.

Each element of the stream belongs to a group, such as a chart. A group is any integer from 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastatlas.topology.persistence import Floats, Integers

Records = NDArray[np.void]  # a structured array

_WAITING = 1 << 19  # elements between merges: more sorts less often, and keeps more counts exact


def pair_keys(first: Any, second: Any) -> Any:
    """One integer for each pair of 32-bit integers. The keys sort as the pairs do."""
    return first << 32 | second


def _pairs(keys: Integers) -> tuple[Integers, Integers]:
    return np.divmod(keys, 1 << 32)


def look_up(keys: Integers, values: NDArray[Any], wanted: Integers, default: float) -> NDArray[Any]:
    """The value of each `wanted` key among the sorted `keys`, or `default` where it is missing."""
    if not len(keys):
        return np.full(wanted.shape, default)
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], default)


def _ranked(groups: Integers, scores: NDArray[Any]) -> tuple[Integers, Integers]:
    """The order by group and then by falling score, and in that order each element's rank in its group."""
    order = np.lexsort((-scores, groups))
    return order, np.arange(len(order)) - np.searchsorted(groups[order], groups[order])


class Best:
    """Each group's `capacity` records with the highest scores. Of equal ones, the earlier stay.

    If `distinct` names a field of the records, a group keeps only the best record for each value of it.
    """

    def __init__(self, capacity: int, *, distinct: str | None = None) -> None:
        self._capacity, self._distinct = capacity, distinct
        self._full_groups, self._scores_to_beat = np.zeros(0, dtype=np.int64), np.zeros(0)
        self._parts: list[tuple[Integers, Floats, Records]] = []
        self._n_kept = self._n_waiting = 0

    def add(self, groups: Integers, scores: Floats, records: Records) -> None:
        better = scores > look_up(self._full_groups, self._scores_to_beat, groups, -np.inf)
        self._parts.append((groups[better], scores[better], records[better]))
        self._n_waiting += int(better.sum()) + 64  # an empty part takes memory too
        if self._n_waiting > max(_WAITING // 16, self._n_kept):
            self._merge()

    def keep_only(self, wanted: Integers) -> None:
        """Forget every group that is not in `wanted`."""
        groups, scores, records = self._merged()
        kept = np.isin(groups, wanted)
        self._parts = [(groups[kept], scores[kept], records[kept])]
        self._merge()

    def of(self, group: int) -> Records:
        """The group's records, the best first."""
        groups, _, records = self._merged()
        return records[groups.searchsorted(group) : groups.searchsorted(group, side="right")]

    def all(self) -> Records:
        """The records of every group."""
        return self._merged()[2]

    def _merged(self) -> tuple[Integers, Floats, Records]:
        if self._n_waiting:
            self._merge()
        return self._parts[0]

    def _merge(self) -> None:
        groups, scores, records = map(np.concatenate, zip(*self._parts, strict=True))
        if self._distinct is not None:
            order, ranks = _ranked(pair_keys(groups, records[self._distinct]), scores)
            firsts = np.sort(order[ranks == 0])
            groups, scores, records = groups[firsts], scores[firsts], records[firsts]
        order, ranks = _ranked(groups, scores)
        last = order[ranks == self._capacity - 1]
        self._full_groups, self._scores_to_beat = groups[last], scores[last]
        kept = order[ranks < self._capacity]
        self._parts = [(groups[kept], scores[kept], records[kept])]
        self._n_kept, self._n_waiting = len(kept), 0


class Commonest:
    """Each group's commonest items, by the algorithm of Misra and Gries with `capacity` counters a group.

    A count is exact until the group has met more distinct items than that. From then on it can be too low, by
    at most the group's total over `capacity`.

    With `total_capacity`, all groups together keep only that many counters, however many groups there are.
    Once those are in use, a count can also be too low by the total of all groups over `total_capacity`.

    It also keeps up to `n_examples` random records of each item that a group counts.
    """

    def __init__(self, capacity: int, n_examples: int = 0, *, total_capacity: int | None = None) -> None:
        self._capacity, self._total_capacity = capacity, total_capacity
        # A credit decides whether an item stays. A count is how often it was met since it last came in.
        self._keys, self._counts, self._credits = np.zeros((3, 0), dtype=np.int64)
        self._waiting: list[Integers] = []
        self._n_waiting = 0
        self._n_examples, self._examples = n_examples, Best(n_examples)
        self._rng = np.random.default_rng(0)

    def add(self, groups: Integers, items: Integers, records: Records) -> None:
        keys = pair_keys(groups, items)
        self._waiting.append(keys)
        self._n_waiting += len(keys)
        if self._n_examples:
            self._examples.add(keys, self._rng.random(len(keys)), records)
        if self._n_waiting > max(_WAITING, len(self._keys)):
            self._merge()
            self._prune()

    def top(self, n_items: int) -> dict[int, list[tuple[int, int]]]:
        """For each group that has any, up to `n_items` pairs (item, count), the commonest first."""
        self._merge()
        groups, items = _pairs(self._keys)
        order, ranks = _ranked(groups, self._counts)
        table = np.stack([groups, items, self._counts], axis=1)
        found: dict[int, list[tuple[int, int]]] = {}
        for group, item, count in table[order[ranks < n_items]].tolist():
            found.setdefault(group, []).append((item, count))
        return found

    def examples(self, group: int, item: int) -> Records:
        return self._examples.of(pair_keys(group, item))

    def _merge(self) -> None:
        ones = np.ones(self._n_waiting)
        self._keys, places = np.unique(np.concatenate([self._keys, *self._waiting]), return_inverse=True)
        self._counts = np.bincount(places, np.concatenate([self._counts, ones])).astype(np.int64)
        self._credits = np.bincount(places, np.concatenate([self._credits, ones])).astype(np.int64)
        self._waiting, self._n_waiting = [], 0

    def _prune(self) -> None:
        self._keep_best(_pairs(self._keys)[0], self._capacity)
        if self._total_capacity is not None:
            self._keep_best(np.zeros_like(self._keys), self._total_capacity)  # as if all were one group
        if self._n_examples:
            self._examples.keep_only(self._keys)

    def _keep_best(self, groups: Integers, capacity: int) -> None:
        """Each group keeps its `capacity` best items, which lose the credit of the best that does not fit."""
        order, ranks = _ranked(groups, self._credits)
        first_out = order[ranks == capacity]
        credits = self._credits - look_up(groups[first_out], self._credits[first_out], groups, 0)
        kept = np.sort(order[ranks < capacity])
        self._keys, self._counts, self._credits = self._keys[kept], self._counts[kept], credits[kept]
