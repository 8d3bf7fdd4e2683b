"""How far recovered angles are from the true ones."""

import itertools

import numpy as np
from numpy.typing import ArrayLike, NDArray


def aligned(angles: ArrayLike, truth: ArrayLike) -> NDArray[np.float64]:
    """The sum or difference of the columns of `angles` [N, b1] that fits `truth` [N], turned onto it."""
    angles, truth = np.asarray(angles, dtype=np.float64), np.asarray(truth, dtype=np.float64)
    options = [
        angles @ signs for signs in itertools.product((-1, 0, 1), repeat=angles.shape[1]) if any(signs)
    ]
    matches = [np.nansum(np.exp(1j * (truth - option))) for option in options]
    best = np.abs(matches).argmax()
    return (options[best] + np.angle(matches[best])) % (2 * np.pi)


def angle_errors(angles: ArrayLike, truth: ArrayLike) -> NDArray[np.float64]:
    """[N], in degrees, up to rotation, reflection and a change of basis. A NaN angle counts as 180."""
    errors = np.abs(np.angle(np.exp(1j * (aligned(angles, truth) - np.asarray(truth)))))
    return np.nan_to_num(np.degrees(errors), nan=180)
