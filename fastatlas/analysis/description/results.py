"""What `describe` returns."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastatlas.analysis.description import page

_DRAWN_AXES = 4
_LEVELS = 99  # of a drawn coordinate: finer ones only make the page larger


class Example(NamedTuple):
    """A row's token amid its text. `value` is a chart's error on it, or a feature's value."""

    before: str
    token: str
    after: str
    sequence: int
    position: int
    value: float


@dataclass(frozen=True, eq=False)
class Entry:
    """One chart, with the rows whose main chart it is; or one feature, with the rows that it is active on.

    Attributes:
        index: its number in the layer.
        n_rows: how many rows it has.
        share: their share of all the cache's rows.
        tokens: its commonest tokens, as (text, count). Over a long cache, a count can be too low by 1% of
            `n_rows`.
        examples: the rows that the chart alone reconstructs best, or where the feature is largest.
        neighbours: for a chart, the charts that it overlaps most, as (chart, relative overlap). For a
            feature, its rows' commonest main charts, as (chart, share of those rows).
        coordinates: a random sample of its rows: [n, d] in a chart, or a feature's values [n, 1].
        labels: the tokens of those rows.
    """

    index: int
    n_rows: int
    share: float
    tokens: tuple[tuple[str, int], ...]
    examples: tuple[Example, ...] = field(repr=False)
    neighbours: tuple[tuple[int, float], ...] = field(repr=False)
    coordinates: NDArray[np.float32] = field(repr=False)
    labels: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Description:
    """What a layer's charts and features stand for, on `n_rows` activations of `module_name`."""

    module_name: str
    n_rows: int
    charts: tuple[Entry, ...] = field(repr=False)
    features: tuple[Entry, ...] = field(repr=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, with search, that needs no other file and no network. It quotes the cached text."""
        charts = [_for_page(chart, _chart_axes(chart)) for chart in self.charts]
        features = [_for_page(feature, {"value": feature.coordinates[:, 0]}) for feature in self.features]
        page.save(
            {"module": self.module_name, "rows": self.n_rows, "chart": charts, "feature": features}, path
        )


def _chart_axes(chart: Entry) -> dict[str, NDArray[np.float32]]:
    """The first coordinates, and the two directions among all of them in which the tokens differ most."""
    axes = {f"coordinate {k}": values for k, values in enumerate(chart.coordinates.T[:_DRAWN_AXES])}
    if chart.coordinates.shape[1] > 2 and len(set(chart.labels)) > 2:
        centred = chart.coordinates - chart.coordinates.mean(0)
        same = np.equal.outer(chart.labels, chart.labels)
        directions = np.linalg.svd(same @ centred / same.sum(1, keepdims=True), full_matrices=False)[2]
        axes |= {f"token contrast {k}": centred @ directions[k] for k in range(2)}
    return axes


def _for_page(entry: Entry, axes: dict[str, NDArray[np.float32]]) -> dict[str, object]:
    return {
        "index": entry.index,
        "rows": entry.n_rows,
        "tokens": entry.tokens,
        "examples": [(*example[:-1], f"{example.value:.3g}") for example in entry.examples],
        "neighbours": [(chart, float(f"{weight:.2g}")) for chart, weight in entry.neighbours],
        "axes": [_levels(name, values) for name, values in axes.items() if len(values)],
        "labels": entry.labels,
    }


def _levels(name: str, values: NDArray[np.float32]) -> dict[str, object]:
    low, high = float(values.min()), float(values.max())
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return {
        "name": f"{name}: {low:.3g} to {high:.3g}",
        "levels": (_LEVELS * shares).round().astype(int).tolist(),
    }
