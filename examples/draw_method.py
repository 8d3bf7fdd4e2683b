"""Draw the method on a ring: its charts, the gate's weights, the overlap matrix and the nerve.

python -m examples.draw_method [method.png]
"""

import sys

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import fastatlas

N_CHARTS = 8
TAU = 0.005
COLOURS = torch.tensor(colormaps["Dark2"].colors)
# The gate's temperature, in the data's squared units. A lower one leaves the overlaps too narrow to see.
TEMPERATURE = 0.2


def on_circle(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], dim=-1)


def draw_charts(axes: Axes, layer: fastatlas.AtlasAutoencoder, rows: Tensor) -> None:
    route = layer.route(rows)
    axes.scatter(*rows.T, c=(route.alpha @ COLOURS).clamp(0, 1), s=4, alpha=0.45, linewidths=0)
    for chart in range(N_CHARTS):
        coordinates = layer.encode(rows[route.alpha[:, chart] > 0.1], chart)
        ends = layer.decode(torch.stack(coordinates.aminmax())[:, None], chart)
        axes.plot(*ends.T, color=COLOURS[chart].tolist(), linewidth=2.5)
        axes.text(*1.27 * ends.mean(0), str(chart), ha="center", va="center")
    axes.set_title("1. Each chart fits a part of the rows")


def draw_weights(axes: Axes, layer: fastatlas.AtlasAutoencoder) -> None:
    degrees = torch.linspace(-22.5, 337.5, 721)
    alpha = layer.route(on_circle(degrees.deg2rad())).alpha
    for chart, weight in enumerate(alpha.T):
        axes.plot(degrees, weight, color=COLOURS[chart].tolist())
        axes.text(degrees[weight.argmax()], weight.max() + 0.03, str(chart), ha="center")
    axes.fill_between(degrees, alpha[:, 2].minimum(alpha[:, 3]), color="black")
    axes.set_xlabel("degrees around the ring\nblack: where charts 2 and 3 overlap")
    axes.set(ylabel=r"weight $\alpha_i$", ylim=(0, 1.05), xticks=[0, 90, 180, 270])
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("2. The gate shares each row out")


def draw_overlaps(axes: Axes, W: Tensor) -> None:
    axes.imshow(W, cmap="Greys", vmax=0.04)
    axes.set(xticks=range(N_CHARTS), yticks=range(N_CHARTS), xlabel="chart j\ndarker: more overlap")
    axes.set_ylabel("chart i")
    axes.set_title("3. The overlap matrix W")


def draw_nerve(axes: Axes, nerve: fastatlas.Nerve, centres: Tensor) -> None:
    for edge in nerve.edges:
        axes.plot(*centres[edge].T, color="black", zorder=1)
    axes.scatter(*centres.T, c=COLOURS, s=420)
    for chart, centre in enumerate(centres):
        axes.text(*centre, str(chart), color="white", weight="bold", ha="center", va="center")
    pieces, loops = nerve.betti()
    axes.text(0, 0, f"pieces: $b_0$ = {pieces}\nloops: $b_1$ = {loops}", ha="center", va="center", size=12)
    axes.set_title("4. The nerve joins charts that overlap")


@torch.no_grad()
def main(path: str = "method.png") -> None:
    torch.manual_seed(0)
    rows = on_circle(2 * torch.pi * torch.rand(4000)) + 0.05 * torch.randn(4000, 2)
    centres = on_circle(2 * torch.pi * torch.arange(N_CHARTS) / N_CHARTS)
    layer = fastatlas.AtlasAutoencoder(dim=2, n_charts=N_CHARTS, chart_dim=1)
    layer.initialize(rows, cover=fastatlas.Cover(centres, TEMPERATURE))
    W = fastatlas.ops.overlap(layer.route(rows).alpha)

    figure = Figure(figsize=(8.4, 7.6), layout="constrained")
    (charts, weights), (overlaps, nerve) = figure.subplots(2, 2)
    draw_charts(charts, layer, rows)
    draw_weights(weights, layer)
    draw_overlaps(overlaps, W)
    draw_nerve(nerve, fastatlas.Nerve(W, TAU), centres)
    for axes in (charts, nerve):
        axes.set(aspect="equal", xlim=(-1.35, 1.35), ylim=(-1.35, 1.35))
        axes.set_axis_off()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
