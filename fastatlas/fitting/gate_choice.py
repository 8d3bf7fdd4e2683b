"""Choosing the layer's gate: one whose own W shows the covers' answer to `read_topology`."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.gate_reading import gate_filtration
from fastatlas.fitting.region import SAMPLE_ROWS, Region
from fastatlas.fitting.survey import Survey, total_betti
from fastatlas.fitting.votes import Vote
from fastatlas.geometry import Cover, find_cover
from fastatlas.geometry.neighbours import NEIGHBOURS, SURFACE_NEIGHBOURS, Neighbours, find_neighbours
from fastatlas.geometry.regions import join_covers
from fastatlas.geometry.shortcuts import has_shortcuts
from fastatlas.topology.reading import Topology

_ROWS_PER_VECTOR = 12  # for each of a chart's d + 1 vectors. Fewer would overfit
# Before each further cover, the search stops if it has found this much clarity. A longer list would find a
# gate more often, and take longer when there is none.
_ENOUGH_CLARITY = (1, 1, 0.8, 0.8, 0.6, 0.6, 0.4, 0.4, 0.2, 0.2, 0.1, 0.1)
_MOST_CHARTS_TRIED = 6000  # in all those covers together, since large ones are slow to read
_TEMPERATURE_FACTORS = (1, 0.5, 2, 4)  # that each cover is tried with
_RELATIVE_SIZES = (1, 2, 0.6, 3, 6, 1.4)  # of new covers
_MOST_TRAINED_CHARTS = 512  # training holds [rows, charts] several times
# A vote that is wholly clear ranks like an unclear one whose size is e to this power times nearer the wish.
_WORTH_OF_CLARITY = 3.0
_LEAST_ROWS_PER_CHART = 4  # of a new cover
# A reading is clear if this share of a fixed window gives it, or if it has this margin over chance.
_CLEAR_AGREEMENT, _CLEAR_MARGIN = 0.95, 1.3
_LEAST_CLARITY = 0.01  # of a reading that gives the answer with no margin, or through shortcuts


def clarity(reading: Topology, surveys: Sequence[Survey]) -> float:
    """How clearly a gate's `reading` shows the surveys' answer, from 0 to 1.

    At 1, other rows will show it too.
    """
    if reading.betti != total_betti(surveys):
        return 0.0
    if all(survey.is_blob for survey in surveys):
        return 1.0  # there is no shape to keep sharp at the cost of error
    if reading.margin is None:
        return min(reading.agreement / _CLEAR_AGREEMENT, 1.0)
    return min(max(reading.margin / _CLEAR_MARGIN, _LEAST_CLARITY), 1.0)


def choose_gate(
    dataset: Dataset,
    surveys: Sequence[Survey],
    chart_dim: int,
    n_charts: int | None,
    top_k: int | None,
    backend: str,
    rng: np.random.Generator,
) -> Cover:
    """The first cover that shows the surveys' answer clearly, or else the clearest, in the dataset's frame.

    Plain k-means reconstructs best, so it is tried first. The covers that voted for the answer come next.
    """
    rows = dataset.in_frame(dataset.overlap_rows)
    n_rows = dataset.n_distinct or len(dataset.training)
    size = n_charts or max(_default_size(n_rows, chart_dim), top_k or 1, len(surveys))
    sheets = [_graph_of_a_sheet(survey.region) for survey in surveys if survey.is_sheet]

    def clarity_of(cover: Cover) -> float:
        reading = gate_filtration(rows, cover, backend, top_k).read(insist=True)
        found = clarity(reading, surveys)
        if found and any(has_shortcuts(sheet, cover, reading.nerve.edges) for sheet in sheets):
            return _LEAST_CLARITY
        return found

    best = find_cover(dataset.in_frame(dataset.training), size, int(rng.integers(2**62)))
    clearest = clarity_of(best)

    shares = _share_out(size, surveys)
    is_exact = n_charts is not None
    of_regions = [_region_covers(*pair, is_exact, rng) for pair in zip(surveys, shares, strict=True)]
    n_charts_tried = 0
    for enough in _ENOUGH_CLARITY:
        if clearest >= enough or n_charts_tried >= _MOST_CHARTS_TRIED or not all(shares):
            break
        cover = _joined(surveys, [next(covers) for covers in of_regions])
        n_charts_tried += len(cover.centres)
        if len(cover.centres) < (top_k or 1) or n_charts not in (None, len(cover.centres)):
            continue
        for factor in _TEMPERATURE_FACTORS:
            softened = _softened(cover, factor)
            found = clarity_of(softened)
            if found > clearest:
                best, clearest = softened, found
            if clearest == 1:
                break
    return best


def _graph_of_a_sheet(region: Region) -> Neighbours:
    is_surface = region.thickness.lowest_thin_dim() == 2
    return find_neighbours(region.rows[:SAMPLE_ROWS], SURFACE_NEIGHBOURS if is_surface else NEIGHBOURS)


def _default_size(n_rows: int, chart_dim: int) -> int:
    return max(min(n_rows // (_ROWS_PER_VECTOR * (chart_dim + 1)), round(8 * n_rows**0.25)), 2)


def _share_out(n_charts: int, surveys: Sequence[Survey]) -> list[int]:
    """How many of `n_charts` each region gets: one, and then as many as its share of the rows.

    It is none, if there are more regions than charts or too few rows to draw so many charts from.
    """
    n_rows = np.array([0 if survey.ladder is None else len(survey.region.rows) for survey in surveys])
    n_spare = n_charts - len(surveys)
    if not 0 <= n_spare <= n_rows.sum() / _LEAST_ROWS_PER_CHART:
        return [0] * len(surveys)
    bounds = np.r_[0, n_rows.cumsum()] / max(n_rows.sum(), 1) * n_spare
    return [1 + int(count) for count in np.diff(bounds.round())]


def _region_covers(
    survey: Survey, n_charts: int, is_exact: bool, rng: np.random.Generator
) -> Iterator[Cover]:
    """Covers of one region, without end. Unless `is_exact`, `n_charts` is only a wish.

    Covers with a distance gate take turns with covers whose gate is trained, which cost more.
    """
    ladder = survey.ladder
    if ladder is None or (is_exact and n_charts == 1):
        yield from itertools.repeat(Cover(torch.zeros_like(survey.region.points[:1]), math.inf))
        return

    def rank(vote: Vote) -> float:
        return abs(math.log(vote.n_charts / n_charts)) - _WORTH_OF_CLARITY * vote.clarity

    voters = [] if is_exact else [vote.cover for vote in sorted(survey.agreeing, key=rank)]
    for relative_size in itertools.cycle(_RELATIVE_SIZES):
        size = n_charts if is_exact else min(max(round(relative_size * n_charts), 2), ladder.sizes[-1])
        yield voters.pop(0) if voters else ladder.cover(size, rng)
        if size <= _MOST_TRAINED_CHARTS:
            yield ladder.trained_cover(size, rng)


def _joined(surveys: Sequence[Survey], covers: Sequence[Cover]) -> Cover:
    regions = [survey.region for survey in surveys]
    in_frame = [region.in_data_frame(cover) for region, cover in zip(regions, covers, strict=True)]
    return join_covers(in_frame, [region.rows for region in regions])


def _softened(cover: Cover, factor: float) -> Cover:
    """The same gate, with its logits divided by `factor`."""
    offsets = None if cover.offsets is None else cover.offsets / factor
    return Cover(cover.centres, factor * cover.temperature, offsets)
