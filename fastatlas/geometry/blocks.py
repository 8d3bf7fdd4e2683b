"""Work on many rows, a block at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENTS = 1 << 20  # of a temporary: small enough to stay in cache, large enough to hide overheads


def row_blocks(rows: Tensor, width: int) -> tuple[Tensor, ...]:
    """Split `rows` so that a [block, width] temporary stays small."""
    return torch.split(rows, max(BLOCK_ELEMENTS // width, 128))


def squared_distances(rows: Tensor, points: Tensor) -> Iterator[Tensor]:
    """[block, n] for each block of `rows` [N, D] against `points` [n, D]. Rounding can leave them below 0."""
    norms = points.square().sum(1)
    for block in row_blocks(rows, len(points)):
        yield torch.addmm(norms, block, points.T, alpha=-2).add_(block.square().sum(1, keepdim=True))
