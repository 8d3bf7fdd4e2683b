"""Undoing whatever a callback does to the layer."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastatlas.layer import AtlasAutoencoder


@contextlib.contextmanager
def changes_undone(layer: AtlasAutoencoder) -> Iterator[None]:
    """After the block, `layer` is as it was before: weights, gradients, tracker, modes, hooks and dtype.

    The layer must have no gradients. If the block raises, which ends the run, its changes stay.
    """
    owners = [*layer.modules(), layer._chart_usage, layer._feature_usage]
    # A module keeps its parameters, buffers, submodules and hooks in dicts among its attributes.
    dicts: list[dict[Any, Any]] = [vars(owner) for owner in owners]
    dicts += [value for attributes in dicts for value in attributes.values() if isinstance(value, dict)]
    tensors = [value for entries in dicts for value in entries.values() if isinstance(value, Tensor)]
    saved_dicts = [copy.copy(entries) for entries in dicts]
    saved_tensors = [(tensor.data, tensor.detach().clone(), tensor.requires_grad) for tensor in tensors]

    yield

    for entries, saved in zip(dicts, saved_dicts, strict=True):
        entries.clear()
        entries.update(saved)
    for tensor, (memory, values, requires_grad) in zip(tensors, saved_tensors, strict=True):
        if tensor.is_leaf:
            tensor.grad = None
            tensor.data = memory  # a cast or a move gives a parameter other memory
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(values)
            tensor.requires_grad_(requires_grad)
