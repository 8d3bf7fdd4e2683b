"""Recover the angle of a rotating photograph from the loop that it traces in DINOv2's class token.

    python -m examples.rotating_photograph [rotating_photograph.png]

It needs `transformers`, and downloads facebook/dinov2-small. The atlas is never told the angles. They
serve only to choose where the recovered angle starts and which way it runs, and to measure its error.
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor

import fastatlas
from examples import dinov2_setup, photograph
from examples.angle_errors import aligned, angle_errors

MODULE = "encoder.layer.5"  # the sixth block of twelve
N_THUMBNAILS = 12


def class_token(pixels: Tensor) -> Tensor:
    return (torch.arange(1 + dinov2_setup.GRID**2) == 0).expand(len(pixels), -1)


def draw(result: fastatlas.FitResult, found: np.ndarray, errors: np.ndarray) -> Figure:
    figure = Figure(figsize=(11, 5.4), dpi=90, layout="constrained")
    figure.suptitle(f"DINOv2 on a rotating photograph: Betti numbers {result.topology.betti}", fontsize=14)
    figure.supxlabel(photograph.CREDIT, fontsize=8, color="grey")
    wheel, against = figure.subplots(1, 2)

    on_wheel = np.column_stack([-np.sin(found), np.cos(found)])
    wheel.scatter(*on_wheel.T, c=photograph.ANGLES, cmap="hsv", s=60, linewidths=0)
    for k in range(0, len(found), len(found) // N_THUMBNAILS):
        thumbnail = OffsetImage(
            np.asarray(photograph.view(photograph.ANGLES[k], dinov2_setup.SIDE)), zoom=0.36
        )
        wheel.add_artist(AnnotationBbox(thumbnail, tuple(1.36 * on_wheel[k]), frameon=False))
    wheel.set(xlim=(-1.6, 1.6), ylim=(-1.6, 1.6), aspect="equal", title="Each view, at its recovered angle")
    wheel.set_axis_off()

    against.axline((0, 0), slope=1, color="lightgrey", zorder=0)
    against.scatter(photograph.ANGLES, np.degrees(found), c=photograph.ANGLES, cmap="hsv", s=8)
    ticks = range(0, 361, 90)
    against.set(xlabel="true angle", ylabel="recovered angle", xticks=ticks, yticks=ticks, aspect="equal")
    against.set_title(f"Error: median {np.median(errors):.1f}°, largest {errors.max():.1f}°")
    against.spines[["top", "right"]].set_visible(False)
    return figure


def main(path: str = "rotating_photograph.png") -> None:
    stream = fastatlas.collect(dinov2_setup.load_model(), MODULE, dinov2_setup.batches(), mask=class_token)
    features = torch.cat(list(stream))
    result = fastatlas.fit(features, chart_dim=1)
    print(f"Betti numbers {result.topology.betti}, reliable: {result.topology.reliable}")
    print(f"Unexplained variance {result.unexplained_variance:.4f}, with {result.layer.n_charts} charts")
    for warning in result.topology.warnings:
        print(warning)
    angles = fastatlas.circular_coordinates(result.layer, result.topology, features).numpy()
    truth = np.radians(photograph.ANGLES)
    errors = angle_errors(angles, truth)
    print(f"The angle's error: median {np.median(errors):.1f} degrees, largest {errors.max():.1f}")
    draw(result, aligned(angles, truth), errors).savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
