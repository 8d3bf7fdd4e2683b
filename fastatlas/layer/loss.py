"""What a forward pass reports, and the loss built from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._torch import assert_async, register_namedtuple, traced


class AtlasOutput(NamedTuple):
    """A forward pass in detail, as `layer(x, return_details=True)` returns it. `atlas_loss` takes it.

    A masked row has zero `alpha`, `chart_error` and `entropy`.

    Attributes:
        x_hat: the reconstruction, `[..., D]`.
        alpha: each row's weights on the m charts, `[..., m]`, or `[..., k]` in a layer with `top_k`.
        chart_error: `sum_i alpha_i |y_i - x|^2` for each row, `[...]`, where y_i is chart i's output. It is
            in the data's units, squared.
        entropy: the entropy of each row's weights, `[...]`, in nats. It is 0 if one chart has all the weight.
        mask: the call's mask as bool, `[...]`, or None if it had none.
        charts: with `top_k`, the indices `[..., k]` of the charts that `alpha` weighs. Otherwise None.

    Example:
        >>> layer = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1)
        >>> output = layer(torch.rand(100, 3), return_details=True)
        >>> output.x_hat.shape, output.alpha.shape, output.chart_error.shape
        (torch.Size([100, 3]), torch.Size([100, 8]), torch.Size([100]))
    """

    x_hat: Tensor
    alpha: Tensor
    chart_error: Tensor
    entropy: Tensor
    mask: Tensor | None
    charts: Tensor | None = None


# A name under which `torch.export.save` can write it.
register_namedtuple(AtlasOutput, serialized_type_name="fastatlas.AtlasOutput")


class NonNegativeOutput(AtlasOutput):
    """The output of a layer whose charts cannot give a negative value."""

    __slots__ = ()


class AtlasLoss(NamedTuple):
    """The loss that `atlas_loss` returns, and its three terms before weighting.

    Each is a scalar: the mean over the rows that count, or 0 if none does.

    Attributes:
        total: the weighted sum of the terms. Call `backward` on this.
        reconstruction: the squared error `|x_hat - x|^2`, summed over a row's D columns.
        entropy: the entropy of the gate's weights, in nats.
        chart: the chart error `sum_i alpha_i |y_i - x|^2`, where y_i is chart i's output.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.rand(100, 3)
        >>> loss = fastatlas.atlas_loss(x, layer(x, return_details=True))
        >>> torch.allclose(loss.total, loss.reconstruction + loss.chart)
        True
    """

    total: Tensor
    reconstruction: Tensor
    entropy: Tensor
    chart: Tensor


def atlas_loss(
    x: Tensor, output: AtlasOutput, *, entropy_weight: float = 0.0, chart_weight: float = 1.0
) -> AtlasLoss:
    """Compute the loss that trains a layer to reconstruct its input.

    It is the mean over the rows that count of
    `|x_hat - x|^2 + entropy_weight * entropy + chart_weight * chart_error`.

    Args:
        x: the rows to reconstruct, `[..., D]`. Gradients reach them too. Detach them to keep the loss from
            reshaping what comes before the layer.
        output: what `layer(x, return_details=True)` returned.
        entropy_weight: the weight of the gate's entropy. Above 0, it makes each row use fewer charts.
        chart_weight: the weight of the chart error. It makes each chart reconstruct its rows on its own, and
            not only in the mix. With 0, this is the loss of the original method.

    Returns:
        An `AtlasLoss`, with the `total` and its three terms before weighting.

    Raises:
        ValueError: in the backward pass, if x has negative values, and the layer has ReLU decoders and was
            never initialised. Training could not reach those values. On a GPU or in a compiled graph, this is
            a failed assertion instead.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.randn(100, 3)
        >>> layer.initialize(x)
        >>> loss = fastatlas.atlas_loss(x, layer(x, return_details=True))
        >>> loss.total.backward()
        >>> layer.enc_weight.grad.shape
        torch.Size([8, 1, 3])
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
