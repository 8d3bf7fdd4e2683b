"""Each chart's angle around each loop, and how that angle changes inside the chart.

Angles here are in turns: 1 is once around the loop.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastatlas.analysis.shape.chart_graph import edge_lengths, in_blocks
from fastatlas.analysis.shape.cocycles import harmonic_cocycles
from fastatlas.topology.persistence import Floats, Integers

# Less makes the angle follow the length more closely on clean data. More keeps noise out of the slopes.
_RIDGE = 0.15
_FITTED_EDGES = 48  # the shortest edges that a chart's slope is fitted to; this bounds the work
# The share of the plain sum of squares in the energy. Without it, an edge that no chart fits would be free.
_PLAIN_ENERGY = 1e-3
_LARGEST_LOG_WEIGHT = 7  # an edge weighs at most e to this power times the median, which the solver can take
_N_ARCS = 256  # that a curve is cut into, to measure its length


class ChartAngles(NamedTuple):
    """Near chart i, a row's angles around k loops are `angles[i] + slopes[i] @ (row - centres[i])`."""

    angles: Floats  # [m, k], in [0, 1)
    slopes: Floats  # [m, k, D]
    spreads: Floats  # [m, k]: the root mean square of the angles between a chart and its neighbours
    edge_angles: Floats  # [E, k]: the change of angle along each edge
    closeness: Floats  # [E], in (0, 1): near 1 for an edge that is short beside the others at its ends


def fit_chart_angles(centres: Floats, edges: Integers, cocycles: Floats, chart_dim: int) -> ChartAngles:
    """The angles that `cocycles` [E, k] count, for charts at `centres` [m, D] with `edges` [E, 2].

    The changes of angle along the edges are the harmonic cocycles. Their energy is what remains when each
    chart fits one slope to its own edges, by ridge regression. Unlike the plain sum of squares, that energy
    hardly depends on how evenly the charts are spaced.
    """
    n_charts, dim = centres.shape
    squared_lengths = _made_positive(np.square(edge_lengths(centres, edges)))
    edges_of_chart = _shortest_edges(edges, squared_lengths)
    closeness = _closeness(edges, squared_lengths, edges_of_chart, chart_dim, n_charts)
    weights = _edge_weights(edges, squared_lengths, closeness, chart_dim)

    def steps_along(own_edges: Integers) -> Floats:
        return np.asarray(centres[edges[own_edges, 1]] - centres[edges[own_edges, 0]])

    # Take a chart whose edges have the steps S [n, D], the weights w and the changes of angle h. With
    # K = (S S^T + ridge / w)^-1, the fitted slope is h K S, and the regression's loss is ridge * h K h.
    inverses, losses = {}, {}
    for chart, own_edges in edges_of_chart.items():
        steps = steps_along(own_edges)
        ridge = _RIDGE * (weights[own_edges] @ squared_lengths[own_edges]) / chart_dim
        inverses[chart] = np.linalg.inv(steps @ steps.T + np.diag(ridge / weights[own_edges]))
        losses[chart] = ridge * inverses[chart]
    energy = _summed(losses, edges_of_chart, len(edges)) + sparse.diags_array(_PLAIN_ENERGY * weights)
    edge_angles, angles = harmonic_cocycles(cocycles, edges, energy, n_charts)

    slopes = np.zeros((*angles.shape, dim))
    spreads = np.zeros_like(angles)
    for chart, own_edges in edges_of_chart.items():
        changes = edge_angles[own_edges]
        slopes[chart] = changes.T @ inverses[chart] @ steps_along(own_edges)
        spreads[chart] = np.sqrt(np.average(np.square(changes), axis=0, weights=closeness[own_edges]))
    return ChartAngles(angles % 1, slopes, spreads, edge_angles, closeness)


