"""The losses of layers deep inside a model."""

import contextlib
import functools
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import at_least_float32, recomputing
from fastatlas.layer import AtlasAutoencoder, AtlasLoss, atlas_loss
from fastatlas.models import _modules
from fastatlas.models._far_rows import has_frame
from fastatlas.models._following import Visit, check_mask, follow
from fastatlas.models.hooks.interception import Method
from fastatlas.models.inserted.atlas import atlases_in
from fastatlas.models.masks.rows import MaskFunction


class _Recording(threading.local):
    """The layers that this thread is recording."""

    def __init__(self) -> None:
        self.layers: set[nn.Module] = set()


_RECORDING = _Recording()


class _Call(NamedTuple):
    """One call of a layer."""

    loss: AtlasLoss
    x: Tensor  # [..., D]
    counted: Tensor | None  # [...]


class LossRecord:
    """The losses of the calls that a `record_losses` block has seen so far. That block gives you one.

    Example:
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2, decoder_activation="identity")
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
        >>> with fastatlas.record_losses(model) as record:
        ...     output = model(torch.randn(10, 4))
        >>> record.total.shape, record.relative.shape
        (torch.Size([]), torch.Size([]))
    """

    def __init__(self, layers: dict[str, AtlasAutoencoder]) -> None:
        self._layers = layers
        self._calls: dict[str, list[_Call]] = {name: [] for name in layers}

    @property
    def layers(self) -> dict[str, AtlasLoss]:
        """The loss of each layer that ran, summed over its calls.

        Returns:
            A dict from each layer's name in the model to its `AtlasLoss`.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2, decoder_activation="identity")
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
            >>> with fastatlas.record_losses(model) as record:
            ...     output = model(torch.randn(10, 4))
            >>> list(record.layers)
            ['1']
        """
        return {
            name: AtlasLoss(*map(_sum, zip(*(call.loss for call in calls), strict=True)))
            for name, calls in self._calls.items()
            if calls
        }

    @property
    def total(self) -> Tensor:
        """The sum of the layers' losses.

        Returns:
            A scalar, in the squared units of the layers' data.

        Raises:
            RuntimeError: if no layer has run, or a layer that should train ran without gradients. That
                happens under activation checkpointing with `use_reentrant=True`.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2, decoder_activation="identity")
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
            >>> with fastatlas.record_losses(model) as record:
            ...     output = model(torch.randn(10, 4))
            >>> torch.equal(record.total, record.layers["1"].total)
            True
        """
        self._check_can_train()
        return _sum([loss.total for loss in self.layers.values()])

    @property
    def relative(self) -> Tensor:
        """The sum of the layers' losses, each divided by the variance of its data. Add this to your loss.

        It does not depend on the size of the activations, so one weight, such as 0.01, suits any model.

        The variance is summed over the D columns. It is the one that `initialize` measured, which is
        `layer.scale` squared. For a layer that was never initialised, it is the batch's.

        Returns:
            A scalar, with no units.

        Raises:
            RuntimeError: in the same cases as `total`.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2, decoder_activation="identity")
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
            >>> with fastatlas.record_losses(model) as record:
            ...     output = model(torch.randn(10, 4))
            >>> loss = output.square().mean() + 0.01 * record.relative
            >>> loss.backward()
        """
        self._check_can_train()
        return _sum(
            [
                call.loss.total / _variance(self._layers[name], call)
                for name, calls in self._calls.items()
                for call in calls
            ]
        )

    def _check_can_train(self) -> None:
        if not any(self._calls.values()):
            raise RuntimeError("No atlas layer has run since record_losses began")
        for name, calls in self._calls.items():
            layer = self._layers[name]
            trains = layer.training and any(weight.requires_grad for weight in layer.parameters())
            has_gradients = all(call.loss.total.requires_grad for call in calls)
            if trains and torch.is_grad_enabled() and not has_gradients:
                raise RuntimeError(
                    f"Layer {name!r} ran without gradients, so its loss cannot train it. Checkpoint it with "
                    "use_reentrant=False, or read the total under torch.no_grad()."
                )


def _sum(terms: Sequence[Tensor]) -> Tensor:
    """The sum of `terms`, on the first one's device."""
    return functools.reduce(operator.add, (term.to(terms[0].device) for term in terms))


@torch.no_grad()
def _variance(layer: AtlasAutoencoder, call: _Call) -> Tensor:
    """The mean squared distance of the layer's data from their mean."""
    rows = at_least_float32(call.x).reshape(-1, layer.dim)
    counted = (
        rows.new_ones(len(rows), 1).bool() if call.counted is None else call.counted.reshape(-1, 1).bool()
    )
    n_rows = counted.sum().clamp(min=1)
    mean = torch.where(counted, rows, 0).sum(0) / n_rows
    of_batch = torch.where(counted, rows - mean, 0).square().sum() / n_rows
    # A batch of one row has no variance. The layer's scale, which is then 1, stands in for it.
    return torch.where(has_frame(layer) | (of_batch == 0), layer.scale.square(), of_batch)


