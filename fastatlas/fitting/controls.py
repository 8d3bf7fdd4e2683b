"""Controls: second looks at the rows, for the errors that all the covers of a survey would share."""

from collections.abc import Iterator

import numpy as np
import torch

from fastatlas.fitting.ladder import USUAL_ROWS, Ladder
from fastatlas.fitting.region import SAMPLE_ROWS, Region
from fastatlas.fitting.survey import Survey
from fastatlas.fitting.votes import BELIEVED, DOUBTED, is_closed, support, winner
from fastatlas.geometry.dimension import CLEAN, sparse_part_is_thick
from fastatlas.geometry.independence import columns_depend
from fastatlas.geometry.slices import has_hollow_slices
from fastatlas.geometry.tails import has_tails

_SLICES_PER_LOOP = 8
_COVERS_OF_HALF = 3
# Columns are rescaled if the widest spreads this many times as far as the narrowest. A milder squeeze hides
# nothing that the finer covers cannot see.
_UNEVEN_COLUMNS = 4.0
_RESCALED_SIZES = slice(1, 11, 2)  # of the ladder's. The finest would take longer than all these together


def failed_controls(survey: Survey, ladder: Ladder, rng: np.random.Generator) -> Iterator[str]:
    """A doubt for each control that the answer of `survey` fails. `ladder` is the survey's."""
    yield from _shuffle_columns(survey, rng)
    yield from _slice_curve(survey, ladder, rng)
    yield from _look_at_sparse_rows(survey)
    yield from _halve_rows(survey, ladder, rng)
    yield from _rescale_columns(survey, rng)
    yield from _look_for_tails(survey, ladder, rng)


def _shuffle_columns(survey: Survey, rng: np.random.Generator) -> Iterator[str]:
    """Columns whose values pile up at both ends fill a box with a dense rim, which can pass for a shape."""
    if not any(survey.betti[1:]) or survey.region.thickness.is_curve_or_surface():
        return
    if not columns_depend(survey.region.rows[:SAMPLE_ROWS], rng):
        yield (
            f"The rows cannot be told from the same rows with each column shuffled, so {survey.betti} may "
            "come from the spread of the single columns. If the columns do depend on each other, more rows "
            "will show it."
        )


def _slice_curve(survey: Survey, ladder: Ladder, rng: np.random.Generator) -> Iterator[str]:
    """A tube that is thinner than a chart reads as a curve."""
    _, loops, voids = survey.betti
    curve_sizes = _curve_sizes(survey)
    if voids or not (curve_sizes or (loops and survey.region.thickness.lowest_thin_dim() != 2)):
        return
    n_slices = max([_SLICES_PER_LOOP * loops, *curve_sizes])
    if has_hollow_slices(ladder.resample(n_slices, rng), n_slices, rng):
        yield (
            f"The rows read as a curve, {survey.betti}, but its slices are hollow. It may be a thin tube, "
            f"with more loops and a void. {ladder.way_to_finer_covers()}"
        )


def _look_at_sparse_rows(survey: Survey) -> Iterator[str]:
    """Where a surface's rows thin out, the graph caps a tube's open end, and closes a handle."""
    region = survey.region
    if region.thickness.lowest_thin_dim() == 2 and sparse_part_is_thick(region.points[:USUAL_ROWS]):
        yield (
            "Where the rows are sparsest, their neighbours reach across the shape. That can close an open "
            "end or a hole. More rows in the sparse parts would settle it, and so would cutting those off."
        )


def _halve_rows(survey: Survey, ladder: Ladder, rng: np.random.Generator) -> Iterator[str]:
    """One wide chance gap cuts a curve in every cover. Among half the rows, neighbours reach twice as far."""
    sizes = _curve_sizes(survey)[:_COVERS_OF_HALF]
    if not sizes or ladder.is_evenly_spaced or survey.region.thickness.lowest_thin_dim() != 1:
        return
    points = survey.region.points[:USUAL_ROWS]
    votes = Ladder(points[: len(points) // 2]).votes(sizes, rng)
    pieces, loops, _ = survey.betti
    bridging = [vote for vote in votes if vote.betti[0] < pieces or vote.betti[1] > loops]
    if sum(vote.clarity for vote in bridging) >= DOUBTED:
        yield (
            f"The curve has a gap that is only a few row spacings wide. With it the shape is {survey.betti}, "
            f"and without it {winner(bridging)}. More rows would show whether the gap is chance."
        )


def _rescale_columns(survey: Survey, rng: np.random.Generator) -> Iterator[str]:
    """Read the rows again, with all columns at the same spread.

    That also magnifies columns which hold only noise. So another answer counts only if such noise cannot
    explain it: new features that are closed or on thin rows, or fewer features on a clean curve.
    """
    rows = survey.region.rows[:SAMPLE_ROWS]
    spreads = rows.std(0)
    varies = spreads > torch.finfo(rows.dtype).eps * rows.abs().amax(0)
    if not varies.any() or spreads.max() < _UNEVEN_COLUMNS * spreads[varies].min():
        return
    rescaled = Region(rows[:, varies] / spreads[varies])
    ladder = Ladder(rescaled.points)
    votes = ladder.votes(ladder.sizes[_RESCALED_SIZES], rng)
    betti = winner(votes)
    if betti == survey.betti or support(votes).get(betti, 0.0) < BELIEVED:
        return

    if any(np.greater(betti, survey.betti)):
        # A curve times a column of noise is a thin tube, whose faded ends the graph caps into a void.
        is_open_and_thin = rescaled.thickness.is_curve_or_surface() and not betti[2]
        counts = is_open_and_thin or is_closed(betti, 1) or is_closed(betti, 2)
    else:
        counts = rescaled.thickness.lowest_thin_dim() == 1
    if counts:
        yield (
            f"The columns' units decide the answer: it is {survey.betti} as they are, and {betti} with each "
            f"divided by its standard deviation. Column {int(spreads.argmax())} (from 0) spreads most. If "
            "the units differ, rescale the columns."
        )


def _look_for_tails(survey: Survey, ladder: Ladder, rng: np.random.Generator) -> Iterator[str]:
    """Noise that joins two arcs in two places makes a loop, from which the rest of each arc stands out."""
    if survey.betti != (1, 1, 0) or survey.dimension() != 1:
        return
    is_noisy = survey.region.thickness.around(1) >= CLEAN and not ladder.is_evenly_spaced
    if is_noisy and has_tails(ladder.resample(ladder.sizes[0], rng)):
        yield (
            "The loop has tails, so the rows are no closed curve. Noise can make such a loop, by joining "
            "parts that are close. Less noise would settle it."
        )


def _curve_sizes(survey: Survey) -> list[int]:
    """The sizes of the covers that give the answer, and whose charts follow each other in single file."""
    return [vote.n_charts for vote in survey.agreeing if vote.is_curve]