def cumulative_length(fitted: ChartAngles, column: int, centres: Floats, edges: Integers) -> Floats:
    """A curve's length up to evenly spaced angles from 0 to 1, around the loop of one `column`.

    Where noise sets charts side by side, a harmonic angle advances too slowly, as water does where a channel
    widens. The mean step of the edges that cross an angle has no such bias: their sideways parts cancel.
    """
    arc_angles = (np.arange(_N_ARCS)[:, None] + 0.5) / _N_ARCS
    total_steps = np.zeros((_N_ARCS, centres.shape[1]))
    total_changes = np.zeros(_N_ARCS)
    for block in in_blocks(np.arange(len(edges))):
        starts, ends = edges[block].T
        changes = fitted.edge_angles[block, column]
        # An edge counts for the arcs around its middle, by a Gaussian that is about as wide as the edge.
        middles = fitted.angles[starts, column] + changes / 2
        from_middle = (arc_angles - middles + 0.5) % 1 - 0.5  # [arcs, edges]
        widths = np.hypot(changes / 6, 1 / _N_ARCS)
        gaussians = np.exp(-np.square(from_middle / widths) / 2) / widths
        weights = fitted.closeness[block] * changes * gaussians  # the sign turns backward edges forwards
        total_steps += weights @ (centres[ends] - centres[starts])
        total_changes += weights @ changes
    arc_lengths = _made_positive(np.linalg.norm(total_steps, axis=1) / total_changes)
    return np.append(0, np.cumsum(arc_lengths))


def _made_positive(sizes: Floats) -> Floats:
    """`sizes` plus a trifle, so that charts with the same centre cause no division by zero."""
    return np.asarray(sizes + (1e-6 * sizes.mean() or 1))


def _shortest_edges(edges: Integers, lengths: Floats) -> dict[int, Integers]:
    """For each chart that has edges: the numbers of its shortest ones, shortest first."""
    ends = edges.ravel()  # entries 2e and 2e + 1 are the ends of edge e
    order = np.lexsort((lengths.repeat(2), ends))
    charts, starts = np.unique(ends[order], return_index=True)
    groups = np.split(order // 2, starts[1:])
    return {chart: group[:_FITTED_EDGES] for chart, group in zip(charts.tolist(), groups, strict=True)}


def _closeness(
    edges: Integers,
    squared_lengths: Floats,
    edges_of_chart: dict[int, Integers],
    chart_dim: int,
    n_charts: int,
) -> Floats:
    """[E], in (0, 1): it falls quickly once an edge is longer than the spacing of the charts at its ends.

    The overlaps would not do here. They follow the rows' density, and the harmonic angle would make most of
    its turn across the faintest of them.
    """
    squared_spacings = np.ones(n_charts)
    for chart, own_edges in edges_of_chart.items():
        nearest_edges = own_edges[: 2 * chart_dim]  # as many as a point of a grid has
        squared_spacings[chart] = squared_lengths[nearest_edges[-1]]
    relative_squares = squared_lengths / np.sqrt(squared_spacings[edges].prod(1))
    return np.asarray((1 + relative_squares) ** -3.0)


def _edge_weights(edges: Integers, squared_lengths: Floats, closeness: Floats, chart_dim: int) -> Floats:
    """[E]: weights that make a sum over the edges approximate an integral over the shape."""

    def summed_at_ends(values: Floats) -> Floats:
        """[E, 2]: for each end of each edge, the sum of `values` [E] over all the edges there."""
        return np.asarray(np.bincount(edges.ravel(), values.repeat(2))[edges], dtype=np.float64)

    n_neighbours = summed_at_ends(closeness)
    energy_of_unit_slope = summed_at_ends(closeness * squared_lengths)
    # A chart shares a ball with its neighbours. Logarithms keep the power chart_dim within range.
    log_ball_volume = chart_dim / 2 * np.log(energy_of_unit_slope / n_neighbours)
    log_chart_volume = log_ball_volume - np.log1p(n_neighbours)
    logs = (log_chart_volume - np.log(energy_of_unit_slope)).mean(1)
    logs = (logs - np.median(logs)).clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT)
    return np.asarray(closeness * np.exp(logs))


def _summed(
    matrices: dict[int, Floats], edges_of_chart: dict[int, Integers], n_edges: int
) -> sparse.csr_array:
    """[E, E]: the sum of the charts' `matrices`, each in the rows and columns of that chart's own edges."""
    rows = np.concatenate([np.repeat(own, len(own)) for own in edges_of_chart.values()])
    columns = np.concatenate([np.tile(own, len(own)) for own in edges_of_chart.values()])
    values = np.concatenate([matrices[chart].ravel() for chart in edges_of_chart])
    return sparse.csr_array((values, (rows, columns)), shape=(n_edges, n_edges))
