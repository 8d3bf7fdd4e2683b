"""A map of the rows in two dimensions.

1. In each piece, the charts are placed in the plane by their distances along the nerve.
2. Each chart gets the linear function that best carries the charts around it to their positions.
3. The pieces are laid side by side.
4. A row's position is the mean of its charts' functions, weighted by the gate.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastatlas.analysis.rows import Rows, inspecting
from fastatlas.analysis.shape.chart_graph import ChartGraph, adjacency, chart_graph, edge_lengths
from fastatlas.analysis.shape.checks import check_pair
from fastatlas.analysis.shape.packing import pack
from fastatlas.analysis.shape.routed_rows import RoutedRows, for_each_row
from fastatlas.analysis.shape.scaling import place_in_plane
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

# The centres alone cannot show the width of a strip that is one chart wide. So in a piece with at most this
# many charts, points on each chart's axes are placed too. That makes five times as many points to place.
_MAX_CHARTS_WITH_AXES = 128
_FITTED_POINTS = 32  # the nearest points that a chart's slope is fitted to; this bounds the work
# Less lets a chart's rows fill its share of the map more exactly. More keeps noise across the chart out.
_RIDGE = 0.02
# Around each piece lie a margin for its far rows, and then an empty gap. Both are shares of its longer side.
# More of either leaves less of a picture to the pieces themselves.
_MARGIN = 0.12
_GAP = 0.06


class ChartMap(NamedTuple):
    """Near chart i, a row is at `positions[i] + slopes[i] @ (row - centres[i])` on its own piece's map."""

    graph: ChartGraph
    positions: Floats  # [m, 2], about the middle of the chart's piece
    slopes: Floats  # [m, 2, D]
    half_sizes: Floats  # [b0, 2]: half the width and height of the rectangle that holds each piece's charts


def layout(layer: AtlasAutoencoder, topology: Topology, x: Rows) -> Tensor:
    """A map of the rows in two dimensions, on which distances follow the shape.

    It unrolls a rolled sheet, unknots a knotted loop, and lays separate pieces side by side. A closed surface
    cannot lie flat, so the two sides of a sphere fall on one another.

    A row's position depends only on the layer, the topology and that row. So rows that the layer never saw
    can be added to a map that is already drawn.

    Args:
        layer: a fitted layer.
        topology: what was read from that layer, such as `FitResult.topology`.
        x: rows [..., D], as a tensor or an array, which may be memory-mapped.

    Returns:
        The positions [..., 2], in the data's units. The distance between two pieces means nothing.
        They are on x's device, or on the CPU for an array.

    Example:
        >>> t = torch.linspace(0, 4 * torch.pi, 500)
        >>> helix = torch.stack([t.cos(), t.sin(), t / 3], dim=1)  # 13.2 long
        >>> result = fastatlas.fit(helix, chart_dim=1, steps=0, progress=False)
        >>> positions = fastatlas.layout(result.layer, result.topology, helix)
        >>> positions.shape
        torch.Size([500, 2])
        >>> 12 < float(torch.dist(positions[0], positions[-1])) < 14  # it lies straight on the map
        True
    """
    check_pair(layer, topology)
    return row_positions(layer, map_charts(layer, topology), x)


def map_charts(layer: AtlasAutoencoder, topology: Topology) -> ChartMap:
    """The part of `layout` that needs no rows. A caller with many calls to make can keep it."""
    graph = chart_graph(layer, topology)
    neighbours = adjacency(layer.n_charts, graph.edges)
    radii = _chart_radii(layer, graph)
    # Nearly all of a chart's rows lie this near its centre. The charts of a round cluster sit close together,
    # so there the radii alone would leave out its rim.
    reaches = np.maximum(2 * radii, 3 * _code_deviations(layer))
    positions = np.zeros((layer.n_charts, 2))
    slopes = np.zeros((layer.n_charts, 2, layer.dim))
    half_sizes = np.zeros((graph.pieces.max() + 1, 2))

    for piece in range(len(half_sizes)):
        charts = np.flatnonzero(graph.pieces == piece)
        points = _chart_points(layer, charts, graph.centres[charts], radii[charts])
        positions[charts], slopes[charts] = _map_piece(points, neighbours[charts][:, charts])

        lowest = (positions[charts] - reaches[charts, None]).min(0)
        highest = (positions[charts] + reaches[charts, None]).max(0)
        positions[charts] -= (lowest + highest) / 2
        half_sizes[piece] = (highest - lowest) / 2
    return ChartMap(graph, positions, slopes, half_sizes)


