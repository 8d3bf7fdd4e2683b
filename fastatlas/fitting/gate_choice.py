"""The cover that the layer gets, and the window of thresholds in which its own W shows the data's shape."""

import math
from collections.abc import Iterator

import numpy as np

from fastatlas.fitting.covers import filtration
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.survey import Survey
from fastatlas.fitting.verdict import TAUS
from fastatlas.geometry import Cover, find_cover
from fastatlas.topology.reading import DEFAULT_WINDOW, Window

_ROWS_PER_PARAMETER = 12  # for each of a chart's d + 1 vectors
_WINDOW_LENGTH = 12  # in steps of TAUS, as long as the default window
_LONG_ENOUGH = 8
_SHARPENING = 1.4  # -log tau of a feature goes as about the temperature to the power -1 / 1.4


def choose_gate(
    dataset: Dataset,
    survey: Survey,
    chart_dim: int,
    n_charts: int | None,
    top_k: int | None,
    backend: str,
    rng: np.random.Generator,
) -> tuple[Cover, Window]:
    """Plain k-means reconstructs best, so it is taken if it shows the survey's answer. Else an even cover is.

    Where a temperature can bring that answer into the default window, it does, so that `read_topology` on
    the saved layer's W needs no further argument.
    """
    witnesses = dataset.in_frame(dataset.witnesses)

    def suits_default_window(cover: Cover, agreement: float) -> bool:
        found = filtration(witnesses, cover, DEFAULT_WINDOW[0], backend, top_k)
        reading = found.read(found.affordable(DEFAULT_WINDOW))
        return reading.betti == survey.wanted and reading.agreement >= agreement

    size = n_charts or max(_default_size(len(dataset.training), chart_dim), top_k or 1)
    plain = find_cover(dataset.in_frame(dataset.training), size, int(rng.integers(2**62)))
    if survey.wanted is None or suits_default_window(plain, 0.95):
        return plain, DEFAULT_WINDOW

    best, plateau = plain, range(0)
    for cover in _even_covers(survey, n_charts, top_k, rng):
        curve = filtration(witnesses, cover, TAUS[-1], backend, top_k).persistence.betti(TAUS)
        run = _longest_run((curve == survey.wanted).all(axis=1).tolist())
        if len(run) > len(plateau):
            best, plateau = cover, run
        if len(plateau) >= _LONG_ENOUGH:
            break
    if not plateau:
        return plain, DEFAULT_WINDOW

    plateau = plateau[: _WINDOW_LENGTH + 4]
    window = float(TAUS[plateau[-1]]), float(TAUS[plateau[0]])
    shift = _middle(window) / _middle(DEFAULT_WINDOW)
    shifted = best._replace(temperature=best.temperature * shift**_SHARPENING)
    return (shifted, DEFAULT_WINDOW) if suits_default_window(shifted, 0.7) else (best, window)


def _default_size(n_rows: int, chart_dim: int) -> int:
    return max(min(n_rows // (_ROWS_PER_PARAMETER * (chart_dim + 1)), round(8 * n_rows**0.25)), 2)


def _even_covers(
    survey: Survey, n_charts: int | None, top_k: int | None, rng: np.random.Generator
) -> Iterator[Cover]:
    """The survey's own covers, the most convinced first, and fresh ones of the right size."""
    if n_charts is None:
        ranked = [survey.covers[index] for index in np.argsort(-survey.verdict.lengths, kind="stable")]
        yield from (cover for cover in ranked if len(cover.centres) >= (top_k or 1))
    elif 4 * n_charts <= len(survey.maker.points):
        yield from (survey.maker.draw(n_charts, rng) for _ in range(3))


def _longest_run(flags: list[bool]) -> range:
    best, start = range(0), 0
    for position, flag in enumerate(flags):
        if not flag:
            start = position + 1
        elif position + 1 - start > len(best):
            best = range(start, position + 1)
    return best


def _middle(window: Window) -> float:
    return math.sqrt(math.log(window[0]) * math.log(window[1]))
