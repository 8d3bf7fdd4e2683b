"""Point clouds whose real Betti numbers are known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import cos, pi, sin
from numpy.random import Generator
from numpy.typing import NDArray

Points = NDArray[np.float64]
Sampler = Callable[[Generator, int], Points]


@dataclass(frozen=True)
class Shape:
    sample: Sampler
    chart_dim: int
    betti: tuple[int, int, int]


def _columns(*columns: Points | float) -> Points:
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def _angles(rng: Generator, n: int) -> Points:
    return rng.uniform(0, 2 * pi, n)


def _union(*parts: Sampler) -> Sampler:
    """Equally many rows from each part."""
    return lambda rng, n: np.concatenate([part(rng, -(-n // len(parts))) for part in parts])[:n]


def _ring(
    radius: float = 1, centre: tuple[float, float, float] = (0, 0, 0), upright: bool = False
) -> Sampler:
    def sample(rng: Generator, n: int) -> Points:
        t = _angles(rng, n)
        return radius * (_columns(cos(t), 0, sin(t)) if upright else _columns(cos(t), sin(t), 0)) + centre

    return sample


def _sphere(dim: int = 3, radius: float = 1, centre: float = 0) -> Sampler:
    def sample(rng: Generator, n: int) -> Points:
        x = rng.normal(size=(n, dim))
        return radius * x / np.linalg.norm(x, axis=1, keepdims=True) + centre * np.eye(dim)[0]

    return sample


def _blob(dim: int, centre: tuple[float, ...] | float = 0) -> Sampler:
    return lambda rng, n: rng.normal(size=(n, dim)) + centre


def _segment(start: tuple[float, float, float], end: tuple[float, float, float]) -> Sampler:
    return lambda rng, n: start + rng.uniform(size=(n, 1)) * np.subtract(end, start)


def _figure_eight(rng: Generator, n: int) -> Points:
    t = _angles(rng, n)
    return _columns(sin(t), sin(t) * cos(t))


def torus(radius: float) -> Sampler:
    """A tube of radius 1, around a circle of `radius`."""

    def sample(rng: Generator, n: int) -> Points:
        u, v = _angles(rng, n), _angles(rng, n)
        return _columns((radius + cos(v)) * cos(u), (radius + cos(v)) * sin(u), sin(v))

    return sample


def _flat_torus(rng: Generator, n: int) -> Points:
    u, v = _angles(rng, n), _angles(rng, n)
    return _columns(cos(u), sin(u), cos(v), sin(v))


def klein_bottle(radius: float) -> Sampler:
    """Like `torus`, but the tube turns over in a fourth dimension on its way around."""

    def sample(rng: Generator, n: int) -> Points:
        u, v = _angles(rng, n), _angles(rng, n)
        across = radius + cos(v)
        return _columns(across * cos(u), across * sin(u), sin(v) * cos(u / 2), sin(v) * sin(u / 2))

    return sample


def _swiss_roll(rng: Generator, n: int) -> Points:
    t = 1.5 * pi * (1 + 2 * rng.uniform(size=n))
    return _columns(t * cos(t), 21 * rng.uniform(size=n), t * sin(t))


def _trefoil(rng: Generator, n: int) -> Points:
    t = _angles(rng, n)
    return _columns(sin(t) + 2 * sin(2 * t), cos(t) - 2 * cos(2 * t), -sin(3 * t))


def _mobius_band(rng: Generator, n: int) -> Points:
    u, v = _angles(rng, n), rng.uniform(-0.5, 0.5, n)
    return _columns((1 + v * cos(u / 2)) * cos(u), (1 + v * cos(u / 2)) * sin(u), v * sin(u / 2))


def _cylinder(rng: Generator, n: int) -> Points:
    t = _angles(rng, n)
    return _columns(cos(t), sin(t), rng.uniform(-1.5, 1.5, n))


def _plate_with_holes(rng: Generator, n: int) -> Points:
    x = rng.uniform((-2, -1), (2, 1), (3 * n, 2))
    return x[np.hypot(abs(x[:, 0]) - 1, x[:, 1]) > 0.55][:n]


def _projective_plane(rng: Generator, n: int) -> Points:
    x, y, z = _sphere()(rng, n).T
    return _columns(x * y, x * z, y * z, (x * x - y * y) / 2, (x * x + y * y - 2 * z * z) / 12**0.5)


def _uneven(sampler: Sampler) -> Sampler:
    """Thin the rows so that their density falls twentyfold along the first axis."""

    def sample(rng: Generator, n: int) -> Points:
        x = rng.permutation(sampler(rng, 10 * n))
        position = (x[:, 0] - x[:, 0].min()) / np.ptp(x[:, 0])
        return x[rng.uniform(size=len(x)) < 20.0**-position][:n]

    return sample


TEN = {
    "circle": Shape(lambda rng, n: _ring()(rng, n)[:, :2], 1, (1, 1, 0)),
    "two circles": Shape(_union(_ring(), _ring(centre=(3, 0, 0))), 1, (2, 2, 0)),
    "figure-eight": Shape(_figure_eight, 1, (1, 2, 0)),
    "sphere": Shape(_sphere(), 2, (1, 0, 1)),
    "torus": Shape(torus(2), 2, (1, 2, 1)),
    "flat torus": Shape(_flat_torus, 2, (1, 2, 1)),
    "Klein bottle": Shape(klein_bottle(2), 2, (1, 1, 0)),
    "swiss roll": Shape(_swiss_roll, 2, (1, 0, 0)),
    "Gaussian": Shape(_blob(3), 3, (1, 0, 0)),
    "three Gaussians": Shape(_union(_blob(3), _blob(3, (12, 0, 0)), _blob(3, (0, 12, 0))), 3, (3, 0, 0)),
}

OTHERS = {
    "linked circles": Shape(_union(_ring(), _ring(centre=(1, 0, 0), upright=True)), 1, (2, 2, 0)),
    "crossing circles": Shape(_union(_ring(), _ring(upright=True)), 1, (1, 3, 0)),
    "trefoil knot": Shape(_trefoil, 1, (1, 1, 0)),
    "Mobius band": Shape(_mobius_band, 2, (1, 1, 0)),
    "cylinder": Shape(_cylinder, 2, (1, 1, 0)),
    "plate with two holes": Shape(_plate_with_holes, 2, (1, 2, 0)),
    "projective plane": Shape(_projective_plane, 2, (1, 0, 0)),
    "sphere and circle": Shape(_union(_sphere(), _ring(centre=(3, 0, 0))), 2, (2, 1, 1)),
    "sphere with its axis": Shape(
        _union(_sphere(), _sphere(), _segment((0, 0, -1), (0, 0, 1))), 2, (1, 1, 1)
    ),
    "uneven circle": Shape(_uneven(_ring()), 1, (1, 1, 0)),
    "uneven sphere": Shape(_uneven(_sphere()), 2, (1, 0, 1)),
    "uneven torus": Shape(_uneven(torus(2)), 2, (1, 2, 1)),
}

GAUSSIANS = {
    f"Gaussian in R^{dim}": Shape(_blob(dim), min(dim, 4), (1, 0, 0)) for dim in (2, 4, 8, 16, 32, 64)
}

THIN_TORI = {f"torus {radius}:1": Shape(torus(radius), 2, (1, 2, 1)) for radius in (6, 10, 15, 25)}

SHAPES = TEN | OTHERS | GAUSSIANS | THIN_TORI


def cloud(
    shape: Shape,
    seed: int,
    rows: int = 4000,
    noise: float = 0.02,
    dim: int | None = None,
    outliers: float = 0,
) -> NDArray[np.float32]:
    """Sample the shape, rotate it into R^dim, add noise, and replace a share of the rows by outliers.

    `noise` is the rms norm of Gaussian noise over the shape's rms radius. Outliers are uniform in the
    bounding box, made half as wide again and no thinner than the rms radius.
    """
    rng = np.random.default_rng(seed)
    x = shape.sample(rng, rows)
    x -= x.mean(axis=0)
    radius = np.sqrt(np.square(x).sum(axis=1).mean())
    if dim is not None:
        x = x @ np.linalg.qr(rng.normal(size=(dim, x.shape[1])))[0].T
    x += rng.normal(size=x.shape) * noise * radius / np.sqrt(x.shape[1])
    x = rng.permutation(x)
    middle, width = (x.max(axis=0) + x.min(axis=0)) / 2, np.maximum(1.5 * np.ptp(x, axis=0), radius)
    count = round(outliers * rows)
    x[:count] = middle + width * rng.uniform(-0.5, 0.5, (count, x.shape[1]))
    return rng.permutation(x).astype(np.float32)
