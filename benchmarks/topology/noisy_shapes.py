"""The noise benchmark of Damrich, Berens and Kobak 2024: five shapes in R^50, with noise on every axis."""

import numpy as np
from numpy import cos, pi, sin
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.topology.shapes import TEN, Points, Shape

SIGMAS = (0.1, 0.2, 0.3)
_ROWS, _DIM = 1000, 50


def _circle(_: Generator, n: int) -> Points:
    t = np.linspace(0, 2 * pi, n, endpoint=False)
    return np.c_[cos(t), sin(t), 0 * t]


def _linked_circles(rng: Generator, n: int) -> Points:
    return np.r_[_circle(rng, n // 2), _circle(rng, n - n // 2)[:, [0, 2, 1]] + (1, 0, 0)]


def _eyeglasses(_: Generator, n: int) -> Points:
    """Two open unit circles with centres 3 apart, joined by two segments 0.7 apart. Evenly spaced."""
    opening = np.arcsin(0.35)
    arc, bridge = 2 * (pi - opening), 3 - 2 * cos(opening)
    along = np.linspace(0, arc + bridge, n // 2, endpoint=False)
    t = opening + np.minimum(along, arc)
    half = np.c_[cos(t) - 1.5 + np.maximum(along - arc, 0), sin(t), 0 * t]
    return np.r_[half, -half]


def _even_torus(rng: Generator, n: int) -> Points:
    """Radii 2 and 1, uniform by area."""
    x = TEN["torus"].sample(rng, 4 * n)
    return x[rng.uniform(0, 3, len(x)) < np.hypot(x[:, 0], x[:, 1])][:n]


NOISY = {
    "circle": Shape(_circle, 1, (1, 1, 0)),
    "linked circles": Shape(_linked_circles, 1, (2, 2, 0)),
    "eyeglasses": Shape(_eyeglasses, 1, (1, 1, 0)),
    "sphere": TEN["sphere"],
    "torus": Shape(_even_torus, 2, (1, 2, 1)),
}


def noisy_cloud(shape: Shape, seed: int, sigma: float, bent: bool = False) -> NDArray[np.float32]:
    """1,000 rows in R^50, with Gaussian noise of standard deviation `sigma` on every axis.

    The benchmark's shapes lie in three dimensions, which flatters PCA. `bent`, which is no part of it, first
    rolls each axis into an arc of radius 1.5, which keeps lengths and takes six dimensions.
    """
    rng = np.random.default_rng(seed)
    x = shape.sample(rng, _ROWS)
    if bent:
        x = 1.5 * np.c_[cos(x / 1.5), sin(x / 1.5)]
    x = x @ np.linalg.qr(rng.normal(size=(_DIM, x.shape[1])))[0].T
    return rng.permutation(rng.normal(x, sigma)).astype(np.float32)
