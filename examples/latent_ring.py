"""Close an autoencoder's latent space into a ring with `ShapeLoss`.

    python -m examples.latent_ring [latent_ring.png]

The autoencoder sees a photograph turn through three quarters of a circle, so its latent points form an open
arc. It is never told the angles.
"""

import copy
import sys

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor, nn

import fastatlas
from examples import photograph

ANGLES = np.linspace(0, 270, 720)  # every other view is held out
SIDE, STEPS, RATE = 16, 300, 3e-3
N_THUMBNAILS = 7


def mlp(n_in: int, n_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_in, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, n_out))


def train(autoencoder: nn.Sequential, views: Tensor, shape_weight: float) -> None:
    encoder, decoder = autoencoder
    one_ring = fastatlas.ShapeLoss((1, 1), n_clusters=128)  # many, so that the ends come close
    optimizer = torch.optim.Adam(autoencoder.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        z = encoder(views)
        loss = nn.functional.mse_loss(decoder(z), views)
        if shape_weight:
            loss = loss + shape_weight * one_ring(z)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def draw(axes: Axes, name: str, autoencoder: nn.Sequential, views: Tensor, angles: np.ndarray) -> None:
    error = nn.functional.mse_loss(autoencoder(views), views)
    z = autoencoder[0](views)
    z = z - z.mean(0)
    z = (z / z.square().sum(1).mean().sqrt()).numpy()
    gap = np.linalg.norm(z[0] - z[-1])
    title = f"{name}\nThe ends are {gap:.2f} rms radii apart; {error:.1%} of the variance is unexplained"
    print(title)

    axes.scatter(*z.T, c=angles, cmap="viridis", s=25, linewidths=0)
    for k in np.linspace(25, len(z) - 26, N_THUMBNAILS, dtype=int):
        thumbnail = OffsetImage(np.asarray(photograph.view(angles[k], 40)))
        place = z[k] * (1 + 0.45 / np.linalg.norm(z[k]))
        axes.add_artist(AnnotationBbox(thumbnail, tuple(place), frameon=False))
    axes.set(xlim=(-1.9, 1.9), ylim=(-1.9, 1.9), aspect="equal")
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def main(path: str = "latent_ring.png") -> None:
    torch.manual_seed(0)
    views = photograph.pixels(ANGLES, SIDE).flatten(1)
    views = views - views.mean(0)
    views = views / views.std()  # the mean squared error is then the unexplained share of the variance
    training, held_out = views[::2], views[1::2]

    plain = nn.Sequential(mlp(views.shape[1], 2), mlp(2, views.shape[1]))
    train(plain, training, shape_weight=0)
    shaped = copy.deepcopy(plain)
    train(plain, training, shape_weight=0)
    train(shaped, training, shape_weight=0.1)

    figure = Figure(figsize=(11, 5.8), dpi=90, layout="constrained")
    figure.suptitle("An autoencoder's latent points for held-out views, coloured by angle", fontsize=14)
    figure.supxlabel(photograph.CREDIT, fontsize=8, color="grey")
    left, right = figure.subplots(1, 2)
    draw(left, "Reconstruction alone", plain, held_out, ANGLES[1::2])
    draw(right, "With ShapeLoss((1, 1))", shaped, held_out, ANGLES[1::2])
    figure.savefig(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
