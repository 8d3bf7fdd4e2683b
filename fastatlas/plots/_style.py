"""The look that all the pictures share."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from fastatlas.topology.persistence import Floats, Integers
from fastatlas.topology.reading import Topology

INK = "#22303c"
MUTED = "#6b7783"
FAINT = "#e4e8ec"
BETTI_NAMES = ("$b_0$ pieces", "$b_1$ loops", "$b_2$ voids")
BETTI_COLOURS = ("#6db1e3", "#e8590c", "#14532d")
LOOP_COLOURS = ("#d7263d", "#1446a0", "#0b7a4b", "#7b2cbf", "#b86e00", "#111111")
CHART_COLOURS = (
    *("#5fa8d3", "#f4a259", "#6cc3a0", "#e88ba6", "#a393d8", "#e3c84f"),
    *("#4fc1cc", "#ee8a76", "#a2c563", "#cf8fd1", "#8aa4ec", "#c9a27e"),
)


def new_figure(width: float, height: float, title: str) -> Figure:
    figure = Figure(figsize=(width, height), dpi=130, layout="constrained", facecolor="white")
    figure.suptitle(title, color=INK, fontsize=13)
    return figure


def quiet(axes: Axes) -> None:
    """Thin grey axes, so that the data stands out."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(which="both", colors=MUTED, labelsize=9)
    axes.xaxis.label.set_color(INK)
    axes.yaxis.label.set_color(INK)


def chart_colours(n_charts: int, edges: Integers) -> Floats:
    """[m, 3]: each chart takes the colour that its neighbours, and then all charts, use least."""
    palette = np.array([to_rgb(colour) for colour in CHART_COLOURS])
    conflicts = np.zeros((n_charts, len(palette)))
    chosen = np.zeros(n_charts, dtype=np.int64)
    for chart in range(n_charts):
        chosen[chart] = conflicts[chart].argmin()
        conflicts[edges[edges[:, 0] == chart, 1], chosen[chart]] += n_charts
        conflicts[:, chosen[chart]] += 1
    return palette[chosen]


def doubt(topology: Topology) -> str:
    """What a title adds when the topology is in doubt."""
    return " (not reliable)" if topology.reliable is False else ""


def describe(betti: tuple[int, int, int]) -> str:
    nouns = ("piece", "loop", "void")
    return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in zip(betti, nouns, strict=True))
