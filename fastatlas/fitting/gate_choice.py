"""The cover that the layer gets: one whose own W shows the data's shape to `read_topology`."""

from collections.abc import Iterator

import numpy as np

from fastatlas.fitting.covers import draw, filtration
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.survey import Survey
from fastatlas.geometry import Cover, find_cover
from fastatlas.topology.plateaus import Betti
from fastatlas.topology.reading import Topology

_ROWS_PER_PARAMETER = 12  # for each of a chart's d + 1 vectors
_TEMPERATURES = (1, 0.5, 2)  # multiples of a cover's own


def clarity(reading: Topology, wanted: Betti | None) -> float:
    """0 for another answer, and 1 for one so clear that other rows will show it too, or if any will do."""
    if wanted is None or reading.betti != wanted:
        return float(wanted is None)
    return min(reading.agreement / 0.95 if reading.margin is None else reading.margin / 1.3, 1)


def choose_gate(
    dataset: Dataset,
    survey: Survey,
    chart_dim: int,
    n_charts: int | None,
    top_k: int | None,
    backend: str,
    rng: np.random.Generator,
) -> Cover:
    """Plain k-means reconstructs best, so it is taken if it shows the survey's answer; else an even one."""
    witnesses = dataset.in_frame(dataset.witnesses)

    def clarity_of(cover: Cover) -> float:
        return clarity(filtration(witnesses, cover, backend, top_k).read(insist=True), survey.wanted)

    size = n_charts or max(_default_size(len(dataset.training), chart_dim), top_k or 1)
    best = find_cover(dataset.in_frame(dataset.training), size, int(rng.integers(2**62)))
    if survey.wanted is None or (clearest := clarity_of(best)) == 1:
        return best
    for cover in _even_covers(survey, n_charts, top_k, rng):
        if (found := clarity_of(cover)) > clearest:
            best, clearest = cover, found
        if clearest == 1:
            break
    return best


def _default_size(n_rows: int, chart_dim: int) -> int:
    return max(min(n_rows // (_ROWS_PER_PARAMETER * (chart_dim + 1)), round(8 * n_rows**0.25)), 2)


def _even_covers(
    survey: Survey, n_charts: int | None, top_k: int | None, rng: np.random.Generator
) -> Iterator[Cover]:
    """The survey's own covers, the most convinced first, or fresh ones of the right size."""
    covers = []
    if n_charts is None:
        pairs = zip(survey.covers, survey.verdict.answers, strict=True)
        agreeing = [(cover, each.margin) for cover, each in pairs if each and each.betti == survey.wanted]
        covers = [cover for cover, _ in sorted(agreeing, key=lambda pair: -pair[1])]
    elif 4 * n_charts <= sum(len(piece.rows) for piece in survey.pieces):
        covers = [draw(survey.pieces, n_charts, rng)[0] for _ in range(3)]
    for factor in _TEMPERATURES:
        for cover in covers:
            if cover.offsets is not None:
                cover = cover._replace(offsets=cover.offsets / factor)
            if len(cover.centres) >= (top_k or 1) and n_charts in (None, len(cover.centres)):
                yield cover._replace(temperature=factor * cover.temperature)
