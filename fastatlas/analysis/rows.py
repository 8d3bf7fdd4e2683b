"""Passing people's rows through a layer, a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas._arrays import as_table, as_tensor, is_table
from fastatlas._torch import evaluating, without_autocast, without_tf32
from fastatlas.geometry.blocks import BLOCK_ELEMENTS
from fastatlas.layer import AtlasAutoencoder
from fastatlas.topology.persistence import Integers

Rows = Tensor | NDArray[Any]


def check_layer(layer: object) -> None:
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, got {type(layer).__name__}")


@contextmanager
def inspecting(layer: AtlasAutoencoder) -> Iterator[None]:
    """Full precision, no gradients, and no change to the layer's state."""
    with torch.no_grad(), evaluating(layer), without_autocast(layer.scale.device), without_tf32():
        yield


def flattened(layer: AtlasAutoencoder, name: str, data: Rows) -> tuple[Any, tuple[int, ...]]:
    """`data` [..., D] as a table [N, D], and its leading dimensions."""
    if not is_table(data):
        raise TypeError(
            f"{name} must be a tensor or an array, got {type(data).__name__}. Convert it with numpy.asarray"
        )
    table = as_table(data)
    if table.ndim == 0 or table.shape[-1] != layer.dim:
        raise ValueError(f"{name} must have shape [..., {layer.dim}], got {list(table.shape)}")
    return table if table.ndim == 2 else table.reshape(-1, layer.dim), tuple(table.shape[:-1])


def blocks(layer: AtlasAutoencoder, table: Any, width: int = 1) -> Iterator[Tensor]:
    """A table's rows on the layer's device, few enough for `width` numbers on each row and chart."""
    size = max(BLOCK_ELEMENTS // max(layer.dim, layer.n_charts * width), 128)
    for start in range(0, max(table.shape[0], 1), size):
        yield as_tensor(table[start : start + size]).to(layer.scale)


def main_charts(layer: AtlasAutoencoder, table: Any) -> Integers:
    """The chart with the largest weight for each of the rows [N, D]."""
    with inspecting(layer):
        return torch.cat([layer.route(block).main for block in blocks(layer, table)]).cpu().numpy()
