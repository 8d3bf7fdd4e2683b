"""Putting a layer's reconstruction in the place of a model's activations, for `attach` and `insert`."""

import torch
from torch import Tensor

from fastatlas.layer import AtlasAutoencoder
from fastatlas.models._far_rows import within_reach


def check_width(label: str, activations: Tensor, layer: AtlasAutoencoder) -> None:
    if activations.shape[-1] != layer.dim:
        raise ValueError(
            f"{label} must return rows of the layer's width, [..., {layer.dim}], "
            f"got {list(activations.shape)}"
        )


def without_far_rows(layer: AtlasAutoencoder, activations: Tensor, counted: Tensor | None) -> Tensor:
    """The flags `counted` [...], less the rows of `activations` [..., D] that lie far beyond the layer."""
    near = within_reach(layer, activations.to(layer.centre.device)).to(activations.device)
    return near if counted is None else counted & near


def reconstruct(layer: AtlasAutoencoder, activations: Tensor, counted: Tensor) -> Tensor:
    """The layer's output, computed on its own device and in its own dtype, and left in that dtype."""
    weight = layer.enc_weight
    x_hat: Tensor = layer(activations.to(weight.device, weight.dtype), counted.to(weight.device))
    return x_hat.to(activations.device)


def replaced(layer: AtlasAutoencoder, activations: Tensor, counted: Tensor) -> Tensor:
    """`activations`, with the reconstruction of each row that counts in its place."""
    x_hat = reconstruct(layer, activations, counted)
    if x_hat.dtype == layer.enc_weight.dtype == activations.dtype:
        return x_hat
    # The trip through another dtype may have rounded the other rows.
    return torch.where(counted[..., None], x_hat.to(activations.dtype), activations)