@contextlib.contextmanager
def record_losses(
    model: nn.Module,
    *,
    entropy_weight: float = 0.0,
    chart_weight: float = 1.0,
    mask: Tensor | MaskFunction | None = None,
) -> Iterator[LossRecord]:
    """Record `atlas_loss` for every call of an `AtlasAutoencoder` inside a model, in a `with` block.

    This gets the layers' losses out of a model whose `forward` you cannot change. Use one block for each
    step. The backward pass may come after the block.

    A layer that the model calls with no mask gets the model's padding mask, found as for `attach`. It passes
    the masked rows through. The outputs for the other rows stay the same.

    Activation checkpointing must have `use_reentrant=False`. With `torch.compile` too, compile inside the
    checkpoint, and not around it.

    Args:
        model: a module with atlas layers in it. For a layer from `attach`, pass the layer itself.
        entropy_weight: the weight of the gate's entropy, as in `atlas_loss`.
        chart_weight: the weight of the chart error, as in `atlas_loss`.
        mask: flags `[...]` that are true for the rows that count, or a function of the model's arguments that
            returns them. It is for inserted layers, and for those that the model calls without a mask.

    Returns:
        A context manager that gives the `LossRecord`.

    Raises:
        ValueError: if the model holds no `AtlasAutoencoder`.

    Example:
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2, decoder_activation="identity")
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
        >>> with fastatlas.record_losses(model) as record:
        ...     output = model(torch.randn(10, 4))
        >>> task_loss = output.square().mean()
        >>> (task_loss + 0.01 * record.relative).backward()
        >>> layer.enc_weight.grad.shape
        torch.Size([4, 2, 8])
    """
    layers = _layers_in(model)
    if not isinstance(mask, Tensor):
        check_mask(mask)
    if any(layer in _RECORDING.layers for layer in layers.values()):
        raise RuntimeError("record_losses is already recording this model")
    record = LossRecord(layers)
    inserted = [atlas.layer for atlas in atlases_in(model)]
    losses = [(layer, record._calls[name]) for name, layer in layers.items()]

    def visit_layer(visit: Visit, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = {**dict(zip(("x", "mask"), args, strict=False)), **kwargs}
        x, wants_details = options.pop("x"), options.pop("return_details", False)
        _checks.floats("x", x)
        counted = _counted_rows(visit, x, options.pop("mask", None))
        if mask is not None and any(layer is visit.module for layer in inserted):
            counted = _in_both(counted, visit.rows(x).counted)  # its own mask has not seen the user's
        # The loss's backward pass reads x and x_hat, and the model may go on to change them in place.
        x = x.clone()
        output = forward(x, counted, return_details=True, **options)
        kept = output._replace(x_hat=output.x_hat.clone())
        loss = atlas_loss(x, kept, entropy_weight=entropy_weight, chart_weight=chart_weight)
        if not recomputing():
            next(calls for layer, calls in losses if layer is visit.module).append(
                _Call(loss, x.detach(), counted)
            )
        return output if wants_details else output.x_hat

    recording = _RECORDING.layers
    with follow(model, set(layers.values()), visit_layer, mask).open():
        recording.update(layers.values())
        try:
            yield record
        finally:
            recording.difference_update(layers.values())


def _layers_in(model: nn.Module) -> dict[str, AtlasAutoencoder]:
    root = _modules.find(model, "")
    layers = {name: module for name, module in root.named_modules() if isinstance(module, AtlasAutoencoder)}
    if not layers:
        raise ValueError(
            f"model must hold an AtlasAutoencoder, got a {type(model).__name__} with none. "
            "For an attached layer, pass the layer itself."
        )
    for name, layer in layers.items():
        if type(layer).forward is not AtlasAutoencoder.forward:
            raise TypeError(
                f"record_losses needs AtlasAutoencoder's own forward, got a {type(layer).__name__} "
                f"at {name!r} that overrides it. Hold the layer as a submodule of your class."
            )
    return layers


def _counted_rows(visit: Visit, x: Tensor, own_mask: Tensor | None) -> Tensor | None:
    """The mask for one call of a layer. `own_mask` is the one that the layer was called with."""
    if not visit.is_outermost:
        return visit.rows(x).counted if own_mask is None else own_mask
    # The caller is the user or `attach`, so there is no model's mask to find.
    _checks.row_mask(own_mask, "x", x)
    return _in_both(own_mask, visit.chosen_rows(x))


def _in_both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first.bool() & second
