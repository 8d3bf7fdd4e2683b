"""A photograph that turns through a full circle traces one loop in DINOv2's class token.

    python -m examples.rotating_photograph [rotating_photograph.png]

It needs `transformers`, and downloads facebook/dinov2-small. The atlas is never told the angles; the picture
uses them to show that the loop it finds is the rotation.
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor

import fastatlas
from examples import dinov2_setup

MODULE = "encoder.layer.5"  # the sixth block of twelve
N_THUMBNAILS = 12


def class_token(pixels: Tensor) -> Tensor:
    return (torch.arange(1 + dinov2_setup.GRID**2) == 0).expand(len(pixels), -1)


def draw(features: Tensor, result: fastatlas.FitResult) -> Figure:
    figure = Figure(figsize=(11, 5.6), dpi=100, layout="constrained")
    figure.suptitle(f"DINOv2 on a rotating photograph: Betti numbers {result.topology.betti}", fontsize=14)
    figure.supxlabel(dinov2_setup.CREDIT, fontsize=8, color="grey")
    cloud, wheel = figure.subplots(1, 2)
    for axes in (cloud, wheel):
        axes.set_aspect("equal", adjustable="box" if axes is wheel else "datalim")
        axes.set_axis_off()

    with torch.no_grad():
        alpha = result.layer(features, return_details=True).alpha.numpy()
    centred = (features - features.mean(0)).numpy()
    projected = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    turns = np.radians(dinov2_setup.ANGLES)
    on_wheel = np.column_stack([-np.sin(turns), np.cos(turns)])
    for axes, points in ((cloud, projected), (wheel, on_wheel)):
        places = alpha.T @ points / alpha.sum(0).clip(1e-12)[:, None]  # each chart, at the mean of its rows
        axes.scatter(*points.T, c=turns, cmap="hsv", s=70, alpha=0.25, linewidths=0)
        for edge in result.topology.nerve.edges:
            axes.plot(*places[edge].T, color="grey", linewidth=0.7)
        for loop in result.topology.nerve.loops():
            axes.plot(*places[[*loop, loop[0]]].T, "o-", color="#22303c", markersize=4, linewidth=1.6)
    for k in range(0, len(turns), len(turns) // N_THUMBNAILS):
        thumbnail = OffsetImage(np.asarray(dinov2_setup.view(dinov2_setup.ANGLES[k])), zoom=0.38)
        wheel.add_artist(AnnotationBbox(thumbnail, tuple(1.38 * on_wheel[k]), frameon=False))
    wheel.set(xlim=(-1.65, 1.65), ylim=(-1.65, 1.65))
    cloud.set_title(f"The loop, on 2 of {features.shape[1]} principal axes", fontsize=11)
    wheel.set_title("The same charts, placed at their rows' true angles", fontsize=11)
    return figure


def main(path: str = "rotating_photograph.png") -> None:
    stream = fastatlas.collect(dinov2_setup.load_model(), MODULE, dinov2_setup.batches(), mask=class_token)
    features = torch.cat(list(stream))
    result = fastatlas.fit(features, chart_dim=1)
    print(f"Betti numbers {result.topology.betti}, reliable: {result.topology.reliable}")
    print(f"Unexplained variance {result.unexplained_variance:.4f}, with {result.layer.n_charts} charts")
    for warning in result.topology.warnings:
        print(warning)
    draw(features, result).savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
