"""Each row's angle around each loop.

1. `loop_charts.py` finds the charts that lie on each loop.
2. `chart_angles.py` gives those charts an angle, and a slope for the rows inside them.
3. A row gets the circular mean of its charts' estimates, weighted by the gate.
4. The angle is stretched so that it advances evenly with the length of a curve, or with the number of rows.

Angles are in turns until the last step: 1 is once around the loop.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from fastatlas.analysis.rows import Rows
from fastatlas.analysis.shape.chart_angles import ChartAngles, cumulative_length, fit_chart_angles
from fastatlas.analysis.shape.chart_graph import ChartGraph, chart_graph
from fastatlas.analysis.shape.checks import check_pair, tracked_overlaps
from fastatlas.analysis.shape.cocycles import integer_cocycles
from fastatlas.analysis.shape.loop_charts import Mask, charts_on_loops
from fastatlas.analysis.shape.routed_rows import RoutedRows, for_each_row
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats
from fastatlas.topology.reading import Topology

MAX_LOOPS = 64
_N_BINS = 1024  # of angle, in which the rows' mass is counted
# A chart's mass is smoothed over this share of the angle to its neighbours. Less would follow the density's
# detail more closely, and its noise too.
_MASS_WIDTH = 2 / 3


class _Loop(NamedTuple):
    """All that is needed to give a row its angle around one loop."""

    is_on_loop: Mask  # [m]
    angles: Floats  # [m], as in `ChartAngles`
    slopes: Floats  # [m, 1, D]
    spreads: Floats  # [m]
    cumulative: Floats  # the length or mass up to evenly spaced angles from 0 to 1


def circular_coordinates(
    layer: AtlasAutoencoder, topology: Topology, x: Rows, *, uniform: bool = False
) -> Tensor:
    """The angle of each row around each loop of the shape.

    Column k goes once around `topology.nerve.loops()[k]`. Where it starts and which way it runs are
    arbitrary, but the same for every x. So rows that the layer never saw can be compared with those it did.

    A row that is not on a loop gets NaN for that angle. Such a row lies in another piece, on a tail, or on
    the other lobe of a figure of eight. Every row of a cylinder or a torus is on its loops.

    Args:
        layer: a fitted layer.
        topology: what was read from that layer, such as `FitResult.topology`.
        x: rows [..., D], as a tensor or an array, which may be memory-mapped.
        uniform: spread the fitted rows evenly around the circle, by the charts' masses in the layer's
            tracker. By default, the angle advances with the distance along the loop.

    Returns:
        The angles [..., b1], where b1 is the number of loops. Each is in radians, in [0, 2 pi), or NaN.
        They are on x's device, or on the CPU for an array.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.circular_coordinates(result.layer, result.topology, circle).shape
        torch.Size([300, 1])
    """
    check_pair(layer, topology)
    _check_loops(topology)
    masses = _chart_masses(layer) if uniform else None
    graph = chart_graph(layer, topology)
    loops = _fit_loops(graph, topology, layer.chart_dim, masses)

    def radians_of(routed: RoutedRows) -> Floats:
        return 2 * np.pi * np.column_stack([_row_angles(routed, loop) for loop in loops])

    radians = for_each_row(layer, graph, x, radians_of)
    return torch.where(radians >= 2 * np.pi, 0, radians)  # rounding can reach a whole turn


def _check_loops(topology: Topology) -> None:
    births, deaths = topology.barcode[1].T
    n_shown = int(((births > topology.relative_tau) & (deaths <= topology.relative_tau)).sum())
    if topology.betti[1] and n_shown != topology.betti[1]:
        raise ValueError(
            f"the layer must show the data's loops to give their angles, got one whose nerve has {n_shown} "
            f"where the data has {topology.betti[1]}. The fit's warnings say why"
        )
    _, n_loops = topology.nerve.betti() if topology.betti[1] else (0, 0)
    if n_loops == 0:
        raise ValueError(
            f"topology must have a loop for an angle to go around, got the Betti numbers {topology.betti}"
            + (", whose loops close up when they are run more than once" if topology.betti[1] else "")
        )
    if n_loops > MAX_LOOPS:
        raise ValueError(f"angles are limited to {MAX_LOOPS} loops, and this topology has {n_loops:,}")
    if n_loops != topology.betti[1]:
        warnings.warn(
            f"Only {n_loops} of the topology's {topology.betti[1]} loops can carry an angle. The others "
            "close up when they are run more than once, as on a Klein bottle.",
            stacklevel=3,
        )


def _chart_masses(layer: AtlasAutoencoder) -> Floats:
    """[m]: each chart's share of the tracked rows."""
    overlaps = tracked_overlaps(layer)
    if overlaps is None:
        raise ValueError(
            "uniform=True needs the charts' masses, and this layer has tracked no rows. Build it with "
            "track_overlap=True and pass rows through it in training mode, or use uniform=False"
        )
    return overlaps.diagonal()


