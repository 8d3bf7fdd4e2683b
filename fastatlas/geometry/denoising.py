"""Taking noise off rows: the axes that hold nothing else, and their offsets from their neighbours' plane."""

import torch
from torch import Tensor

from fastatlas.geometry.blocks import join_blocks, nearest, neighbour_blocks, squared_distances

_LEAST_COLUMNS = 16  # with fewer, the median axis may well be signal
_LARGEST_GRAM = 1024
_SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256)  # of the neighbourhoods that are tried
_PROBES = 256
THIN = 0.2  # a neighbourhood's variance across its plane over that along it
_NEARLY_THINNEST = 0.05
_PLANES_FOR_EACH_ROW = 12
_SETTLING_STEPS = 20


def signal_axes(rows: Tensor, least: int) -> Tensor | None:
    """The principal axes [r, D] of centred `rows` that stand above the noise, or None to keep every column.

    The threshold is Gavish and Donoho's for an unknown noise level, which has no parameter. Axes of
    noise make up the number to `least`.
    """
    if rows.shape[1] < _LEAST_COLUMNS:
        return None
    if rows.shape[1] > _LARGEST_GRAM:
        rows = rows[:_LARGEST_GRAM]
    _, strengths, axes = torch.linalg.svd(rows, full_matrices=False)
    aspect = min(rows.shape) / max(rows.shape)
    factor = 0.56 * aspect**3 - 0.95 * aspect**2 + 1.82 * aspect + 1.43
    count = int((strengths > factor * strengths.median()).sum())
    kept: Tensor = axes[: max(count, least)]
    return kept if count >= 2 else None


def _planes(patches: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The middles [n, 1, D] and the first `dim` principal axes [n, dim, D] of `patches` [n, k, D]."""
    middles = patches.mean(1, keepdim=True)
    return middles, torch.linalg.svd(patches - middles, full_matrices=False).Vh[:, :dim]


def _spread(rows: Tensor, neighbours: Tensor, dim: int) -> Tensor:
    """The variances [n, dim] of half of each row's `neighbours` [n, k], along the other half's axes."""
    axes = _planes(rows[neighbours[:, 0::2]], dim)[1]
    return (rows[neighbours[:, 1::2]] @ axes.mT).var(1)


def noise_scale(rows: Tensor, dim: int) -> tuple[int, float]:
    """How many neighbours make shuffled `rows` look `dim`-dimensional, and how thick they then are.

    Thickness is 0 for a clean curve or surface, and 1 for a round blob. The count is 0 if the fewest do,
    or if there is no dimension to spare. Planes are fitted on half the neighbours and judged on the rest.
    """
    sizes = [size for size in _SIZES if size <= len(rows) / 6 and dim < min(rows.shape[1], size // 2)]
    if not sizes:
        return 0, 0.0
    indices = nearest(rows[:_PROBES], rows, sizes[-1])[1]
    thickness = []
    for size in sizes:
        blocks = neighbour_blocks(indices[:, :size], rows.shape[1])
        spread = join_blocks(([_spread(rows, block, dim + 1)] for block in blocks), len(indices))[0].mean(0)
        thickness.append(float((spread[-1] / spread[-2]).nan_to_num()))
        if thickness[0] < THIN:
            return 0, thickness[0]
    enough = max(min(thickness) + _NEARLY_THINNEST, THIN)
    return next(size for size, each in zip(sizes, thickness, strict=True) if each <= enough), min(thickness)


def flatten(rows: Tensor, dim: int, n_neighbours: int) -> Tensor:
    """Move shuffled `rows` [N, D] onto the `dim`-planes that fit `n_neighbours` of them at a time."""
    for _ in range(2):  # the second round finds its neighbours along the shape, and no longer across it
        anchors = rows[: max(_PLANES_FOR_EACH_ROW * len(rows) // n_neighbours, 200)]
        blocks = neighbour_blocks(nearest(anchors, rows, n_neighbours)[1], rows.shape[1])
        middles, axes = join_blocks((_planes(rows[block], dim) for block in blocks), len(anchors))
        moved = [
            middles[near] + (rows[:, None] - middles[near]) @ axes[near].mT @ axes[near]
            for near in nearest(rows, anchors, 3)[1].T
        ]
        rows = torch.cat(moved, dim=1).mean(1)
    return rows


def settle(centres: Tensor, rows: Tensor, flattened: Tensor) -> Tensor:
    """Fit `centres` [m, D] to the noisy `rows` [N, D] of a curve, as a mixture of round Gaussians.

    Flattening cuts corners, and this moves the centres back out to where the rows came from.
    """
    # Half as much again, since each row pulls its own line towards itself.
    variance = 1.5 * float((rows - flattened).square().sum(1).mean()) / (rows.shape[1] - 1)
    for _ in range(_SETTLING_STEPS if variance else 0):
        shares = torch.cat(list(squared_distances(rows, centres))).div_(-2 * variance).softmax(1)
        mass = shares.sum(0)[:, None]
        centres = torch.where(mass > 0, shares.T @ rows / mass, centres)
    return centres
