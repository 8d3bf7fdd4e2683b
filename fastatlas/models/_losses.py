"""The losses of layers deep inside a model."""

import contextlib
import functools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastatlas.layer import AtlasAutoencoder, AtlasLoss
from fastatlas.layer.loss import Recording
from fastatlas.models import _modules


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
    model: nn.Module, *, entropy_weight: float = 0.0, chart_weight: float = 1.0, mask: Tensor | None = None
) -> Iterator[LossRecord]:
    """Record `atlas_loss` for every call of an `AtlasAutoencoder` in `model`, whose outputs stay the same.

    Use one block for each step. Under activation checkpointing, call `backward` inside the block.

    Args:
        model: a module with atlas layers in it, or a layer itself.
        entropy_weight: as in `atlas_loss`.
        chart_weight: as in `atlas_loss`.
        mask: [...], for the layers that are called without one. They pass the masked rows through.
    """
    root = _modules.find(model, "")
    layers = {name: module for name, module in root.named_modules() if isinstance(module, AtlasAutoencoder)}
    if not layers:
        raise ValueError(
            f"model must hold an AtlasAutoencoder, got a {type(model).__name__} with none. "
            "For an attached layer, pass the layer itself."
        )
    if any(layer._recording is not None for layer in layers.values()):
        raise RuntimeError("record_losses is already recording this model")
    record = LossRecord(layers)
    try:
        for name, layer in layers.items():
            layer._recording = Recording(record._calls[name], entropy_weight, chart_weight, mask)
        yield record
    finally:
        for layer in layers.values():
            layer._recording = None