def _fit_loops(graph: ChartGraph, topology: Topology, chart_dim: int, masses: Floats | None) -> list[_Loop]:
    """Fit each loop's angle to the charts on that loop alone, so that other branches do not bend it."""
    n_charts = len(graph.centres)
    paths = topology.nerve.loops()
    cocycles = integer_cocycles(topology.nerve, paths, n_charts)
    on_loops = charts_on_loops(paths, cocycles, graph.edges, n_charts, is_curve=chart_dim == 1)

    loops = {}
    for is_on_loop in np.unique(on_loops.T, axis=0):  # loops with the same charts, as a torus's, share a fit
        numbers = np.flatnonzero((is_on_loop == on_loops.T).all(1))
        is_own_edge = is_on_loop[graph.edges].all(1)
        edges = graph.edges[is_own_edge]
        fitted = fit_chart_angles(graph.centres, edges, cocycles[is_own_edge][:, numbers], chart_dim)
        is_single_curve = chart_dim == 1 and sum(is_on_loop[path].all() for path in paths) == 1

        for column, number in enumerate(numbers):
            if masses is not None:
                cumulative = _cumulative_mass(fitted, column, masses * is_on_loop)
            elif is_single_curve:
                cumulative = cumulative_length(fitted, column, graph.centres, edges)
            else:
                cumulative = np.array([0.0, 1.0])  # which leaves the harmonic angle as it is
            loops[number] = _Loop(
                is_on_loop=is_on_loop,
                angles=fitted.angles[:, column],
                slopes=fitted.slopes[:, column, None],
                spreads=fitted.spreads[:, column],
                cumulative=cumulative,
            )
    return [loops[number] for number in sorted(loops)]


def _cumulative_mass(fitted: ChartAngles, column: int, masses: Floats) -> Floats:
    """The mass up to evenly spaced angles from 0 to 1. Each chart's is a Gaussian around its own angle."""
    from_charts = np.linspace(0, 1, _N_BINS + 1)[:, None] - fitted.angles[:, column]
    widths = np.maximum(_MASS_WIDTH * fitted.spreads[:, column], 1 / _N_BINS)
    # A Gaussian near 0 or 1 wraps around to the other end.
    below = np.sum([ndtr((from_charts + turn) / widths) @ masses for turn in (-1, 0, 1)], axis=0)
    return np.asarray(below - below[0])


def _row_angles(routed: RoutedRows, loop: _Loop) -> Floats:
    """[n], in [0, 1]: the rows' angles around one loop, or NaN for those whose main chart is not on it."""
    charts = routed.pair_charts
    # A slope holds only as far as the chart's neighbours.
    changes = routed.changes(loop.slopes)[:, 0].clip(-loop.spreads[charts], loop.spreads[charts])
    # A soft gate places a row between the charts by itself, and with less noise than the slopes do.
    # So the slopes fade out once no chart has half of the row's weight.
    fading = np.square(np.minimum(2 * routed.main_weights, 1))
    estimates = 2 * np.pi * (loop.angles[charts] + changes * fading[routed.pair_rows])

    # The mean is taken of points on a circle, so it does not matter where the angle wraps around.
    on_circle = np.column_stack([np.cos(estimates), np.sin(estimates)]) * loop.is_on_loop[charts, None]
    cosines, sines = routed.mean(on_circle).T
    angles = np.arctan2(sines, cosines) / (2 * np.pi) % 1

    evenly_spaced = np.linspace(0, 1, len(loop.cumulative))
    stretched = np.interp(angles, evenly_spaced, loop.cumulative / loop.cumulative[-1])
    return np.where(loop.is_on_loop[routed.main_charts], stretched, np.nan)
