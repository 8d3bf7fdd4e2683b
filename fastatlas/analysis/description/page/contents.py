"""The data that the page holds, ready for JSON. `scripts/atlas.js` reads it."""

import base64
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastatlas.analysis.description.entries import Entry, Example, TokenInChart
from fastatlas.analysis.description.page.positions import map_positions

_Item = TypeVar("_Item", bound=Hashable)


class _Numbering(Generic[_Item]):
    """Numbers the items in the order that they come, so that the page holds each one only once."""

    def __init__(self) -> None:
        self._numbers: dict[_Item, int] = {}

    def number(self, item: _Item) -> int:
        return self._numbers.setdefault(item, len(self._numbers))

    def items(self) -> list[_Item]:
        return list(self._numbers)


class _Tables:
    """The tokens' labels and the quoted rows. The rest of the data refers to them by number."""

    def __init__(self) -> None:
        self.labels: _Numbering[str] = _Numbering()
        self.quotes: _Numbering[tuple[str, str, str, int, int]] = _Numbering()

    def label(self, label: str) -> int:
        return self.labels.number(label)

    def quote(self, example: Example) -> int:
        return self.quotes.number(example[:5])

    def valued_quote(self, example: Example) -> tuple[int, float]:
        return self.quote(example), _rounded(example.value)


def page_contents(
    charts: Sequence[Entry], features: Sequence[Entry], tokens: Sequence[TokenInChart]
) -> dict[str, object]:
    tables = _Tables()
    live = [chart for chart in charts if chart.n_rows]
    positions = map_positions(live).round(4).tolist()
    position_of = {chart.index: position for chart, position in zip(live, positions, strict=True)}
    return {
        "chartDim": len(charts[0].ranges),
        "charts": [_chart(chart, position_of.get(chart.index), tables) for chart in charts],
        "features": [_feature(feature, tables) for feature in features],
        "pairs": [_pair(pair, tables) for pair in tokens],
        "labels": tables.labels.items(),
        "quotes": tables.quotes.items(),
    }


def _chart(chart: Entry, position: list[float] | None, tables: _Tables) -> dict[str, object]:
    return {
        "nRows": chart.n_rows,
        "position": position,
        "neighbours": [(other, _rounded(overlap)) for other, overlap in chart.neighbours],
        "features": [(feature, _rounded(share)) for feature, share in chart.features],
        # A chart that has tokens is shown by the examples of each.
        "examples": [] if chart.tokens else [tables.valued_quote(example) for example in chart.examples],
        "sampleQuotes": [tables.quote(example) for example in chart.sample],
        "sampleLabels": [tables.label(label) for label in chart.labels],
        "axes": [_axis(values) for values in _axes(chart)] if chart.n_rows else [],
    }


def _feature(feature: Entry, tables: _Tables) -> dict[str, object]:
    return {
        "nRows": feature.n_rows,
        "range": [_rounded(end) for end in feature.ranges[0]] if feature.n_rows else None,
        "strongest": [(tables.label(label), *tables.valued_quote(row)) for label, row in feature.strongest],
        "commonest": [(tables.label(label), count) for label, count in feature.tokens],
        "examples": [tables.valued_quote(example) for example in feature.examples],
        "sample": [tables.valued_quote(example) for example in feature.sample],
        "charts": [(chart, _rounded(share)) for chart, share in feature.neighbours],
    }


def _pair(pair: TokenInChart, tables: _Tables) -> tuple[object, ...]:
    quotes = [tables.quote(example) for example in pair.examples]
    return tables.label(pair.token), pair.chart, pair.n_rows, pair.n_token_rows, quotes


def _axes(chart: Entry) -> list[NDArray[Any]]:
    """The sample along each coordinate, then its errors, and then along any token contrasts."""
    errors = np.array([example.value for example in chart.sample])
    return [*chart.coordinates.T, errors, *_token_contrasts(chart)]


def _token_contrasts(chart: Entry) -> list[NDArray[Any]]:
    """The sample along the two directions in which its tokens' mean coordinates differ most."""
    if chart.coordinates.shape[1] <= 2 or len(set(chart.labels)) <= 2:
        return []
    centred = chart.coordinates - chart.coordinates.mean(0)
    same_token = np.equal.outer(chart.labels, chart.labels)
    token_means = same_token @ centred / same_token.sum(1, keepdims=True)
    directions = np.linalg.svd(token_means, full_matrices=False).Vh[:2]
    return list(directions @ centred.T)


def _axis(values: NDArray[Any]) -> tuple[float, float, str]:
    """The lowest value, the highest, and for each value a byte that says where between them it lies."""
    low, high = float(values.min()), float(values.max())
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    levels = (255 * shares).round().astype(np.uint8)
    return _rounded(low, 4), _rounded(high, 4), base64.b64encode(levels.tobytes()).decode()


def _rounded(value: float, n_digits: int = 3) -> float:
    return float(f"{value:.{n_digits}g}")
