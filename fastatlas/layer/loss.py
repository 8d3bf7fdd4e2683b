"""What a forward pass reports, and the loss built from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._precision import at_least_float32


class AtlasOutput(NamedTuple):
    """A forward pass in detail. Masked rows have zero `alpha`, `chart_error` and `entropy`."""

    x_hat: Tensor  # [..., D]
    alpha: Tensor  # [..., m], or [..., k] for a routed layer
    chart_error: Tensor  # [...], in the data's units squared
    entropy: Tensor  # [...], in nats
    mask: Tensor | None  # [...], bool
    charts: Tensor | None = None  # [..., k]: the charts that a routed layer's `alpha` weighs


class AtlasLoss(NamedTuple):
    """`total`, and its three terms before weighting: scalars, each a mean over the rows that count."""

    total: Tensor
    reconstruction: Tensor
    entropy: Tensor
    chart: Tensor


def atlas_loss(
    x: Tensor, output: AtlasOutput, *, entropy_weight: float = 0.0, chart_weight: float = 1.0
) -> AtlasLoss:
    """|x_hat - x|^2 + entropy_weight * entropy + chart_weight * chart error.

    `output` is `layer(x, return_details=True)`. With `chart_weight=0` this is the method's own loss.
    """
    if not isinstance(output, AtlasOutput):
        raise TypeError(
            f"output must be the AtlasOutput of layer(x, return_details=True), got {type(output).__name__}"
        )
    _checks.floats("x", x)
    _checks.shape("x", x, output.x_hat.shape, "output.x_hat.shape")
    _checks.same_device("x", x, "output", output.x_hat)
    difference = at_least_float32(output.x_hat) - x
    count: Tensor | int
    if output.mask is None:
        count = torch.sym_max(output.entropy.numel(), 1)
    else:
        difference = torch.where(output.mask[..., None], difference, 0)
        count = output.mask.sum().clamp(min=1)
    reconstruction = difference.square().sum() / count
    entropy, chart = output.entropy.sum() / count, output.chart_error.sum() / count
    total = reconstruction
    # A term with no weight stays out of the graph, which spares its backward pass.
    for weight, term in ((entropy_weight, entropy), (chart_weight, chart)):
        if weight != 0:
            total = total + weight * term
    return AtlasLoss(total, reconstruction, entropy, chart)
