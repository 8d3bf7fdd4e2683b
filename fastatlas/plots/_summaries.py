"""Pictures of what was read from the rows: the barcode, the overlaps and the course of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter
from numpy.typing import ArrayLike, NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from fastatlas.fitting.result import Checkpoint
from fastatlas.plots import _style
from fastatlas.topology.matrix import as_overlap_matrix
from fastatlas.topology.reading import Topology

_MAX_BARS = 12  # of each dimension
_OVERLAP_RANGE = 1e-8  # the faintest overlap drawn, as a share of the largest
_TAU_TICKS = (0.5, 0.1, 1e-2, 1e-3, 1e-6, 1e-12, 1e-24, 1e-48)


def _position(tau: ArrayLike) -> NDArray[np.float64]:
    """Where thresholds lie on the axis. Features last for similar stretches of log(-log tau)."""
    return np.log(-np.log(np.asarray(tau, dtype=np.float64)))


def _draw_betti(axes: Axes, x: ArrayLike, betti: NDArray[Any], **line: Any) -> None:
    # Lines of falling width, so that equal numbers stay visible on top of each other.
    for k, width in enumerate((5, 3, 1.3)):
        axes.plot(
            x,
            betti[:, k],
            color=_style.BETTI_COLOURS[k],
            linewidth=width,
            label=_style.BETTI_NAMES[k],
            **line,
        )
    largest = max(int(betti.max()), 2)
    if largest > 8:
        axes.set_yscale("symlog", linthresh=3, linscale=1.2)
        axes.set_yticks([tick for tick in (0, 1, 2, 3, 10, 30, 100, 300, 1000, 3000) if tick <= largest])
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.0f}"))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(-0.3, largest * 1.35)
    axes.set_ylabel("Betti number")
    axes.grid(axis="y", color=_style.FAINT)
    axes.legend(frameon=False, ncols=3, loc="upper right", fontsize=9, columnspacing=0.8, handlelength=1)
    _style.quiet(axes)


def barcode(topology: Topology) -> Figure:
    """Draw the longest bars of each dimension over the Betti curve, with the window that was read.

    Args:
        topology: from `fit` or `read_topology`.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.barcode(result.topology).savefig("barcode.png")
    """
    figure = _style.new_figure(7.6, 6.2, f"Barcode and Betti curve: {_style.describe(topology.betti)}")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    tau = topology.curve.tau
    line = 0
    ticks = []
    for bars, name, colour in zip(topology.barcode, _style.BETTI_NAMES, _style.BETTI_COLOURS, strict=True):
        ends = _position(np.clip(bars, tau[-1], tau[0]))
        shown = np.argsort(ends[:, 0] - ends[:, 1], kind="stable")[:_MAX_BARS]
        read = (bars[shown, 0] > topology.relative_tau) & (bars[shown, 1] <= topology.relative_tau)
        heights = line + np.arange(len(shown))
        for chosen, alpha in ((read, 1.0), (~read, 0.35)):
            top.hlines(heights[chosen], *ends[shown][chosen].T, color=colour, linewidth=4, alpha=alpha)
        count = f"\n{len(shown)} of {len(bars)}" if len(bars) > len(shown) else ""
        ticks.append((line + (len(shown) - 1) / 2, name + count))
        line += len(shown) + 2
    top.set_yticks([height for height, _ in ticks], [label for _, label in ticks])
    top.set_ylim(line - 1, -1.5)
    _style.quiet(top)
    top.tick_params(axis="y", length=0, labelcolor=_style.INK)

    _draw_betti(bottom, _position(tau), topology.curve.betti, drawstyle="steps-mid")
    for axes in (top, bottom):
        axes.axvspan(*_position(topology.window), color=_style.FAINT, alpha=0.6, linewidth=0, zorder=0)
        axes.axvline(
            float(_position(topology.relative_tau)), color=_style.MUTED, linewidth=0.8, linestyle=":"
        )
    bottom.set_xticks(_position(_TAU_TICKS), [f"{tick:g}".replace("e-0", "e-") for tick in _TAU_TICKS])
    bottom.set_xlim(*(_position([tau[0], tau[-1]]) + np.array([0, 1e-3])))
    bottom.set_xlabel(r"relative threshold $\tau$ (shaded: the window that was read)")
    return figure


def overlap(W: Tensor | ArrayLike) -> Figure:
    """Draw the overlaps on a logarithmic scale, ordered so that charts that overlap are neighbours.

    Args:
        W: the overlaps [m, m], as from `layer.overlap.compute()`.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.overlap(result.layer.overlap.compute()).savefig("overlap.png")
    """
    matrix = as_overlap_matrix(W)
    largest = matrix.max() or 1.0
    order = np.arange(len(matrix), dtype=np.int32)
    if len(matrix) > 2:
        distances = squareform(-np.log(np.maximum(matrix / largest, _OVERLAP_RANGE)), checks=False)
        order = leaves_list(linkage(distances, "average", optimal_ordering=len(matrix) <= 512))
    figure = _style.new_figure(6.6, 5.8, "Overlap matrix W")
    axes = figure.subplots()
    image = axes.imshow(
        matrix[np.ix_(order, order)],
        cmap=colormaps["YlGnBu"].with_extremes(bad="white", under="white"),
        norm=LogNorm(largest * _OVERLAP_RANGE, largest),
    )
    ticks = np.arange(0, len(order), -(-len(order) // 32))
    axes.set_xticks(ticks, map(str, order[ticks]), rotation=90)
    axes.set_yticks(ticks, map(str, order[ticks]))
    axes.set_xlabel("chart, ordered by overlap", color=_style.INK)
    axes.tick_params(colors=_style.MUTED, labelsize=7, length=0)
    axes.spines[:].set_color(_style.FAINT)
    bar = figure.colorbar(
        image, shrink=0.8, aspect=30, label=r"$w_{ij}$ = mean of min($\alpha_i$, $\alpha_j$)"
    )
    bar.ax.spines[:].set_visible(False)
    _style.quiet(bar.ax)
    return figure


def history(checkpoints: Sequence[Checkpoint]) -> Figure:
    """Draw the losses and the Betti numbers over training.

    Args:
        checkpoints: `FitResult.history`.

    Returns:
        A matplotlib `Figure`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> fastatlas.plots.history(result.history).savefig("history.png")
    """
    if not checkpoints:
        raise ValueError("checkpoints must hold at least one entry of FitResult.history, got none")
    figure = _style.new_figure(10.5, 3.6, "Training")
    errors, entropy, shape = figure.subplots(1, 3, sharex=True)
    steps = [checkpoint.step for checkpoint in checkpoints]
    dots: dict[str, Any] = {"marker": "o", "markersize": 4}
    errors.plot(steps, [c.chart for c in checkpoints], color=_style.MUTED, label="single charts", **dots)
    errors.plot(steps, [c.reconstruction for c in checkpoints], color=_style.INK, label="mixture", **dots)
    errors.set_ylabel("held-out squared error")
    errors.legend(frameon=False, fontsize=9)
    entropy.plot(steps, [c.entropy for c in checkpoints], color=_style.INK, **dots)
    entropy.set_ylabel("gate entropy")
    for axes in (errors, entropy):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid(axis="y", color=_style.FAINT)
        _style.quiet(axes)
    _draw_betti(shape, steps, np.array([c.betti for c in checkpoints]), marker="o" if len(steps) == 1 else "")
    for axes in (errors, entropy, shape):
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return figure
