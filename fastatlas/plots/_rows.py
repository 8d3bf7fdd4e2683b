"""Pictures of the charts on the rows: their nerve, and their coordinates."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from fastatlas._arrays import as_tensor
from fastatlas.analysis.rows import Rows, inspecting, main_charts
from fastatlas.layer import AtlasAutoencoder
from fastatlas.plots import _camera, _style
from fastatlas.plots._sampling import sample_rows
from fastatlas.topology.persistence import Floats
from fastatlas.topology.reading import Topology

_MAX_PANELS = 32


def _draw_loops(axes: Axes, loops: Sequence[Sequence[int]], places: Floats, visible: Floats) -> list[Line2D]:
    handles = []
    for number, (loop, colour) in enumerate(zip(loops, _style.LOOP_COLOURS, strict=False), 1):
        sides = np.column_stack([loop, np.roll(loop, -1)])
        front = visible[sides].mean(1) > 0.4
        for chosen, shade, width, style in (
            (~front, colour, 2.0, (0, (1.5, 2))),
            (front, "white", 5.4, "solid"),
            (front, colour, 3.2, "solid"),
        ):
            lines = list(places[sides[chosen]])
            axes.add_collection(
                LineCollection(
                    lines, colors=shade, linewidths=width, linestyles=[style], capstyle="round", zorder=4
                )
            )
        axes.scatter(
            places[list(loop), 0],
            places[list(loop), 1],
            s=22 + 36 * visible[list(loop)],
            c=colour,
            edgecolors="white",
            zorder=5,
        )
        handles.append(Line2D([], [], color=colour, linewidth=3, label=f"loop {number}: {len(loop)} charts"))
    return handles


def nerve(
    layer: AtlasAutoencoder,
    data: Rows,
    topology: Topology,
    *,
    outliers: ArrayLike | None = (),
    elevation: float = 44.0,
) -> Figure:
    """Draw the rows, coloured by chart, under the nerve and its six shortest loops.

    Rows with more than three columns are projected on three principal axes, where a loop may seem to cross
    itself. What is hidden fades.

    Args:
        layer: a fitted layer.
        data: rows [..., D], as a tensor or an array. At most 30,000 of them are drawn.
        topology: what was read from that layer, such as `FitResult.topology`.
        outliers: the positions of rows to leave out, such as `FitResult.outliers`.
        elevation: the viewer's height in degrees, above the plane of the first two principal axes.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.nerve(result.layer, circle, result.topology).savefig("nerve.png")
    """
    rows = sample_rows(layer, data, outliers)
    if topology.charts.max(initial=0) >= layer.n_charts:
        raise ValueError(f"topology must be that of this layer's {layer.n_charts} charts, and it has more")
    charts = main_charts(layer, rows)
    # A chart stands at its rows' median, which outliers don't drag away; with no rows, where it was placed.
    centres = (layer.row_origin * layer.scale + layer.shift).cpu().double().numpy()
    for chart in np.unique(charts):
        centres[chart] = np.median(rows[charts == chart], axis=0)
    loops = topology.nerve.loops()
    drawn = [len(rows) + np.array(loop) for loop in loops[: len(_style.LOOP_COLOURS)]]
    view = _camera.view(np.concatenate([rows, centres]), drawn, elevation)
    visible = _camera.visibility(view)
    (points, places), (visible_points, visible_places) = (
        np.split(a, [len(rows)]) for a in (view[:, :2], visible)
    )

    aspect = np.clip(np.ptp(points[:, 1]) / (np.ptp(points[:, 0]) or 1), 0.4, 0.9)
    figure = _style.new_figure(
        7.6, 7.6 * aspect + 0.7, _style.describe(topology.betti) + _style.doubt(topology)
    )
    axes = figure.subplots()
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()
    axes.margins(0.02)
    edges, live = topology.nerve.edges, topology.charts
    colours = _style.chart_colours(layer.n_charts, edges)
    order = np.argsort(view[: len(rows), 2])
    strength = (0.16 + 0.66 * visible_points[order])[:, None]
    size = 36 * (0.5 + 0.5 * visible_points[order])
    axes.scatter(
        points[order, 0],
        points[order, 1],
        s=size,
        c=1 - strength * (1 - colours[charts[order]]),
        linewidths=0,
    )
    ink = np.tile([*to_rgb(_style.INK), 1.0], (len(edges), 1))
    ink[:, 3] = (0.07 + 0.7 * visible_places[edges].min(1)) * min(1, (400 / max(len(edges), 1)) ** 0.5)
    axes.add_collection(LineCollection(list(places[edges]), colors=ink, linewidths=0.8, zorder=2))
    axes.scatter(
        places[live, 0],
        places[live, 1],
        s=(6 + 20 * visible_places[live]) * min(1, 128 / max(len(live), 1)),
        c=1 - (0.4 + 0.6 * visible_places[live, None]) * (1 - np.array(to_rgb(_style.INK))),
        linewidths=0,
        zorder=3,
    )
    if handles := _draw_loops(axes, loops, places, visible_places):
        title = f"the {len(handles)} shortest of {len(loops)} loops" if len(loops) > len(handles) else None
        figure.legend(handles=handles, title=title, loc="outside lower center", ncols=3, frameon=False)
    if layer.dim > 3:
        axes.set_title(f"{layer.dim} dimensions, projected on principal axes", color=_style.MUTED, fontsize=9)
    return figure


def coordinates(
    layer: AtlasAutoencoder,
    data: Rows,
    *,
    outliers: ArrayLike | None = (),
    charts: Sequence[int] | None = None,
) -> Figure:
    """Draw each chart's rows in its first two coordinates, coloured by how far that chart alone misses them.

    A chart with one coordinate has that error on its vertical axis.

    Args:
        layer: a fitted layer.
        data: rows [..., D], as a tensor or an array. At most 30,000 of them are drawn.
        outliers: the positions of rows to leave out, such as `FitResult.outliers`.
        charts: the charts to draw. By default, the 32 with the most rows.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.coordinates(result.layer, circle).savefig("coordinates.png")
    """
    rows = sample_rows(layer, data, outliers)
    owners = main_charts(layer, rows)
    if charts is None:
        counts = np.bincount(owners)
        charts = sorted(np.argsort(-counts, kind="stable")[: min(_MAX_PANELS, np.count_nonzero(counts))])
    if len(charts) == 0 or not all(0 <= chart < layer.n_charts for chart in charts):
        raise ValueError(f"charts must list numbers between 0 and {layer.n_charts - 1}, got {list(charts)}")
    codes, errors = np.zeros((len(rows), layer.chart_dim)), np.zeros(len(rows))
    with inspecting(layer):
        for chart in map(int, charts):
            own = as_tensor(rows[owners == chart]).to(layer.enc_weight)
            local = layer.encode(own, chart)
            codes[owners == chart] = local.float().cpu().numpy()
            errors[owners == chart] = (layer.decode(local, chart) - own).float().norm(dim=-1).cpu().numpy()

    n_columns = min(len(charts), 8)
    n_lines = -(-len(charts) // n_columns)
    title = f"Coordinates in {len(charts)} of {layer.n_charts} charts"
    figure = _style.new_figure(max(1.2 * n_columns + 1, 4.5), 1.35 * n_lines + 0.8, title)
    panels = figure.subplots(n_lines, n_columns, squeeze=False).ravel()
    largest = np.quantile(errors[np.isin(owners, charts)], 0.98) if errors.any() else 1
    for axes in panels[len(charts) :]:
        axes.set_axis_off()
    for axes, chart in zip(panels, charts, strict=False):
        code, error = codes[owners == chart], errors[owners == chart]
        height = code[:, 1] if layer.chart_dim > 1 else error
        dots = axes.scatter(
            code[:, 0], height, c=error, s=6, cmap="viridis", vmin=0, vmax=largest, linewidths=0
        )
        axes.set_title(f"chart {chart}", color=_style.MUTED, fontsize=8, pad=2)
        axes.margins(0.1)
        axes.set(xticks=[], yticks=[], facecolor="#f3f5f7")
        axes.spines[:].set_visible(False)
        if layer.chart_dim > 1:
            axes.set_aspect("equal", adjustable="datalim")
    bar = figure.colorbar(
        dots, ax=list(panels), shrink=0.7, aspect=30, pad=0.02, label="error, in the data's units"
    )
    bar.ax.spines[:].set_visible(False)
    _style.quiet(bar.ax)
    return figure
