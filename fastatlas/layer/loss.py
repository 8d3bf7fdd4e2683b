"""What a forward pass reports, and the loss built from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._torch import assert_async, register_namedtuple, traced


class AtlasOutput(NamedTuple):
    """A forward pass in detail. Masked rows have zero `alpha`, `chart_error` and `entropy`."""

    x_hat: Tensor  # [..., D]
    alpha: Tensor  # [..., m], or [..., k] for a routed layer
    chart_error: Tensor  # [...], in the data's units squared
    entropy: Tensor  # [...], in nats
    mask: Tensor | None  # [...], bool
    charts: Tensor | None = None  # [..., k]: the charts of a routed layer's `alpha`


# A name under which `torch.export.save` can write it.
register_namedtuple(AtlasOutput, serialized_type_name="fastatlas.AtlasOutput")


class NonNegativeOutput(AtlasOutput):
    """The output of a layer whose charts cannot give a negative value."""

    __slots__ = ()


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

    Args:
        x: [..., D], the rows to reconstruct.
        output: `layer(x, return_details=True)`.
        entropy_weight: above 0, it makes the gate sharper.
        chart_weight: makes each decoder invert its own encoder. With 0 this is the method's own loss.

    Returns:
        The `total`, and its three terms before weighting.

    Raises:
        ValueError: in the backward pass, if x has negative values and the layer's ReLU decoders were never
            initialised. Training could not reach those values.

    Example:
        >>> layer, x = AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.randn(100, 3)
        >>> layer.initialize(x)
        >>> atlas_loss(x, layer(x, return_details=True)).total.backward()
    """
    if not isinstance(output, AtlasOutput):
        raise TypeError(
            f"output must be the AtlasOutput of layer(x, return_details=True), got {type(output).__name__}"
        )
    _checks.floats("x", x)
    _checks.shape("x", x, output.x_hat.shape, "output.x_hat.shape")
    _checks.same_device("x", x, "output", output.x_hat)
    dtype = torch.promote_types(torch.promote_types(x.dtype, output.x_hat.dtype), torch.float32)
    x, x_hat = (rows if rows.dtype == dtype else rows.to(dtype) for rows in (x, output.x_hat))
    count: Tensor | int
    if output.mask is None:
        count = max(output.entropy.numel(), 1)
    else:
        x_hat, x = (torch.where(output.mask[..., None], rows, 0) for rows in (x_hat, x))
        count = output.mask.sum().clamp(min=1)
    reconstruction = torch.nn.functional.mse_loss(x_hat, x, reduction="sum") / count
    entropy, chart = output.entropy.sum() / count, output.chart_error.sum() / count
    if isinstance(output, NonNegativeOutput):
        _refuse_to_train_if_negative(x.detach(), (reconstruction, chart))
    total = reconstruction
    # A term with no weight stays out of the graph, which spares its backward pass.
    for weight, term in ((entropy_weight, entropy), (chart_weight, chart)):
        if weight != 0:
            total = total + (term if weight == 1 else weight * term)
    return AtlasLoss(total, reconstruction, entropy, chart)


def _refuse_to_train_if_negative(x: Tensor, terms: tuple[Tensor, ...]) -> None:
    """Make the backward pass of `terms` raise if x has a negative value. Their values stay as defined."""
    message = (
        "x must not be negative for a layer that was never initialised, got negative values, which its ReLU "
        "decoders cannot reconstruct. Call layer.initialize(sample) first, or build the layer with "
        "decoder_activation='identity'."
    )
    if not x.numel():
        return
    if traced([x]):  # a compiled graph can neither branch on a value nor hold a hook that raises
        assert_async(~(x.min() < 0), message)
        return
    least = x.min()
    if least.is_cpu and not float(least) < 0:
        return

    def refuse(_: Tensor) -> None:
        if least.is_cpu:
            raise ValueError(message)
        assert_async(~(least < 0), message)  # asking a GPU for the answer would stall it

    for term in terms:
        if term.requires_grad:
            term.register_hook(refuse)
