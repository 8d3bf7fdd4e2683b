"""The reasons not to rely on an answer. Each names its cause, and gives only advice that can help.

Those here come from the votes, and from the rows' number and thickness. `controls.py` has the others.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fastatlas.fitting.controls import failed_controls
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.ladder import MOST_ROWS, Ladder
from fastatlas.fitting.survey import Survey, total_betti
from fastatlas.fitting.votes import BELIEVED, DOUBTED, is_closed, support, winner
from fastatlas.geometry.copies import LEAST_DISTINCT_ROWS
from fastatlas.topology.persistence import Betti

# The margin that a reliable answer needs. Less would call more right answers reliable, and some wrong ones.
_SURE_MARGIN = 1.5
# A coarse cover can pinch a tube shut, and a fine one can tear a surface. Either gives features that no
# closed curve or surface has, so such an answer needs a larger margin.
_SURE_MARGIN_IF_NOT_CLOSED = 3.0
# The distinct rows that a piece needs: a surface, a blob, a curve, and an evenly spaced curve. Among fewer, a
# hole can hide, and chance can open a gap.
_SURFACE_ROWS, _BLOB_ROWS, _CURVE_ROWS, _EVEN_CURVE_ROWS = 800, 500, 100, 50
_ROWS_THAT_KEEP_A_VOID = 7  # in each chart. With fewer, chance gaps open a closed surface
_MOST_DOUBTS = 8  # then the other regions are not checked, since nobody would read on


def find_doubts(
    surveys: Sequence[Survey], dataset: Dataset, chart_dim: int | None, rng: np.random.Generator
) -> list[str]:
    """The doubts about the answer of `surveys`, one for each region. `chart_dim` is the user's, if given."""
    doubts = [*_about_the_rows(dataset), *_too_few_rows(surveys, chart_dim)]
    raised_by: dict[str, list[Survey]] = defaultdict(list)  # several regions may raise the same doubt
    for survey in surveys:
        for doubt in _about_a_region(survey, chart_dim, rng):
            raised_by[doubt].append(survey)
        if len(raised_by) >= _MOST_DOUBTS:
            break
    return doubts + [_where(raisers, surveys) + doubt for doubt, raisers in raised_by.items()]


def _where(raisers: Sequence[Survey], surveys: Sequence[Survey]) -> str:
    """The start of a doubt that the `raisers` have, among all the `surveys`."""
    if len(surveys) == 1:
        return ""
    if len(raisers) > 1:
        return f"In {len(raisers)} of the pieces: "
    share = len(raisers[0].region.rows) / sum(len(survey.region.rows) for survey in surveys)
    return f"In the piece that holds {share:.1%} of the rows: "


def layer_differs(shown: Betti, answer: Betti, n_charts: int | None, top_k: int | None) -> str:
    """The doubt about a layer whose own W does not show the covers' `answer`. The options are the user's."""
    if options := [name for name, value in (("n_charts", n_charts), ("top_k", top_k)) if value is not None]:
        advice = f"Change {' or '.join(options)}, or leave it unset."
    elif answer[0] > 1:
        advice = "Fit each piece alone, which gives it a gate at its own scale."
    else:
        advice = "More rows make one easier to find."
    return (
        f"The covers give {answer}, but no gate was found that shows it. The layer's own W gives {shown}, "
        f"and the nerve and the barcode are the layer's. {advice}"
    )


def _about_the_rows(dataset: Dataset) -> Iterator[str]:
    if dataset.lacks_digits:
        yield "The rows differ only in the last digits of float32. Subtract their mean before rounding."
    if dataset.regions.nearly_touch:
        yield (
            "Some pieces are only a few row spacings apart. The gap may be chance, or lie between the scan "
            "lines of one surface. More rows, spread evenly, would settle it."
        )


