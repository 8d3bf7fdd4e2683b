"""An angle around each loop, for any row."""

import math
import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph
from scipy.special import ndtr
from torch import Tensor

from fastatlas.analysis.rows import Rows, blocks, flattened, inspecting
from fastatlas.analysis.shape import pairing
from fastatlas.analysis.shape.turning import Turning, find_turning, lengths_along
from fastatlas.layer import AtlasAutoencoder
from fastatlas.ops import _frame
from fastatlas.topology.persistence import Floats
from fastatlas.topology.reading import Topology

MAX_LOOPS = 64
_KNOTS = 1024  # of the map that evens an angle out
_WIDTH = 2 / 3  # of a chart's mass, over its reach: less follows the density's detail, and its noise too


def circular_coordinates(
    layer: AtlasAutoencoder, topology: Topology, x: Rows, *, uniform: bool = False
) -> Tensor:
    """The angle of each row of x [..., D] around each loop: [..., b1], in [0, 2 pi).

    Column k goes once around `topology.nerve.loops()[k]`. Where it starts and which way it runs are
    arbitrary, and the same for every x, so rows that the layer never saw can be compared with those it did.
    Rows in another piece than a loop's get the angle 0.

    Args:
        layer: a fitted layer.
        topology: what was read from that layer, such as `FitResult.topology`.
        x: a tensor or an array, which may be memory-mapped. The result is on a tensor's device.
        uniform: spread the fitted rows evenly around the circle, by the charts' masses in the layer's
            tracker. By default, the angle advances with the distance along the loop.

    Returns:
        The angles in radians, [..., b1], where b1 is the number of loops.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.circular_coordinates(result.layer, result.topology, circle).shape
        torch.Size([300, 1])
    """
    pairing.check_pair(layer, topology)
    table, leading = flattened(layer, "x", x)
    masses = _masses(layer) if uniform else None
    on_piece = _pieces_of_loops(topology, layer.n_charts)
    with inspecting(layer):
        places = pairing.chart_places(layer)
        points = places.cpu().double().numpy()
        turning = find_turning(topology.nerve, points, layer.chart_dim)
        # A dead chart can still win a new row, and then its nearest live chart speaks for it.
        speaker = np.arange(layer.n_charts)
        if len(dead := np.setdiff1d(speaker, topology.charts)):
            speaker[dead] = pairing.nearest_others(places, dead, topology.charts)
        tables = places, turning.turns, turning.slopes, turning.reach, on_piece
        by_chart = [torch.as_tensor(values)[speaker].to(places) for values in tables]
        found = [_turns(layer, block, *by_chart) for block in blocks(layer, table, len(on_piece.T))]
    turns = torch.cat(found)
    if (bad := turns.isnan().any(1)).any():
        raise ValueError(f"x must be finite, got NaN, infinity or overflow in row {int(bad.nonzero()[0])}")
    for loop, piece in enumerate(on_piece.T):
        if masses is not None:
            turns[:, loop] = _shares(turns[:, loop], _masses_along(turning, loop, masses * piece))
        elif layer.chart_dim == 1 and on_piece[piece].any(0).sum() == 1:  # else the curve forks
            turns[:, loop] = _shares(
                turns[:, loop], lengths_along(turning, loop, topology.nerve.edges, points)
            )
    angles = 2 * math.pi * turns
    angles = torch.where(angles < 2 * math.pi, angles, 0)  # rounding can reach a whole turn
    return angles.view(*leading, turns.shape[1]).to(x.device if isinstance(x, Tensor) else "cpu")


def _masses(layer: AtlasAutoencoder) -> Floats:
    overlaps = pairing.tracked_overlaps(layer)
    if overlaps is None:
        raise ValueError(
            "uniform=True needs the charts' masses, and this layer has tracked no rows. Build it with "
            "track_overlap=True and pass rows through it in training mode, or use uniform=False"
        )
    return overlaps.diagonal()


def _pieces_of_loops(topology: Topology, n_charts: int) -> NDArray[np.bool_]:
    """[m, b1]: whether a chart is in the same piece as a loop."""
    nerve = topology.nerve
    n_pieces, n_loops = nerve.betti()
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
    if n_pieces > 1:
        warnings.warn(
            f"The shape has {n_pieces} pieces. Each angle is 0 for the rows outside its own loop's piece.",
            stacklevel=3,
        )
    pieces = csgraph.connected_components(pairing.graph(n_charts, nerve.edges))[1]
    return np.asarray(pieces[:, None] == pieces[[loop[0] for loop in nerve.loops()]])


def _turns(
    layer: AtlasAutoencoder,
    x: Tensor,
    places: Tensor,
    turns: Tensor,
    slopes: Tensor,
    reach: Tensor,
    on_piece: Tensor,
) -> Tensor:
    """[n, b1] in [0, 1], on the CPU: the circular mean of what the charts say, weighted by the gate.

    A mean of points on the circle needs no path between the charts, so a soft gate may weigh any of them.
    """
    alpha, charts, main = layer.route(x)
    rows = _frame.enter(x, layer.shift, layer.scale)
    inside = (rows @ slopes.flatten(0, 1).T).unflatten(1, turns.shape) - (slopes * places[:, None]).sum(-1)
    if charts is None:
        charts = torch.arange(layer.n_charts, device=x.device)[None]
    else:
        inside = inside.take_along_dim(charts[..., None].long(), 1)
    # A slope holds only as far as the chart's neighbours. And a soft gate places a row between the charts
    # by itself, with less noise, so the slopes fade once no chart has half of the weight.
    sureness = (2 * alpha.amax(1)).clamp(max=1).square()
    inside = inside.clamp(-reach[charts], reach[charts]) * sureness[:, None, None]
    phases, weights = 2 * math.pi * (turns[charts] + inside), alpha[..., None] * on_piece[charts]
    mean = torch.atan2((weights * phases.sin()).sum(1), (weights * phases.cos()).sum(1))
    mean = torch.where(rows.isfinite().all(1, keepdim=True), mean * on_piece[main], torch.nan)
    return (mean / (2 * math.pi) % 1).cpu()


def _masses_along(turning: Turning, loop: int, masses: Floats) -> Floats:
    """The mass before evenly spaced turns around `loop`, from 0 to 1: each chart's, spread over its width."""
    away = np.linspace(0, 1, _KNOTS + 1)[:, None] - turning.turns[:, loop]
    widths = np.maximum(_WIDTH * turning.reach[:, loop], 1 / _KNOTS)
    below = np.sum([ndtr((away + lap) / widths) @ masses for lap in (-1, 0, 1)], axis=0)
    return np.asarray(below - below[0])


def _shares(turns: Tensor, along: Floats) -> Tensor:
    """How much of a running total, known at evenly spaced turns, lies before each of `turns` [N]."""
    return torch.from_numpy(np.interp(turns.numpy(), np.linspace(0, 1, len(along)), along / along[-1]))
