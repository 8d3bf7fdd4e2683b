"""What the pass over a cache keeps about each chart, feature and token.

It sees a row as a record with the fields `token`, `sequence`, `position` and `value`, as in `Example`.
A row with no token has -1 for it.
"""

import collections
import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastatlas.analysis.description.entries import Entry, Example, TokenInChart
from fastatlas.analysis.description.tallies import Best, Commonest, Records
from fastatlas.analysis.description.texts import Texts
from fastatlas.topology.persistence import Integers

N_NEIGHBOURS = 8
_N_TOKENS = _N_FEATURES = 16
_N_EXAMPLES = 6
_N_CANDIDATES = 2 * _N_EXAMPLES  # repeated text gives the same example again
# A count can be too low by its group's total over this many. More take more memory, for every group.
_COUNTERS, _COUNTERS_FOR_A_TOKEN = 100, 34
_COUNTERS_FOR_FEATURES = 20  # in each chart, for each feature that a row can have
# The rows that all charts, or all features, quote together for one purpose. More make a larger page.
_QUOTED_ROWS = 1 << 16

Neighbours = Sequence[tuple[int, float]]
Counts = dict[int, list[tuple[int, int]]]  # for each group, its commonest items as (item, count)


def as_records(**columns: NDArray[Any]) -> Records:
    """One record for each row of the `columns`, with their names as its fields."""
    kinds = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    return np.asarray(np.rec.fromarrays(list(columns.values()), dtype=kinds)).view(kinds)


