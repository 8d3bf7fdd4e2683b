"""What `describe` reports about one chart, feature or token."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Example(NamedTuple):
    """One row of the cache, as its token amid the text. A row that has no token has three empty texts.

    Attributes:
        before: the text of up to 12 tokens before it. It stops at a token that `mask` left out.
        token: its own text, widened to whole characters.
        after: the text of up to 4 tokens after it, which stops in the same way.
        sequence: the number of its sequence in the cache.
        position: its place in that sequence.
        value: for a chart, the distance from the row to that chart's reconstruction of it. For a feature,
            the feature's value on the row.
    """

    before: str
    token: str
    after: str
    sequence: int
    position: int
    value: float


@dataclass(frozen=True, eq=False)
class Entry:
    """One chart or one feature, described by its rows.

    A chart's rows are those that give it their largest weight: it is their main chart. A feature's rows are
    those on which it is active.

    Attributes:
        index: its number in the layer.
        n_rows: how many rows it has.
        share: their share of all the cache's rows.
        tokens: their 16 commonest tokens, as (label, count). Over a long cache, a count can be too low by 1%
            of `n_rows`.
        examples: six rows. For a chart, those that it reconstructs best, each with a different token while
            there is one. For a feature, those where it is largest.
        strongest: for a feature, the tokens on which it gets largest, as (label, the row where it does).
            There are up to 16, and fewer in a layer of over 4,096 features. A chart has none.
        neighbours: for a chart, the eight charts that it overlaps most, as (chart, relative overlap). For a
            feature, its rows' eight commonest main charts, as (chart, share of its rows).
        features: for a chart, the 16 features that are active most often on its rows, as (feature, share of
            its rows). Over a long cache, a share can be too low by 0.05. A feature has none.
        ranges: the lowest and the highest value over all its rows: [d, 2] for a chart's d coordinates, and
            [1, 2] for a feature. NaN if it has no rows.
        sample: n random rows. For a chart n is at most 128, and for a feature 24. It is less in a layer of
            over 512 charts or 2,730 features.
        coordinates: the sample's coordinates [n, d] in the chart, or the feature's values [n, 1].
        labels: the labels of the sample's tokens.
    """

    index: int
    n_rows: int
    share: float
    tokens: tuple[tuple[str, int], ...]
    examples: tuple[Example, ...] = field(repr=False)
    strongest: tuple[tuple[str, Example], ...] = field(repr=False)
    neighbours: tuple[tuple[int, float], ...] = field(repr=False)
    features: tuple[tuple[int, float], ...] = field(repr=False)
    ranges: NDArray[np.float32] = field(repr=False)
    sample: tuple[Example, ...] = field(repr=False)
    coordinates: NDArray[np.float32] = field(repr=False)
    labels: tuple[str, ...] = field(repr=False)


class TokenInChart(NamedTuple):
    """The rows that have one token and one main chart.

    Attributes:
        token: the token's label.
        chart: the chart's number.
        n_rows: how many such rows there are. Over a long cache, it can be too low by 3% of `n_token_rows`
            plus four in a million of the cache's rows. For one of the chart's commonest tokens, it is within
            1% of the chart's rows.
        n_token_rows: how many rows the token has in all charts together.
        examples: up to three random ones of the `n_rows`, and fewer in a layer of over 1,365 charts.
    """

    token: str
    chart: int
    n_rows: int
    n_token_rows: int
    examples: tuple[Example, ...]
