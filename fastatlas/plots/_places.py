"""Pictures of where the rows lie on the shape: on its map, and around its loops."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from numpy.typing import ArrayLike

from fastatlas import analysis
from fastatlas.analysis.rows import Rows, main_charts
from fastatlas.analysis.shape.chart_graph import chart_graph
from fastatlas.analysis.shape.pieces import row_pieces
from fastatlas.layer import AtlasAutoencoder
from fastatlas.plots import _camera, _style
from fastatlas.plots._sampling import sample_rows
from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

_ANGLE_COLOURS = "hsv"
_MAX_LABELLED_PIECES = 24  # more labels would hide the pieces
_CLEAR = 1.0  # the clarity, as in `_loop_plane`, below which a loop's rows fill its hole


def layout(
    layer: AtlasAutoencoder, data: Rows, topology: Topology, *, outliers: ArrayLike | None = ()
) -> Figure:
    """Draw the rows on the map that `fastatlas.layout` gives.

    They are coloured by piece if there are several, and otherwise by chart.

    Args:
        layer: a fitted layer.
        data: rows [..., D], as a tensor or an array. At most 30,000 of them are drawn.
        topology: what was read from that layer, such as `FitResult.topology`.
        outliers: the positions of rows to leave out, such as `FitResult.outliers`.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.layout(result.layer, circle, result.topology).savefig("layout.png")
    """
    rows = sample_rows(layer, data, outliers)
    positions = analysis.layout(layer, topology, rows).numpy()
    graph = chart_graph(layer, topology)
    pieces = row_pieces(layer, graph, rows).numpy()
    shown_pieces = np.unique(pieces)

    width, height = np.ptp(positions, axis=0)
    aspect = np.clip(height / (width or 1), 0.3, 0.9)
    title = f"Map of the rows: {_style.describe(topology.betti)}{_style.doubt(topology)}"
    figure = _style.new_figure(7.6, 7.6 * aspect + 0.9, title)
    axes = figure.subplots()
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()

    if len(shown_pieces) > 1:
        colours = np.take(_style.CHART_COLOURS, pieces, mode="wrap")
        subtitle = "coloured by piece"
    else:
        colours = _style.chart_colours(layer.n_charts, topology.nerve.edges)[main_charts(layer, rows)]
        subtitle = "coloured by chart"
    n_pieces = int(graph.pieces.max()) + 1
    if n_pieces != topology.betti[0]:
        subtitle += f"; the map follows the layer, whose charts form {n_pieces} piece{'s' * (n_pieces != 1)}"
    _subtitle(axes, subtitle)
    axes.scatter(positions[:, 0], positions[:, 1], c=colours, s=_dot_size(len(rows)), linewidths=0)

    if 1 < len(shown_pieces) <= _MAX_LABELLED_PIECES:
        for piece in shown_pieces:
            across, up = positions[pieces == piece].T
            above = (across.min() + across.max()) / 2, up.max()
            axes.annotate(
                f"piece {piece}", above, (0, 5), textcoords="offset points", ha="center", color=_style.INK
            )
    return figure


def loops(
    layer: AtlasAutoencoder,
    data: Rows,
    topology: Topology,
    *,
    outliers: ArrayLike | None = (),
    uniform: bool = False,
) -> Figure:
    """Draw each loop face on, with only its own rows, coloured by their angle.

    Each panel projects the rows on the plane that they move in as the angle turns. So a loop shows however
    little of the variance it holds. A thin line follows the loop's path through the nerve. For a loop around
    a torus's tube, only the rows along that path are drawn.

    Args:
        layer: a fitted layer.
        data: rows [..., D], as a tensor or an array. At most 30,000 of them are drawn.
        topology: what was read from that layer, such as `FitResult.topology`.
        outliers: the positions of rows to leave out, such as `FitResult.outliers`.
        uniform: as for `circular_coordinates`.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.loops(result.layer, circle, result.topology).savefig("loops.png")
    """
    rows = sample_rows(layer, data, outliers)
    radians = analysis.circular_coordinates(layer, topology, rows, uniform=uniform).numpy()
    charts = main_charts(layer, rows)
    paths = topology.nerve.loops()

    figure, panels = _angle_figure(len(paths), f"Each loop, seen face on{_style.doubt(topology)}")
    for number, (axes, path) in enumerate(zip(panels, paths, strict=True)):
        is_on_loop = ~np.isnan(radians[:, number])
        is_on_path = is_on_loop & np.isin(charts, path)
        plane, clarity = _loop_plane(rows[is_on_loop], radians[is_on_loop, number])
        path_plane, path_clarity = _loop_plane(rows[is_on_path], radians[is_on_path, number])
        is_drawn, remark = is_on_loop, ""
        # The paths around a torus's tube lie in different planes, so only one of them can face the viewer.
        if clarity < min(_CLEAR, path_clarity / 2):
            is_drawn, plane, remark = is_on_path, path_plane, " along one path"

        seen = rows[is_drawn] @ plane
        _scatter_angles(axes, seen, radians[is_drawn, number], size=_dot_size(len(seen)))
        _draw_path(axes, seen, charts[is_drawn], path)
        _subtitle(axes, f"loop {number + 1} of {len(paths)}: {len(seen):,} rows{remark}")
    return figure


def _loop_plane(rows: Floats, radians: Floats) -> tuple[Floats, float]:
    """The plane that `rows` [n, D] move in as their angle turns, from the ellipse that fits them best.

    Returns the plane's axes [D, 2], and the loop's *clarity* there: the ellipse's shorter radius, over the
    rows' root mean square distance from their places on it.
    """
    circle = np.column_stack([np.cos(radians), np.sin(radians), np.ones(len(radians))])
    ellipse, *_ = np.linalg.lstsq(circle, rows, rcond=None)  # [3, D]: two radii, and the centre
    rotation, radii, directions = np.linalg.svd(ellipse[:2], full_matrices=False)
    plane = (rotation @ directions).T  # turned so that the angle 0 lies to the right
    error = np.linalg.norm((rows - circle @ ellipse) @ plane)
    return plane, float(radii[-1] * math.sqrt(len(rows)) / error) if error else math.inf


def _draw_path(axes: Axes, points: Floats, charts: Integers, path: list[int]) -> None:
    """A closed line through the charts of `path`, each at the median of its own `points` [n, 2]."""
    corners = [np.median(points[charts == chart], axis=0) for chart in path if chart in charts]
    if corners:
        axes.add_patch(Polygon(corners, fill=False, edgecolor=_style.INK, linewidth=0.8, alpha=0.6))


def angles(
    layer: AtlasAutoencoder,
    data: Rows,
    topology: Topology,
    *,
    outliers: ArrayLike | None = (),
    uniform: bool = False,
    elevation: float = 44.0,
) -> Figure:
    """Draw all the rows, coloured by their `circular_coordinates`, with a panel for each of up to six loops.

    Rows that are not on a panel's loop are grey. The view is as in `nerve`.

    Args:
        layer: a fitted layer.
        data: rows [..., D], as a tensor or an array. At most 30,000 of them are drawn.
        topology: what was read from that layer, such as `FitResult.topology`.
        outliers: the positions of rows to leave out, such as `FitResult.outliers`.
        uniform: as for `circular_coordinates`.
        elevation: the viewer's height in degrees, above the plane of the first two principal axes.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.angles(result.layer, circle, result.topology).savefig("angles.png")
    """
    rows = sample_rows(layer, data, outliers)
    radians = analysis.circular_coordinates(layer, topology, rows, uniform=uniform).numpy()
    view = _camera.view(rows, [], elevation)
    back_to_front = np.argsort(view[:, 2], kind="stable")
    seen, radians = view[back_to_front, :2], radians[back_to_front]
    opacity = 0.08 + 0.92 * _camera.visibility(view)[back_to_front]

    n_loops = radians.shape[1]
    n_panels = min(n_loops, len(_style.LOOP_COLOURS))
    figure, panels = _angle_figure(n_panels, f"The angle around each loop{_style.doubt(topology)}")
    for number, axes in enumerate(panels):
        is_on = ~np.isnan(radians[:, number])
        _scatter_angles(axes, seen[is_on], radians[is_on, number], size=24, opacity=opacity[is_on])
        axes.scatter(seen[~is_on, 0], seen[~is_on, 1], c=_style.FAINT, s=24, linewidths=0, zorder=0)
        _subtitle(axes, f"loop {number + 1} of {n_loops}")
    return figure


def _angle_figure(n_panels: int, title: str) -> tuple[Figure, list[Axes]]:
    """A figure with a grid of bare panels, and the key to the colours of angles."""
    n_columns = max(min(n_panels, 3), math.ceil(math.sqrt(n_panels)))
    n_lines = math.ceil(n_panels / n_columns)
    side = min(4.0, 18 / n_columns)  # in inches
    figure = _style.new_figure(side * n_columns + 1, 0.9 * side * n_lines + 0.6, title)
    panels = list(figure.subplots(n_lines, n_columns, squeeze=False).ravel())
    for axes in panels:
        axes.set_axis_off()
        axes.set_aspect("equal", adjustable="datalim")

    colours = ScalarMappable(Normalize(0, 360), _ANGLE_COLOURS)
    key = figure.colorbar(colours, ax=panels, shrink=0.7, aspect=30, ticks=range(0, 361, 90), label="degrees")
    key.ax.spines[:].set_visible(False)
    _style.quiet(key.ax)
    return figure, panels[:n_panels]


def _scatter_angles(
    axes: Axes, points: Floats, radians: Floats, size: float, opacity: Floats | None = None
) -> None:
    dots = axes.scatter(
        points[:, 0], points[:, 1], c=np.degrees(radians), s=size, cmap=_ANGLE_COLOURS, linewidths=0
    )
    dots.set_clim(0, 360)
    if opacity is not None and len(opacity):
        dots.set_alpha(opacity.tolist())


def _dot_size(n_rows: int) -> float:
    """In square points. Many rows get small dots, so that their density shows."""
    return float(np.clip(30_000 / max(n_rows, 1), 3, 24))


def _subtitle(axes: Axes, text: str) -> None:
    axes.set_title(text, color=_style.MUTED, fontsize=9)
