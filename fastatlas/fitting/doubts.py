"""The reasons not to rely on an answer. Each names its cause, and gives only advice that can help."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.ladder import USUAL_ROWS, Ladder
from fastatlas.fitting.region import SAMPLE_ROWS, Region
from fastatlas.fitting.survey import Survey
from fastatlas.fitting.votes import BELIEVED, is_closed, support, winner
from fastatlas.geometry.copies import LEAST_DISTINCT_ROWS
from fastatlas.geometry.independence import columns_depend
from fastatlas.geometry.slices import has_hollow_slices
from fastatlas.topology.persistence import Betti

# The margin that a reliable answer needs. Less would call more right answers reliable, and some wrong ones.
_SURE_MARGIN = 1.5
# A coarse cover can pinch a tube shut, and a fine one can tear a surface. Either gives features that no closed
# curve or surface has, so such an answer needs a larger margin.
_SURE_MARGIN_IF_OPEN = 3.0
# Finer covers cast doubt if their own answer has this much support. Less would let one stray cover do so.
_RIVAL_SUPPORT = 1.0
# With fewer distinct rows, a hole can hide between them: on a surface, on a curve, and on an evenly spaced curve.
_SURFACE_ROWS, _CURVE_ROWS, _EVEN_CURVE_ROWS = 800, 100, 50
# Columns are rescaled if the widest spreads this many times as far as the narrowest. A milder squeeze hides
# nothing that the finer covers cannot see.
_UNEVEN_COLUMNS = 4.0
_SLICES_PER_LOOP = 8
_COVERS_OF_HALF = 3


def find_doubts(
    surveys: Sequence[Survey], dataset: Dataset, chart_dim: int | None, rng: np.random.Generator
) -> list[str]:
    """The doubts about the answers of `surveys`, one for each region. `chart_dim` is the user's, if given."""
    doubts = list(_about_the_rows(surveys, dataset, chart_dim))
    for survey in surveys:
        prefix = "In one part of the data: " if len(surveys) > 1 else ""
        doubts += [prefix + doubt for doubt in _about_a_region(survey, chart_dim, rng)]
    return list(dict.fromkeys(doubts))  # many regions may raise the same one


def layer_differs(shown: Betti, answer: Betti, n_charts: int | None, top_k: int | None) -> str:
    """The doubt about a layer whose own W does not show the covers' `answer`. The options are the user's."""
    options = [name for name, value in (("n_charts", n_charts), ("top_k", top_k)) if value is not None]
    advice = f"Raise {' or '.join(options)}, or leave it unset." if options else "Another seed may find one."
    return (
        f"The covers give {answer}, but no gate was found that shows it. The layer's own W gives {shown}, and "
        f"the nerve and the barcode are the layer's. {advice}"
    )


