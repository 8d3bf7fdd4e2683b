"""Taking noise off rows: dropping the axes that hold only noise, and moving rows onto a curve or surface."""

import torch
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, nearest, neighbour_blocks, squared_distances
from fastatlas.geometry.dimension import principal_axes

_LEAST_COLUMNS = 16  # with fewer, the median axis may well be signal
_LEAST_AXES = 3  # a surface needs one to spare, to show how thick it is
_MOST_AXES = 128  # more would cost time, and hardly change which rows are neighbours
_MOST_ROWS_IF_WIDE = 1024
_PLANES_FOR_EACH_ROW = 12
_PLANES_AVERAGED = 3
_EM_ITERATIONS = 20


def signal_axes(rows: Tensor) -> Tensor | None:
    """The principal axes [r, D] of centred `rows` [n, D] that stand above the noise. None keeps every column.

    The threshold is Gavish and Donoho's for an unknown noise level, which has no parameter.
    """
    if rows.shape[1] < _LEAST_COLUMNS:
        return None
    if rows.shape[1] > _MOST_ROWS_IF_WIDE:
        rows = rows[:_MOST_ROWS_IF_WIDE]
    _, singular_values, axes = torch.linalg.svd(rows, full_matrices=False)
    aspect = min(rows.shape) / max(rows.shape)
    factor = 0.56 * aspect**3 - 0.95 * aspect**2 + 1.82 * aspect + 1.43
    count = int((singular_values > factor * singular_values.median()).sum())
    if count < 2:  # a shape needs two, so there is no telling signal from noise
        count = _MOST_AXES
    kept: Tensor = axes[: min(max(count, _LEAST_AXES), _MOST_AXES)]
    return kept


def flatten(rows: Tensor, dim: int, n_neighbours: int) -> Tensor:
    """Move shuffled `rows` [N, D] onto the planes of `dim` dimensions that fit `n_neighbours` at a time."""
    for _ in range(2):  # the second round finds its neighbours along the shape, and no longer across it
        anchors = rows[: max(_PLANES_FOR_EACH_ROW * len(rows) // n_neighbours, 200)]
        blocks = neighbour_blocks(nearest(anchors, rows, n_neighbours)[1], rows.shape[1])
        means, axes = join_blocks((principal_axes(rows[block], dim) for block in blocks), len(anchors))
        projections = [
            means[planes] + (rows[:, None] - means[planes]) @ axes[planes].mT @ axes[planes]
            for planes in nearest(rows, anchors, _PLANES_AVERAGED)[1].T
        ]
        rows = torch.cat(projections, dim=1).mean(1)
    return rows


def fit_gaussians(centres: Tensor, rows: Tensor, flattened: Tensor) -> Tensor:
    """Move `centres` [m, D] to the means of a mixture of round Gaussians, fitted to a curve's noisy `rows`.

    Flattening cuts the curve's corners, and this moves the centres back out. The Gaussians' variance comes
    from how far the `rows` [N, D] lie from their `flattened` selves.
    """
    # Half as much again, since each row has pulled its own line towards itself.
    variance = 1.5 * float((rows - flattened).square().sum(1).mean()) / (rows.shape[1] - 1)
    for _ in range(_EM_ITERATIONS if variance else 0):
        shares = torch.cat(list(squared_distances(rows, centres))).div_(-2 * variance).softmax(1)
        mass = shares.sum(0)[:, None]
        centres = torch.where(mass > 0, shares.T @ rows / mass, centres)
    return centres