def row_positions(layer: AtlasAutoencoder, chart_map: ChartMap, x: Rows) -> Tensor:
    """The rest of `layout`: the positions [..., 2] of the rows x [..., D]."""
    graph, positions, slopes, half_sizes = chart_map
    longer_sides = 2 * half_sizes.max(1, keepdims=True)
    margins = _MARGIN * longer_sides
    piece_centres = pack(2 * (half_sizes + margins + _GAP * longer_sides))
    scale = float(layer.scale)

    def positions_of(routed: RoutedRows) -> Floats:
        found = routed.mean(positions[routed.pair_charts] + routed.changes(slopes))
        if len(piece_centres) > 1:
            pieces = graph.pieces[routed.main_charts]
            found = piece_centres[pieces] + _kept_inside(found, half_sizes[pieces], margins[pieces])
        return scale * found

    return for_each_row(layer, graph, x, positions_of)


def _kept_inside(positions: Floats, half_sizes: Floats, margins: Floats) -> Floats:
    """Squeeze what lies beyond a piece's rectangle into its margin, so that no row lands on another piece."""
    inside = positions.clip(-half_sizes, half_sizes)
    beyond = positions - inside
    return np.asarray(inside + beyond / (1 + np.abs(beyond) / margins))


def _chart_radii(layer: AtlasAutoencoder, graph: ChartGraph) -> Floats:
    """[m]: about one standard deviation of each chart's rows, along the chart."""
    to_nearest = np.full(layer.n_charts, np.inf)
    lengths = edge_lengths(graph.centres, graph.edges)
    is_apart = lengths > 0
    np.minimum.at(to_nearest, graph.edges[is_apart], lengths[is_apart, None])
    # A chart with no neighbour has only its codes to go by.
    radii = np.where(np.isfinite(to_nearest), to_nearest / 3, _code_deviations(layer))
    return np.where(radii > 0, radii, 1.0)  # a chart that holds one repeated row has no size of its own


def _code_deviations(layer: AtlasAutoencoder) -> Floats:
    """[m]: the standard deviation of each chart's widest code. Codes are centred four of those from zero."""
    return (layer.code_origin.amax(1) / 4).cpu().double().numpy()


def _chart_points(layer: AtlasAutoencoder, charts: Integers, centres: Floats, radii: Floats) -> Floats:
    """[n, p, D]: the p points that stand for each of a piece's n charts. The first is its centre."""
    if len(charts) > _MAX_CHARTS_WITH_AXES:
        return centres[:, None]
    with inspecting(layer):
        tangents = layer._tangents(torch.as_tensor(charts, device=layer.scale.device))
    axes = tangents[:, :, :2].mT.cpu().double().numpy()  # [n, 1 or 2, D]
    axes = axes / np.linalg.norm(axes, axis=2, keepdims=True).clip(np.finfo(float).tiny)
    offsets = np.concatenate([np.zeros_like(centres[:, None]), axes, -axes], axis=1)
    return np.asarray(centres[:, None] + radii[:, None, None] * offsets)


def _map_piece(chart_points: Floats, neighbours: sparse.csr_array) -> tuple[Floats, Floats]:
    """The positions [n, 2] and slopes [n, 2, D] of one piece's charts.

    `chart_points` [n, p, D] stand for the charts, and `neighbours` [n, n] says which charts overlap.
    """
    n_charts, n_each, dim = chart_points.shape
    points = chart_points.reshape(-1, dim)
    # Two points are joined if their charts are the same, or overlap.
    same_or_neighbours = neighbours + sparse.eye_array(n_charts)
    joined = sparse.csr_array(sparse.kron(same_or_neighbours, np.ones((n_each, n_each))))
    edges = np.column_stack(sparse.triu(joined, k=1).nonzero())
    positions = place_in_plane(len(points), edges, edge_lengths(points, edges))

    centres = n_each * np.arange(n_charts)
    slopes = []
    for centre in centres:
        around = joined.indices[joined.indptr[centre] : joined.indptr[centre + 1]]
        slopes.append(_fit_slope(points[around] - points[centre], positions[around] - positions[centre]))
    return positions[centres], np.array(slopes)


def _fit_slope(offsets: Floats, map_offsets: Floats) -> Floats:
    """The matrix [2, D] that takes `offsets` [n, D] nearest to `map_offsets` [n, 2], by ridge regression."""
    lengths = np.linalg.norm(offsets, axis=1)
    chosen = np.argsort(lengths, kind="stable")[:_FITTED_POINTS]
    chosen = chosen[lengths[chosen] > 0]
    # Each offset is scaled to length 1, so that far points count for no more than near ones.
    inputs = offsets[chosen] / lengths[chosen, None]
    targets = map_offsets[chosen] / lengths[chosen, None]
    gram = inputs @ inputs.T + _RIDGE * len(chosen) * np.eye(len(chosen))
    return np.asarray(np.linalg.solve(gram, targets).T @ inputs)