def _about_the_rows(surveys: Sequence[Survey], dataset: Dataset, chart_dim: int | None) -> Iterator[str]:
    if dataset.lacks_digits:
        yield "The rows differ only in the last digits of float32. Subtract their mean before rounding."
    if dataset.regions.nearly_touch:
        yield (
            "Some pieces are only a few row spacings apart. The gap may be chance, or lie between the scan lines "
            "of one surface. More rows, spread evenly, would settle it."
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
            yield "A piece is too small beside the rest to show a loop, if it has one. Fit its rows alone."
        return
    doubts = (
        _weak_support(survey, survey.ladder),
        _finer_covers_differ(survey, survey.ladder),
        _too_thick(survey, chart_dim),
        _like_shuffled_columns(survey, rng),
        _hollow_slices(survey, survey.ladder, rng),
        _gap_may_be_chance(survey, survey.ladder, rng),
        _units_matter(survey, rng),
    )
    yield from filter(None, doubts)


def _weak_support(survey: Survey, ladder: Ladder) -> str | None:
    is_plain = not any(survey.betti[1:]) or is_closed(survey.betti, 1) or is_closed(survey.betti, 2)
    if survey.margin >= (_SURE_MARGIN if is_plain else _SURE_MARGIN_IF_OPEN):
        return None
    if not survey.votes:
        return "Every cover is too dense to read. Keep fewer dimensions, as by PCA."
    sums = support(survey.votes)
    rivals = sorted(set(sums) - {survey.betti}, key=lambda betti: -sums[betti])
    others = f"Others give {' or '.join(map(str, rivals[:2]))}." if rivals else "It hardly outlives chance."
    return (
        f"Only {len(survey.agreeing)} of {len(survey.votes)} covers give {survey.betti}. {others} "
        f"{_advice_to_settle(survey, ladder)}"
    )


def _finer_covers_differ(survey: Survey, ladder: Ladder) -> str | None:
    """Features that only finer covers see cast doubt sooner than features that they miss.

    That is because the finest covers have so few rows in a chart that chance gaps cut their loops.
    """
    finest = max((vote.n_charts for vote in survey.agreeing), default=0)
    finer = support([vote for vote in survey.votes if vote.n_charts > finest])
    with_new_features = {betti: finer[betti] for betti in finer if any(np.greater(betti, survey.betti))}
    if sum(with_new_features.values()) >= _RIVAL_SUPPORT:
        rival = max(with_new_features, key=lambda betti: finer[betti])
    elif max(finer.values(), default=0) > survey.margin * BELIEVED:
        rival = max(finer, key=lambda betti: finer[betti])
    else:
        return None
    return (
        f"Covers of up to {finest} charts give {survey.betti}, but finer ones give {rival}. "
        f"{_advice_to_settle(survey, ladder)}"
    )


def _advice_to_settle(survey: Survey, ladder: Ladder) -> str:
    is_noisy = survey.region.thickness.lowest_thin_dim() is None
    if ladder.has_spare_rows:
        closer_look = "The covers are as fine as they get, so fit a part of the data alone to look closer."
        return closer_look + " Less noise may settle it too." * is_noisy
    return "More rows or less noise may settle it." if is_noisy else "More rows may settle it."


def _too_thick(survey: Survey, chart_dim: int | None) -> str | None:
    """Covers cannot see an error that they all share, and noise fills holes and joins parts in all of them.

    Neither leaves a closed curve or a closed surface, so those answers stand.
    """
    thickness = survey.region.thickness
    dim = chart_dim or survey.dimension()
    thin_dim = thickness.lowest_thin_dim()
    if chart_dim is None:
        is_thin = thin_dim is not None  # filling all its columns is no sign that the data is clean
    else:
        is_thin = (thin_dim or len(survey.region.points.T)) <= chart_dim
        if not is_thin and thin_dim == chart_dim + 1:
            return f"The rows lie on a shape of more dimensions. Try chart_dim={thin_dim}, or leave it unset."
    if is_thin or is_closed(survey.betti, dim):
        return None
    advice = "Less noise may settle it. If the rows fill a solid, give its dimension as chart_dim."
    return (
        f"The rows spread too far from any {dim}-dimensional shape to be sure of {survey.betti}: noise this "
        f"thick can hide a loop or void, and join parts that are close. {advice}"
    )


def _like_shuffled_columns(survey: Survey, rng: np.random.Generator) -> str | None:
    """Columns whose values pile up at their ends fill a box with a dense rim, which can pass for a closed shape."""
    if not any(survey.betti[1:]) or survey.region.thickness.lowest_thin_dim():
        return None
    if columns_depend(survey.region.rows[:SAMPLE_ROWS], rng):
        return None
    return (
        f"The rows cannot be told from the same rows with each column shuffled, so {survey.betti} may come from "
        "the spread of the single columns. If the columns do depend on each other, more rows will show it."
    )


def _hollow_slices(survey: Survey, ladder: Ladder, rng: np.random.Generator) -> str | None:
    """A tube that is thinner than a chart reads as a curve."""
    _, loops, voids = survey.betti
    curve_sizes = [vote.n_charts for vote in survey.agreeing if vote.is_curve]
    is_plain_surface = survey.region.thickness.lowest_thin_dim() == 2 and not curve_sizes
    if voids or is_plain_surface or not (loops or curve_sizes):
        return None
    n_slices = max([_SLICES_PER_LOOP * loops, *curve_sizes])
    if not has_hollow_slices(ladder.resample(n_slices, rng), n_slices, rng):
        return None
    return (
        f"The rows read as a curve, {survey.betti}, but its slices are hollow. It may be a thin tube, with more "
        f"loops and a void. {_advice_to_settle(survey, ladder)}"
    )


def _gap_may_be_chance(survey: Survey, ladder: Ladder, rng: np.random.Generator) -> str | None:
    """One wide chance gap cuts a curve in every cover. Among half of the rows, neighbours reach twice as far."""
    curve_sizes = [vote.n_charts for vote in survey.agreeing if vote.is_curve]
    if not curve_sizes or ladder.is_evenly_spaced or survey.region.thickness.lowest_thin_dim() != 1:
        return None
    points = survey.region.points[:USUAL_ROWS]
    votes = Ladder(points[: len(points) // 2]).votes(curve_sizes[:_COVERS_OF_HALF], rng)
    closed = {betti: total for betti, total in support(votes).items() if betti[1] > survey.betti[1]}
    if sum(closed.values()) < _RIVAL_SUPPORT:
        return None
    return (
        f"The curve has a gap that is only a few row spacings wide. With it the shape is {survey.betti}, and "
        f"without it {next(iter(closed))}. More rows would show whether the gap is chance."
    )


def _units_matter(survey: Survey, rng: np.random.Generator) -> str | None:
    """Read the rows again, with all columns at the same spread.

    That also magnifies columns which hold only noise. So another answer counts only if such noise cannot
    explain it: more features on thin or closed rows, or fewer on rows that are as thin as before.
    """
    rows = survey.region.rows[:SAMPLE_ROWS]
    spreads = rows.std(0)
    varies = spreads > torch.finfo(rows.dtype).eps * rows.abs().amax(0)
    if not varies.any() or spreads.max() < _UNEVEN_COLUMNS * spreads[varies].min():
        return None
    rescaled = Region(rows[:, varies] / spreads[varies])
    ladder = Ladder(rescaled.points)
    votes = ladder.votes(ladder.sizes[::2], rng)
    betti = winner(votes)
    if betti == survey.betti or support(votes).get(betti, 0.0) < BELIEVED:
        return None
    thin_dim = rescaled.thickness.lowest_thin_dim()
    if sum(betti) > sum(survey.betti):
        counts = is_closed(betti, 1) or is_closed(betti, 2) or thin_dim == 1 or (thin_dim == 2 and not betti[2])
    else:
        counts = thin_dim is not None and thin_dim <= survey.dimension()
    if not counts:
        return None
    return (
        f"The columns' units decide the answer: it is {survey.betti} as they are, and {betti} with each divided "
        f"by its standard deviation. Column {int(spreads.argmax())} (from 0) spreads most. If the units differ, "
        "rescale the columns."
    )
