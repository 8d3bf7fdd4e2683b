"""The reasons not to rely on an answer. Each names its cause, and gives only advice that can help.

Those here come from the votes, and from the rows' number and thickness. `controls.py` has the others.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fastatlas.fitting.controls import failed_controls
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.ladder import Ladder
from fastatlas.fitting.survey import Survey
from fastatlas.fitting.votes import BELIEVED, DOUBTED, is_closed, support
from fastatlas.geometry.copies import LEAST_DISTINCT_ROWS
from fastatlas.topology.persistence import Betti

# The margin that a reliable answer needs. Less would call more right answers reliable, and some wrong ones.
_SURE_MARGIN = 1.5
# A coarse cover can pinch a tube shut, and a fine one can tear a surface. Either gives features that no
# closed curve or surface has, so such an answer needs a larger margin.
_SURE_MARGIN_IF_NOT_CLOSED = 3.0
# With fewer distinct rows a hole can hide between them: on a surface, a curve, and an evenly spaced curve.
_SURFACE_ROWS, _CURVE_ROWS, _EVEN_CURVE_ROWS = 800, 100, 50
_MOST_DOUBTS = 8  # then the other regions are not checked, since nobody would read on


def find_doubts(
    surveys: Sequence[Survey], dataset: Dataset, chart_dim: int | None, rng: np.random.Generator
) -> list[str]:
    """The doubts about the answer of `surveys`, one for each region. `chart_dim` is the user's, if given."""
    doubts = list(_about_the_rows(surveys, dataset, chart_dim))
    prefix = "In one piece of the data: " if len(surveys) > 1 else ""
    for survey in surveys:
        doubts += [prefix + doubt for doubt in _about_a_region(survey, chart_dim, rng)]
        if len(set(doubts)) >= _MOST_DOUBTS:
            break
    return list(dict.fromkeys(doubts))  # several regions may raise the same one


def layer_differs(shown: Betti, answer: Betti, n_charts: int | None, top_k: int | None) -> str:
    """The doubt about a layer whose own W does not show the covers' `answer`. The options are the user's."""
    options = [name for name, value in (("n_charts", n_charts), ("top_k", top_k)) if value is not None]
    advice = f"Change {' or '.join(options)}, or leave it unset." if options else "Another seed may find one."
    return (
        f"The covers give {answer}, but no gate was found that shows it. The layer's own W gives {shown}, "
        f"and the nerve and the barcode are the layer's. {advice}"
    )


def _about_the_rows(surveys: Sequence[Survey], dataset: Dataset, chart_dim: int | None) -> Iterator[str]:
    if dataset.lacks_digits:
        yield "The rows differ only in the last digits of float32. Subtract their mean before rounding."
    if dataset.regions.nearly_touch:
        yield (
            "Some pieces are only a few row spacings apart. The gap may be chance, or lie between the scan "
            "lines of one surface. More rows, spread evenly, would settle it."
        )

    if (chart_dim or max(survey.dimension() for survey in surveys)) > 1:
        needed = _SURFACE_ROWS
    elif all(survey.ladder and survey.ladder.is_evenly_spaced for survey in surveys):
        needed = _EVEN_CURVE_ROWS
    else:
        needed = _CURVE_ROWS
    if dataset.n_distinct < needed:
        yield (
            f"{dataset.n_distinct} distinct rows are too few to be sure of any shape. Use at least {needed}. "
            "Rows within a ten-thousandth of the data's radius count as one."
        )


def _about_a_region(survey: Survey, chart_dim: int | None, rng: np.random.Generator) -> Iterator[str]:
    if survey.ladder is None:
        if len(survey.region.rows.unique(dim=0)) >= LEAST_DISTINCT_ROWS:
            yield "It is too small beside the rest to show a loop, if it has one. Fit its rows alone."
        return
    yield from _weak_support(survey, survey.ladder)
    yield from _finer_covers_differ(survey, survey.ladder)
    yield from _too_thick(survey, chart_dim)
    yield from failed_controls(survey, survey.ladder, rng)


def _weak_support(survey: Survey, ladder: Ladder) -> Iterator[str]:
    is_plain = not any(survey.betti[1:]) or is_closed(survey.betti, 1) or is_closed(survey.betti, 2)
    if not survey.votes:
        yield "Every cover is too dense to read. Keep fewer dimensions, as by PCA."
    elif survey.margin < (_SURE_MARGIN if is_plain else _SURE_MARGIN_IF_NOT_CLOSED):
        sums = support(survey.votes)
        rivals = sorted(set(sums) - {survey.betti}, key=lambda betti: (-sums[betti], betti))
        others = f" Others give {' or '.join(map(str, rivals[:2]))}." if rivals else ""
        yield (
            f"The support for {survey.betti} is weak: it comes from {len(survey.agreeing)} of "
            f"{len(survey.votes)} covers.{others} {_advice(survey, ladder)}"
        )


def _finer_covers_differ(survey: Survey, ladder: Ladder) -> Iterator[str]:
    """Features that only finer covers see cast doubt sooner than features that they miss.

    That is because the finest covers have so few rows in a chart that chance gaps cut their loops, and
    noise fills their holes.
    """
    finest = max((vote.n_charts for vote in survey.agreeing), default=0)
    finer = support([vote for vote in survey.votes if vote.n_charts > finest])
    with_new_features = {betti: finer[betti] for betti in finer if any(np.greater(betti, survey.betti))}
    is_clean = survey.region.thickness.is_curve_or_surface()
    if sum(with_new_features.values()) >= DOUBTED:
        rival = max(with_new_features, key=lambda betti: finer[betti])
    elif is_clean and max(finer.values(), default=0) > survey.margin * BELIEVED:
        rival = max(finer, key=lambda betti: finer[betti])
    else:
        return
    advice = _advice(survey, ladder)
    yield f"Covers of up to {finest} charts give {survey.betti}, but finer ones give {rival}. {advice}"


def _advice(survey: Survey, ladder: Ladder) -> str:
    less_noise = "" if survey.region.thickness.is_curve_or_surface() else " So may less noise."
    return ladder.way_to_finer_covers() + less_noise


def _too_thick(survey: Survey, chart_dim: int | None) -> Iterator[str]:
    """Covers cannot see an error that they all share. Noise fills holes and joins parts in all of them.

    Neither leaves a closed curve or a closed surface, so those answers stand.
    """
    thin_dim = survey.region.thickness.lowest_thin_dim()
    if chart_dim is None:
        is_thin = survey.region.thickness.is_curve_or_surface()
    else:
        is_thin = (thin_dim or survey.region.points.shape[1]) <= chart_dim

    dim = chart_dim or survey.dimension()
    if chart_dim is not None and thin_dim == chart_dim + 1:
        yield f"The rows lie on a shape of more dimensions. Try chart_dim={thin_dim}, or leave it unset."
    elif not is_thin and not is_closed(survey.betti, dim):
        yield (
            f"The rows are too thick to be sure of {survey.betti}: noise like this can hide a loop or void, "
            "and join parts that are close. Less noise would settle it. If the rows are clean, and fill a "
            "plane or a solid, give its dimension as chart_dim."
        )
