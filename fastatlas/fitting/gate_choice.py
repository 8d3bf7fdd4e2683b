"""Choosing the layer's gate: one whose own W shows the covers' answer to `read_topology`."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.gate_reading import gate_filtration
from fastatlas.fitting.survey import Survey, total_betti
from fastatlas.geometry import Cover, find_cover
from fastatlas.geometry.regions import join_covers
from fastatlas.topology.persistence import Betti
from fastatlas.topology.reading import Topology

_ROWS_PER_VECTOR = 12  # for each of a chart's d + 1 vectors. Fewer would overfit
# The covers that are tried, and the multiples of each one's temperature. More would find a gate more often,
# and take longer when there is none.
_MOST_COVERS = 5
_TEMPERATURE_FACTORS = (1, 0.5, 2, 4)
_LEAST_ROWS_PER_CHART = 4  # of a new cover
# A reading is clear if this share of a fixed window gives it, or if it has this margin over chance.
_CLEAR_AGREEMENT, _CLEAR_MARGIN = 0.95, 1.3


def clarity(reading: Topology, wanted: Betti) -> float:
    """How clearly a `reading` shows the `wanted` answer, from 0 to 1. At 1, other rows will show it too."""
    if reading.betti != wanted:
        return 0.0
    if reading.margin is None:
        return min(reading.agreement / _CLEAR_AGREEMENT, 1.0)
    return min(reading.margin / _CLEAR_MARGIN, 1.0)


def choose_gate(
    dataset: Dataset,
    surveys: Sequence[Survey],
    chart_dim: int,
    n_charts: int | None,
    top_k: int | None,
    backend: str,
    rng: np.random.Generator,
) -> Cover:
    """The first cover that shows the surveys' answer clearly, or else the clearest. It is in the data set's frame.

    Plain k-means reconstructs best, so it is tried first. The covers that voted for the answer come next.
    """
    rows = dataset.in_frame(dataset.overlap_rows)
    size = n_charts or max(_default_size(len(dataset.training), chart_dim), top_k or 1)
    best = find_cover(dataset.in_frame(dataset.training), size, int(rng.integers(2**62)))
    wanted = total_betti(surveys)

    voters = _agreeing_covers(surveys, size) if n_charts is None else _new_covers(surveys, n_charts, rng)
    candidates = (
        _softened(cover, factor)
        for cover in itertools.islice(voters, _MOST_COVERS)
        if len(cover.centres) >= (top_k or 1) and n_charts in (None, len(cover.centres))
        for factor in _TEMPERATURE_FACTORS
    )
    clearest = 0.0
    for cover in itertools.chain([best], candidates):
        found = clarity(gate_filtration(rows, cover, backend, top_k).read(insist=True), wanted)
        if found > clearest:
            best, clearest = cover, found
        if clearest == 1:
            break
    return best


def _default_size(n_rows: int, chart_dim: int) -> int:
    return max(min(n_rows // (_ROWS_PER_VECTOR * (chart_dim + 1)), round(8 * n_rows**0.25)), 2)


def _agreeing_covers(surveys: Sequence[Survey], size: int) -> Iterator[Cover]:
    """Covers that voted for the answer, one of each region at a time. Clear ones of about `size` come first."""
    n_rows = sum(len(survey.region.rows) for survey in surveys)
    rankings = [survey.ranked_covers(size * len(survey.region.rows) / n_rows) for survey in surveys]
    for rank in range(max(map(len, rankings))):
        yield _joined(surveys, [covers[rank % len(covers)] for covers in rankings])


def _new_covers(surveys: Sequence[Survey], n_charts: int, rng: np.random.Generator) -> Iterator[Cover]:
    """New covers without end. The regions share the `n_charts` as they share the rows."""
    n_rows = np.array([0 if survey.ladder is None else len(survey.region.rows) for survey in surveys])
    if not len(surveys) <= n_charts <= n_rows.sum() / _LEAST_ROWS_PER_CHART:
        return
    bounds = np.r_[0, n_rows.cumsum()] / n_rows.sum() * (n_charts - len(surveys))
    counts = 1 + np.diff(bounds.round()).astype(int)
    while True:
        yield _joined(surveys, [survey.cover(n, rng) for survey, n in zip(surveys, counts, strict=True)])


def _joined(surveys: Sequence[Survey], covers: Sequence[Cover]) -> Cover:
    regions = [survey.region for survey in surveys]
    in_frame = [region.in_data_frame(cover) for region, cover in zip(regions, covers, strict=True)]
    return join_covers(in_frame, [region.rows for region in regions])


def _softened(cover: Cover, factor: float) -> Cover:
    """The same gate, with its logits divided by `factor`."""
    offsets = None if cover.offsets is None else cover.offsets / factor
    return Cover(cover.centres, factor * cover.temperature, offsets)
