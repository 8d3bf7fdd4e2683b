"""Work on many rows, a block at a time."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

# The elements of a temporary. On a CPU it stays in the cache, and is still large enough to hide overheads.
BLOCK_ELEMENTS = 1 << 20
# An accelerator needs thousands of rows to fill it, and to repay a launch. More would only take its memory.
_ACCELERATOR_BLOCK_ELEMENTS = 1 << 25
_NEIGHBOURHOOD_ELEMENTS = 1 << 23  # 32 MB, which only very wide rows reach


def block_elements(device: torch.device) -> int:
    """How many elements a temporary on `device` should have."""
    return BLOCK_ELEMENTS if device.type == "cpu" else _ACCELERATOR_BLOCK_ELEMENTS


def row_blocks(rows: Tensor, width: int) -> tuple[Tensor, ...]:
    """Split `rows` so that a [block, width] temporary suits their device."""
    return torch.split(rows, max(block_elements(rows.device) // width, 128))


def neighbour_blocks(indices: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Split `indices` [n, k] so that the rows [block, k, dim] that they name stay small."""
    return torch.split(indices, max(_NEIGHBOURHOOD_ELEMENTS // (indices.shape[1] * dim), 1))


def join_blocks(results: Iterable[Sequence[Tensor]], n_rows: int) -> list[Tensor]:
    """Concatenate each of the tensors that every block gives, to `n_rows` rows, as the blocks are computed.

    A list of small results would lie scattered among the large temporaries. The C allocator could then reuse
    none of those, and the process would grow as if there were no blocks.
    """
    joined: list[Tensor] = []
    start = 0
    for parts in results:
        joined = joined or [part.new_empty(n_rows, *part.shape[1:]) for part in parts]
        for whole, part in zip(joined, parts, strict=True):
            whole[start : start + len(part)] = part
        start += len(parts[0])
    return joined


def nearest(rows: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared distances and the indices, both [N, count], of the `points` nearest to each row."""
    found = (block.topk(count, largest=False) for block in squared_distances(rows, points))
    squares, indices = join_blocks(found, len(rows))
    return squares, indices


def squared_distances(rows: Tensor, points: Tensor) -> Iterator[Tensor]:
    """[block, n] for each block of `rows` [N, D] against `points` [n, D]. Rounding can leave them below 0."""
    norms = points.square().sum(1)
    for block in row_blocks(rows, len(points)):
        yield torch.addmm(norms, block, points.T, alpha=-2).add_(block.square().sum(1, keepdim=True))
