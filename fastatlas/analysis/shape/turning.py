"""How far around each loop each chart lies, and how fast that changes inside the chart."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastatlas.analysis.shape import forms
from fastatlas.topology.nerve import Nerve
from fastatlas.topology.persistence import Floats, Integers

# Less makes the angle follow arc length more closely on clean data; more keeps noise out of the slopes.
_RIDGE = 0.15
_FITTED_EDGES = 48  # for each chart, its nearest: this bounds the work on a dense nerve
_FAINT = 1e-3  # of an edge's weight: its own say, which is all that it has if no chart fits it
_STRETCHES = 256  # that a curve's length is summed over


class Turning(NamedTuple):
    """In turns. Near chart i, a row x has gone `turns[i] + slopes[i] @ (x - places[i])` around the loops."""

    turns: Floats  # [m, b1]
    slopes: Floats  # [m, b1, D]
    reach: Floats  # [m, b1]: the rms turn to the charts around
    form: Floats  # [E, b1]: the turn along each edge
    closeness: Floats  # [E], in (0, 1)


def find_turning(nerve: Nerve, places: Floats, chart_dim: int) -> Turning:
    """From the harmonic forms of `nerve`, whose charts lie at `places` [m, D].

    A form's energy is what is left when each chart fits one slope to its edges, by ridge regression. Beside
    the plain sum of squares, that hardly depends on how evenly the charts are spaced.
    """
    edges, n_charts = nerve.edges, len(places)
    squares = np.concatenate(
        [np.square(places[j] - places[i]).sum(1) for i, j in (part.T for part in _parts(edges))]
    )
    squares = squares + (1e-6 * squares.mean() or 1)  # charts may coincide
    stars = _stars(edges, squares)
    closeness, weights = _weights(edges, squares, stars, chart_dim, n_charts)

    rows, columns, values, fits = [], [], [], {}
    for chart, star in stars.items():
        roots = np.sqrt(weights[star])[:, None]
        steps = roots * (places[edges[star, 1]] - places[edges[star, 0]])
        ridge = _RIDGE * (weights[star] @ squares[star]) / chart_dim
        fits[chart] = roots * np.linalg.inv(steps @ steps.T + ridge * np.eye(len(star))) * roots.T
        rows.append(np.repeat(star, len(star)))
        columns.append(np.tile(star, len(star)))
        values.append(ridge * fits[chart].ravel())
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    energy = sparse.csr_array(entries, shape=(len(edges), len(edges))) + sparse.diags_array(_FAINT * weights)
    form, turns = forms.harmonic(forms.whole_cocycles(nerve, n_charts), edges, energy, n_charts)

    slopes, reach = np.zeros((*turns.shape, places.shape[1])), np.zeros_like(turns)
    for chart, star in stars.items():
        slopes[chart] = form[star].T @ fits[chart] @ (places[edges[star, 1]] - places[edges[star, 0]])
        reach[chart] = np.sqrt(np.average(np.square(form[star]), axis=0, weights=closeness[star]))
    return Turning(turns % 1, slopes, reach, form, closeness)


def lengths_along(turning: Turning, loop: int, edges: Integers, places: Floats) -> Floats:
    """How far a curve has run at evenly spaced turns around `loop`, from 0 to 1.

    Where noise sets charts side by side, a harmonic form runs slowly, as water does in a wide channel. The
    mean step of the edges that pass a turn has no such bias, since their steps across the curve cancel.
    """
    at = (np.arange(_STRETCHES)[:, None] + 0.5) / _STRETCHES
    steps, turned = np.zeros((_STRETCHES, places.shape[1])), np.zeros(_STRETCHES)
    for part in _parts(np.arange(len(edges))):
        (first, second), form = edges[part].T, turning.form[part, loop]
        away = (at - turning.turns[first, loop] - form / 2 + 0.5) % 1 - 0.5
        width = np.hypot(form / 6, 1 / _STRETCHES)
        weights = turning.closeness[part] * form * np.exp(-np.square(away / width) / 2) / width
        steps += weights @ (places[second] - places[first])
        turned += weights @ form
    speeds = np.linalg.norm(steps, axis=1) / turned
    return np.append(0, np.cumsum(speeds + (1e-6 * speeds.mean() or 1)))  # charts may coincide


def _parts(edges: Integers) -> list[Integers]:
    return np.array_split(edges, len(edges) // 1024 + 1)


def _stars(edges: Integers, squares: Floats) -> dict[int, Integers]:
    """Each chart's shortest edges, shortest first."""
    ends = edges.ravel()
    order = np.lexsort((squares.repeat(2), ends))
    charts, starts = np.unique(ends[order], return_index=True)
    stars = np.split(order // 2, starts[1:])
    return {chart: star[:_FITTED_EDGES] for chart, star in zip(charts.tolist(), stars, strict=True)}


def _weights(
    edges: Integers, squares: Floats, stars: dict[int, Integers], chart_dim: int, n_charts: int
) -> tuple[Floats, Floats]:
    """For each edge: how close its charts are, in (0, 1), and a weight that makes sums into integrals.

    Neither comes from the overlaps. They follow the rows' density, and a whole turn would slip through the
    faintest of them.
    """

    def around(values: Floats) -> Floats:
        """[E, 2]: the sum of `values` [E] over the edges of each end."""
        return np.asarray(np.bincount(edges.ravel(), values.repeat(2), n_charts)[edges], dtype=np.float64)

    spacing = np.ones(n_charts)
    for chart, star in stars.items():
        spacing[chart] = squares[star[: 2 * chart_dim][-1]]
    closeness = (1 + squares / np.sqrt(spacing[edges].prod(1))) ** -3.0
    count, spread = around(closeness), around(closeness * squares)
    # A chart's share of the volume, over the energy that a unit slope has on its edges.
    logs = (chart_dim / 2 * np.log(spread / count) - np.log1p(count) - np.log(spread)).mean(1)
    return closeness, closeness * np.exp((logs - np.median(logs)).clip(-7, 7))
