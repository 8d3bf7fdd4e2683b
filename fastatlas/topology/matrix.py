"""The checks on an overlap matrix and its threshold, shared by everything that reads topology."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

# Lets through two triangles that were summed in different orders in float32, and little else.
_SYMMETRY_TOLERANCE = 1e-4


def _first(flags: NDArray[np.bool_]) -> tuple[int, int]:
    return divmod(int(flags.argmax()), len(flags))


def as_overlap_matrix(W: Tensor | ArrayLike) -> NDArray[np.float64]:
    """An exactly symmetric float64 copy of W [m, m], which must be finite, non-negative and symmetric."""
    if isinstance(W, Tensor):
        W = W.detach().cpu()
        W = (W.double() if W.is_floating_point() else W).numpy()
    try:
        array = np.asarray(W)
    except ValueError as error:
        raise ValueError("W must be a square matrix [m, m], got rows of different lengths") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"W must be a tensor or array of real numbers, got {type(W).__name__} of {array.dtype}"
        )
    if array.ndim != 2 or array.shape[0] != array.shape[1] or array.size == 0:
        raise ValueError(f"W must be a square matrix [m, m] with m at least 1, got shape {list(array.shape)}")
    matrix = array.astype(np.float64)
    for flags, expected in ((~np.isfinite(matrix), "finite"), (matrix < 0, "non-negative")):
        if flags.any():
            i, j = _first(flags)
            raise ValueError(f"W must be {expected}, got W[{i}, {j}] = {matrix[i, j]}")
    if np.array_equal(matrix, matrix.T):
        return matrix
    uneven = ~np.isclose(matrix, matrix.T, rtol=_SYMMETRY_TOLERANCE, atol=0)
    if uneven.any():
        i, j = _first(uneven)
        raise ValueError(
            f"W must be symmetric, got W[{i}, {j}] = {matrix[i, j]} and W[{j}, {i}] = {matrix[j, i]}"
        )
    return (matrix + matrix.T) / 2


def as_threshold(tau: float, name: str = "tau") -> float:
    """`tau` as a float strictly between 0 and 1."""
    if not hasattr(tau, "__float__") or getattr(tau, "ndim", 0) != 0:
        raise TypeError(f"{name} must be a number, got {tau!r}")
    if not 0 < float(tau) < 1:
        raise ValueError(f"{name} must be strictly between 0 and 1, got {float(tau)}")
    return float(tau)


def rounded_like(W: Tensor | ArrayLike, tau: float) -> float:
    """`tau` in W's own precision, where `W > tau` compares: a float32 0.1 must tie with tau = 0.1."""
    if isinstance(W, Tensor) and W.is_floating_point():
        return torch.tensor(tau, dtype=W.dtype, device="cpu").item()
    if isinstance(W, np.ndarray) and W.dtype.kind == "f":
        return float(W.dtype.type(tau))
    return tau