def _n_quoted(n_groups: int, *, least: int, most: int) -> int:
    """How many rows each of so many groups may quote."""
    return min(max(_QUOTED_ROWS // n_groups, least), most)


class _Summary:
    """What is kept about charts and features alike. Either one is a group of rows here."""

    def __init__(self, n_groups: int, n_coordinates: int, *, n_sampled: int, n_best_tokens: int) -> None:
        self._counts = np.zeros(n_groups, dtype=np.int64)
        self._lowest = np.full((n_groups, n_coordinates), np.nan, dtype=np.float32)
        self._highest = self._lowest.copy()
        self._best = Best(_N_CANDIDATES)
        self._best_tokens = Best(n_best_tokens, distinct="token")
        self._sample = Best(n_sampled)
        self._rng = np.random.default_rng(0)

    def quoted_rows(self) -> list[Records]:
        """Every row whose text the entries may need."""
        return [self._best.all(), self._best_tokens.all(), self._sample.all()]

    def _add(self, groups: Integers, rows: Records, scores: NDArray[Any], coordinates: NDArray[Any]) -> None:
        self._counts += np.bincount(groups, minlength=len(self._counts))
        np.fmin.at(self._lowest, groups, coordinates)
        np.fmax.at(self._highest, groups, coordinates)
        self._best.add(groups, scores, rows)
        has_token = rows["token"] >= 0
        self._best_tokens.add(groups[has_token], scores[has_token], rows[has_token])
        columns = {name: rows[name] for name in rows.dtype.names or ()}
        self._sample.add(groups, self._rng.random(len(rows)), as_records(**columns, coordinates=coordinates))

    def _entry(
        self,
        index: int,
        texts: Texts,
        n_cached_rows: int,
        *,
        tokens: Sequence[tuple[int, int]],
        examples: Sequence[Example],
        strongest: Sequence[tuple[str, Example]],
        neighbours: Neighbours,
        features: Sequence[tuple[int, int]],
    ) -> Entry:
        n_rows, sample = int(self._counts[index]), self._sample.of(index)
        return Entry(
            index=index,
            n_rows=n_rows,
            share=n_rows / n_cached_rows,
            tokens=tuple((texts.label(token), count) for token, count in tokens),
            examples=tuple(examples),
            strongest=tuple(strongest),
            neighbours=tuple(neighbours),
            features=tuple((feature, count / n_rows) for feature, count in features),
            ranges=np.stack([self._lowest[index], self._highest[index]], axis=1),
            sample=tuple(map(texts.example, sample)),
            coordinates=sample["coordinates"].copy(),
            labels=tuple(map(texts.label, sample["token"].tolist())),
        )


class ChartSummary(_Summary):
    """A row belongs to its main chart, and its `value` is that chart's error."""

    def __init__(self, n_charts: int, chart_dim: int) -> None:
        n_sampled = _n_quoted(n_charts, least=32, most=128)
        super().__init__(n_charts, chart_dim, n_sampled=n_sampled, n_best_tokens=_N_EXAMPLES)

    def add(self, charts: Integers, rows: Records, coordinates: NDArray[np.float32]) -> None:
        self._add(charts, rows, -rows["value"], coordinates)

    def entries(
        self, texts: Texts, *, tokens: Counts, features: Counts, neighbours: Sequence[Neighbours]
    ) -> tuple[Entry, ...]:
        n_cached_rows = int(self._counts.sum())
        entries = []
        for chart in range(len(self._counts)):
            candidates = itertools.chain(self._best_tokens.of(chart), self._best.of(chart))
            examples = texts.distinct_examples(candidates, _N_EXAMPLES)
            entry = self._entry(
                chart,
                texts,
                n_cached_rows,
                tokens=tokens.get(chart, ()),
                examples=sorted(examples, key=lambda example: example.value),
                strongest=(),
                neighbours=neighbours[chart],
                features=features.get(chart, ()),
            )
            entries.append(entry)
        return tuple(entries)


class FeatureSummary(_Summary):
    """A row belongs to every feature that is active on it, and its `value` is that feature's."""

    def __init__(self, n_features: int, feature_k: int) -> None:
        n_sampled = _n_quoted(n_features, least=4, most=24)
        n_best_tokens = _n_quoted(n_features, least=4, most=_N_TOKENS)
        super().__init__(n_features, 1, n_sampled=n_sampled, n_best_tokens=n_best_tokens)
        self._tokens, self._charts = Commonest(_COUNTERS), Commonest(_COUNTERS)
        # A feature that is common in a small chart may have most of its rows in other charts.
        self._by_chart = Commonest(_COUNTERS_FOR_FEATURES * feature_k)

    def add(self, features: Integers, rows: Records, charts: Integers) -> None:
        self._add(features, rows, rows["value"], rows["value"][:, None])
        self._charts.add(features, charts, rows)
        self._by_chart.add(charts, features, rows)
        has_token = rows["token"] >= 0
        self._tokens.add(features[has_token], rows["token"][has_token], rows[has_token])

    def commonest_in_charts(self) -> Counts:
        """For each chart, the features that are active most often on its rows."""
        return self._by_chart.top(_N_FEATURES)

    def entries(self, texts: Texts, n_cached_rows: int) -> tuple[Entry, ...]:
        tokens, charts = self._tokens.top(_N_TOKENS), self._charts.top(N_NEIGHBOURS)
        entries = []
        for feature, n_rows in enumerate(self._counts.tolist()):
            strongest = self._best_tokens.of(feature)
            entry = self._entry(
                feature,
                texts,
                n_cached_rows,
                tokens=tokens.get(feature, ()),
                examples=texts.distinct_examples(self._best.of(feature), _N_EXAMPLES),
                strongest=[(texts.label(int(row["token"])), texts.example(row)) for row in strongest],
                neighbours=[(chart, count / n_rows) for chart, count in charts.get(feature, ())],
                features=(),
            )
            entries.append(entry)
        return tuple(entries)


class Pair(NamedTuple):
    """A `TokenInChart` whose text has not been read yet."""

    token: int
    chart: int
    n_rows: int
    examples: Records


class TokenSummary:
    """Which tokens lie in which charts.

    It counts from both sides, since a rare token is common in no chart, and a small chart may hold most of no
    token.
    """

    def __init__(self, n_charts: int) -> None:
        self._n_examples = _n_quoted(n_charts * _N_TOKENS, least=1, most=3)
        self._by_chart = Commonest(_COUNTERS, self._n_examples)
        # A vocabulary is too large for every token to fill its counters. With several times as many as there
        # are pairs to report, those pairs are counted well.
        self._by_token = Commonest(_COUNTERS_FOR_A_TOKEN, self._n_examples, total_capacity=4 * _QUOTED_ROWS)
        self._counts: collections.Counter[int] = collections.Counter()

    def add(self, charts: Integers, rows: Records) -> None:
        has_token = rows["token"] >= 0
        charts, rows = charts[has_token], rows[has_token]
        self._by_chart.add(charts, rows["token"], rows)
        self._by_token.add(rows["token"], charts, rows)
        self._counts.update(rows["token"].tolist())

    def commonest_in_charts(self) -> Counts:
        """For each chart, its commonest tokens as (id, count)."""
        return self._by_chart.top(_N_TOKENS)

    def pairs(self) -> list[Pair]:
        """Each token's commonest charts and each chart's commonest tokens, the commonest pair first."""
        charts_of_tokens = (
            (count, token, chart)
            for token, charts in self._by_token.top(N_NEIGHBOURS).items()
            for chart, count in charts
        )
        found = {
            (token, chart): Pair(token, chart, count, self._by_token.examples(token, chart))
            for count, token, chart in heapq.nlargest(_QUOTED_ROWS, charts_of_tokens)
        }
        for chart, tokens in self.commonest_in_charts().items():
            for token, count in tokens:
                # Neither count is ever too high, so the higher one is nearer the truth.
                if (token, chart) not in found or count > found[token, chart].n_rows:
                    found[token, chart] = Pair(token, chart, count, self._by_chart.examples(chart, token))
        return sorted(found.values(), key=lambda pair: (-pair.n_rows, pair.token, pair.chart))

    def entries(self, texts: Texts, pairs: Sequence[Pair]) -> tuple[TokenInChart, ...]:
        return tuple(
            TokenInChart(
                token=texts.label(pair.token),
                chart=pair.chart,
                n_rows=pair.n_rows,
                n_token_rows=self._counts[pair.token],
                examples=texts.distinct_examples(pair.examples, self._n_examples),
            )
            for pair in pairs
        )
