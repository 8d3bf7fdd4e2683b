"""What distilgpt2's charts stand for, and the ring of weekdays inside one of them.

    python -m examples.weekdays [folder]

It needs `transformers`, and downloads distilgpt2. The activations, atlas.html and weekdays.png
go to the folder.
"""

import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

import fastatlas
from examples.calendar_setup import WEEKDAYS, Calendar, means

CHART_DIM = 16
N_LISTED = 18


def draw(description: fastatlas.Description, chart: int, points: Tensor, days: Tensor) -> Figure:
    figure = Figure(figsize=(11, 5), dpi=90, layout="constrained")
    listing, ring = figure.subplots(1, 2, width_ratios=(6, 5))
    # The charts of words: their commonest token begins one.
    words = [c for c in description.charts if c.tokens and c.tokens[0][0][0] == " " and c.index != chart]
    listed = [description.charts[chart], *sorted(words, key=lambda c: -c.n_rows)[: N_LISTED - 1]]
    for line, entry in enumerate(listed):
        tokens = " ".join(repr(text.strip())[1:-1] for text, _ in entry.tokens[:7])
        text = f"{entry.index:3} {entry.share:5.1%}  {textwrap.shorten(tokens, 56, placeholder='')}"
        style = {"weight": "bold" if entry.index == chart else None, "parse_math": False}
        listing.text(0, 1 - (line + 1) / N_LISTED, text, family="monospace", fontsize=9.5, **style)
    listing.set_title(f"{len(listed)} of {len(description.charts)} charts: share and commonest tokens")

    colours, centres = colormaps["hsv"](np.arange(7) / 7)[:, :3] * 0.8, means(points, days)
    ring.plot(*centres[[*range(7), 0]].T, color="lightgrey", zorder=0)
    ring.scatter(*points.T, c=colours[days], s=16, linewidths=0)
    for name, centre, colour in zip(WEEKDAYS, centres, colours, strict=True):
        away = (torch.tensor([56, 34]) * centre / centre.norm()).tolist()
        ring.annotate(name, centre.tolist(), away, textcoords="offset points", color=colour, ha="center")
    ring.set(aspect="equal", title=f"Unseen sentences, in a plane of chart {chart}'s coordinates")
    ring.margins(0.2)
    for axes in (listing, ring):
        axes.set_axis_off()
    return figure


def main(folder: str = "weekdays") -> None:
    calendar = Calendar(Path(folder))
    layer = calendar.atlas(CHART_DIM)
    description = fastatlas.describe(layer, calendar.cache, tokenizer=calendar.tokenizer)
    description.save_html(Path(folder, "atlas.html"))

    rows, days = calendar.rows_of(WEEKDAYS, calendar.cache)
    owners = layer.route(rows).main
    chart = int(owners.mode().values)
    print(f"Chart {chart} has {(owners == chart).sum()} of the {len(rows)} weekdays")
    # The plane in which the seven days differ most. Nothing tells it their order.
    centres = means(layer.encode(rows, chart), days)
    plane = torch.linalg.svd(centres - centres.mean(0)).Vh[:2]
    rows, days = calendar.rows_of(WEEKDAYS, calendar.unseen)
    points = (layer.encode(rows, chart) - centres.mean(0)) @ plane.T
    order = torch.atan2(*means(points, days).T).argsort()
    print("Around the ring:", ", ".join(WEEKDAYS[day] for day in order))
    draw(description, chart, points, days).savefig(Path(folder, "weekdays.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