def _too_few_rows(surveys: Sequence[Survey], chart_dim: int | None) -> Iterator[str]:
    """A doubt about the smallest piece that has too few rows.

    A point, such as many copies of one row, needs no more rows if it stands beside something else.
    """
    judged = [survey for survey in surveys if not survey.region.is_point] or surveys
    counts = [(survey.rows_in_smallest_piece, _rows_needed(survey, chart_dim)) for survey in judged]
    if too_few := [(n_rows, needed) for n_rows, needed in counts if n_rows < needed]:
        n_rows, needed = min(too_few)
        piece = "The data" if total_betti(surveys)[0] == 1 else "One piece"
        yield (
            f"{piece} has {n_rows} distinct rows, too few to be sure of its shape. Use at least {needed}. "
            "Rows that are nearer than a ten-thousandth of its size count as one."
        )


def _rows_needed(survey: Survey, chart_dim: int | None) -> int:
    if (chart_dim or survey.dimension()) > 1:
        return _BLOB_ROWS if survey.is_blob else _SURFACE_ROWS
    return _EVEN_CURVE_ROWS if survey.ladder and survey.ladder.is_evenly_spaced else _CURVE_ROWS


def _about_a_region(survey: Survey, chart_dim: int | None, rng: np.random.Generator) -> Iterator[str]:
    if survey.ladder is None:
        if survey.region.n_distinct >= LEAST_DISTINCT_ROWS:
            yield "It is too small beside the rest to show a loop, if it has one. Fit its rows alone."
        return
    yield from _weak_support(survey, survey.ladder)
    yield from _finer_covers_differ(survey, survey.ladder)
    yield from _finer_covers_open_a_void(survey, survey.ladder)
    yield from _too_thick(survey, chart_dim)
    yield from failed_controls(survey, survey.ladder, rng)


def _weak_support(survey: Survey, ladder: Ladder) -> Iterator[str]:
    is_plain = not any(survey.betti[1:]) or is_closed(survey.betti, 1) or is_closed(survey.betti, 2)
    needed = _SURE_MARGIN if is_plain else _SURE_MARGIN_IF_NOT_CLOSED
    if not survey.votes:
        yield "Every cover is too dense to read. Keep fewer dimensions, as by PCA."
    elif survey.margin < needed:
        sums = support(survey.votes)
        rivals = sorted(set(sums) - {survey.betti}, key=lambda betti: (-sums[betti], betti))
        others = f" Others give {' or '.join(map(str, rivals[:2]))}." if rivals else ""
        yield (
            f"The support for {survey.betti} is weak: its margin is under {needed:g}. It comes from "
            f"{len(survey.agreeing)} of {len(survey.votes)} covers.{others} {_advice(survey, ladder)}"
        )


def _finer_covers_differ(survey: Survey, ladder: Ladder) -> Iterator[str]:
    """Features that only finer covers see cast doubt sooner than features that they miss.

    That is because the finest covers have so few rows in a chart that chance gaps cut their loops, and
    noise fills their holes.
    """
    finest = survey.finest_agreeing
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


def _finer_covers_open_a_void(survey: Survey, ladder: Ladder) -> Iterator[str]:
    """Coarse covers span a small hole in a surface, and so seal a void that is open."""
    largest = min(len(survey.region.rows), MOST_ROWS) / _ROWS_THAT_KEEP_A_VOID
    finer = [vote for vote in survey.votes if survey.finest_agreeing < vote.n_charts <= largest]
    opening = [vote for vote in finer if vote.betti[2] < survey.betti[2]]
    if survey.region.thickness.is_curve_or_surface() and sum(vote.clarity for vote in opening) >= BELIEVED:
        yield (
            f"Covers of up to {survey.finest_agreeing} charts give {survey.betti}, but finer ones find a "
            f"small hole in the surface, and give {winner(opening)}. {ladder.way_to_finer_covers()}"
        )


def _advice(survey: Survey, ladder: Ladder) -> str:
    less_noise = "" if survey.region.thickness.is_curve_or_surface() else " So may less noise."
    return ladder.way_to_finer_covers() + less_noise


def _too_thick(survey: Survey, chart_dim: int | None) -> Iterator[str]:
    """Covers cannot see an error that they all share. Noise fills holes and joins parts in all of them.

    Neither leaves a closed curve or a closed surface, so those answers stand. A control looks for the tails
    that tell a loop from a closed curve.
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
            "line, a plane or a solid, give its dimension as chart_dim."
        )
