"""The losses of layers deep inside a model."""

import contextlib
import functools
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import recomputing
from fastatlas.layer import AtlasAutoencoder, AtlasLoss, atlas_loss
from fastatlas.models import _modules
from fastatlas.models._following import Visit, check_mask, follow
from fastatlas.models.hooks.interception import Method
from fastatlas.models.masks.rows import MaskFunction


class _Recording(threading.local):
    """The layers that this thread is recording."""

    def __init__(self) -> None:
        self.layers: set[nn.Module] = set()


_RECORDING = _Recording()


class LossRecord:
    """The losses of the calls that a `record_losses` block has seen so far."""

    def __init__(self, layers: dict[str, AtlasAutoencoder]) -> None:
        self._layers = layers
        self._calls: dict[str, list[AtlasLoss]] = {name: [] for name in layers}

    @property
    def layers(self) -> dict[str, AtlasLoss]:
        """The loss of each layer that ran, by its name in the model and summed over its calls."""
        return {
            name: AtlasLoss(*(functools.reduce(operator.add, terms) for terms in zip(*calls, strict=True)))
            for name, calls in self._calls.items()
            if calls
        }

    @property
    def total(self) -> Tensor:
        """The sum of the layers' totals, to add to the model's own loss."""
        losses = self.layers
        if not losses:
            raise RuntimeError("No atlas layer has run since record_losses began")
        for name in losses:
            layer = self._layers[name]
            trains = layer.training and any(weight.requires_grad for weight in layer.parameters())
            if (
                trains
                and torch.is_grad_enabled()
                and not all(call.total.requires_grad for call in self._calls[name])
            ):
                raise RuntimeError(
                    f"Layer {name!r} ran without gradients, so its loss cannot train it. Checkpoint it with "
                    "use_reentrant=False, or read the total under torch.no_grad()."
                )
        device = next(iter(losses.values())).total.device
        return functools.reduce(operator.add, (loss.total.to(device) for loss in losses.values()))


@contextlib.contextmanager
def record_losses(
    model: nn.Module,
    *,
    entropy_weight: float = 0.0,
    chart_weight: float = 1.0,
    mask: Tensor | MaskFunction | None = None,
) -> Iterator[LossRecord]:
    """Record `atlas_loss` for every call of an `AtlasAutoencoder` in `model`. Use one block for each step.

    A layer that the model calls with no mask gets the model's padding mask, found as for `attach`.
    It passes the masked rows through. The outputs for the other rows stay the same.

    Args:
        model: a module with atlas layers in it, or a layer itself.
        entropy_weight, chart_weight: as in `atlas_loss`.
        mask: [...] flags that are true for the rows that count, or a function of the model's arguments that
            returns them. It is for the layers that the model calls without a mask.

    Returns:
        A context manager that gives the `LossRecord`.

    Example:
        >>> layer = AtlasAutoencoder(8, n_charts=4, chart_dim=2, decoder_activation="identity")
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
        >>> with record_losses(model) as record:
        ...     task_loss = model(torch.randn(10, 4)).square().mean()
        >>> (task_loss + 0.01 * record.total).backward()
    """
    layers = _layers_in(model)
    if not isinstance(mask, Tensor):
        check_mask(mask)
    if any(layer in _RECORDING.layers for layer in layers.values()):
        raise RuntimeError("record_losses is already recording this model")
    record = LossRecord(layers)
    losses = [(layer, record._calls[name]) for name, layer in layers.items()]

    def visit_layer(visit: Visit, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = {**dict(zip(("x", "mask"), args, strict=False)), **kwargs}
        x, wants_details = options.pop("x"), options.pop("return_details", False)
        _checks.floats("x", x)
        counted = _counted_rows(visit, x, options.pop("mask", None))
        # The loss's backward pass reads x and x_hat, and the model may go on to change them in place.
        x = x.clone()
        output = forward(x, counted, return_details=True, **options)
        kept = output._replace(x_hat=output.x_hat.clone())
        loss = atlas_loss(x, kept, entropy_weight=entropy_weight, chart_weight=chart_weight)
        if not recomputing():
            next(calls for layer, calls in losses if layer is visit.module).append(loss)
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
    chosen = visit.chosen_rows(x)
    if own_mask is None or chosen is None:
        return chosen if own_mask is None else own_mask
    _checks.row_mask(own_mask, "x", x)
    return own_mask.bool() & chosen
