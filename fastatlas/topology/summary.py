"""A few points that have the shape of a batch of rows, whatever its scale. Gradients reach every row."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

# For finding the longest axis. More also find one that is hardly longer than the next, which gains little.
_POWER_ITERATIONS = 12
# The least factor on the longest axis. Less would still see flatter shapes, with larger gradients.
_LEAST_FACTOR = 1e-3
_LLOYD_ITERATIONS = 3  # more would space the means a little more evenly


def standardized(rows: Tensor) -> Tensor:
    """`rows` [N, D], which must vary, centred and at an rms radius of 1, with their longest axis shortened.

    That axis keeps at most half of the variance. Otherwise flattening the rows would hide their loops.
    In two dimensions this is whitening. In many, whitening would make the noise as large as the shape.
    """
    # These first steps keep the squares within the dtype's range. The result does not depend on the factors.
    rows = rows / rows.detach().abs().max()
    rows = rows - rows.detach()[0]
    rows = rows - rows.mean(0)
    rows = rows / rows.detach().abs().max()

    axis = rows[vector_norm(rows, dim=1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        axis = (rows @ axis) @ rows
        axis = axis / vector_norm(axis)
    along = torch.outer(rows @ axis, axis)
    across = rows - along
    factor = (vector_norm(across) / vector_norm(along)).clamp(_LEAST_FACTOR, 1)
    rows = across + factor * along
    rms_radius: Tensor = vector_norm(rows) / math.sqrt(len(rows))
    return rows / rms_radius


def cluster_means(rows: Tensor, n_clusters: int) -> Tensor:
    """The means [n_clusters, D] of k-means clusters of `rows` [N, D]. No random number is drawn."""
    with torch.no_grad():
        centres = _farthest_rows(rows, n_clusters)
        for _ in range(_LLOYD_ITERATIONS - 1):
            centres = _lloyd_step(rows, centres)
    return _lloyd_step(rows, centres)


def _farthest_rows(rows: Tensor, count: int) -> Tensor:
    """`count` rows, each the farthest from those before it. So even a small far piece gets one."""
    squares = rows.square().sum(1)
    least = torch.full_like(squares, torch.inf)  # each row's squared distance from the chosen ones
    index, chosen = squares.argmax(0, keepdim=True), []
    for _ in range(count):
        chosen.append(rows[index])
        least = least.minimum(torch.addmv(squares + squares[index], rows, chosen[-1][0], alpha=-2))
        index = least.argmax(0, keepdim=True)
    return torch.cat(chosen)


def _lloyd_step(rows: Tensor, centres: Tensor) -> Tensor:
    """Move each centre to the mean of the rows that are nearest to it.

    A centre that no row is nearest to becomes a copy of the largest cluster's mean, which adds no shape.
    """
    nearest = torch.addmm(centres.square().sum(1), rows.detach(), centres.T, alpha=-2).argmin(1)
    clusters = torch.arange(len(centres), device=rows.device)
    is_member = clusters[:, None] == nearest  # [n_clusters, N]
    counts = is_member.sum(1)
    is_member = is_member[torch.where(counts > 0, clusters, counts.argmax())]
    shares = is_member.to(rows.dtype) / is_member.sum(1, keepdim=True)
    return shares @ rows
