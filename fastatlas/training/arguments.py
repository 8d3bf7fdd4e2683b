"""Checks on the arguments of `train`, other than its data and its settings."""

import os
from collections.abc import Mapping
from typing import Any

from fastatlas import _checks
from fastatlas._torch import autocast_dtype, is_sharded
from fastatlas.layer import AtlasAutoencoder
from fastatlas.training.ranks import Ranks
from fastatlas.training.settings import Settings


def check_layer_is_whole(layer: AtlasAutoencoder) -> None:
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, with no wrapper, got {type(layer).__name__}")
    weight = layer.enc_weight
    if is_sharded(weight) or weight.is_meta or weight.is_inference():
        raise ValueError("layer must hold whole, trainable weights, got sharded, meta or inference tensors")


def check_layer_is_trainable(layer: AtlasAutoencoder) -> None:
    if layer.enc_weight.element_size() < 4:
        raise TypeError(
            "layer must be float32 or float64 for Adam's small steps to count, got "
            f"{layer.enc_weight.dtype}. Train it in float32, under torch.autocast if you like, and cast it "
            "afterwards."
        )
    frozen = _frozen(layer)
    if len(frozen) == len(list(layer.parameters())):
        raise ValueError("layer must have a parameter to train, got all with requires_grad=False")
    if layer._arguments()["gate"] == "custom":  # which `initialize` leaves alone
        frozen = [name for name in frozen if not name.startswith("gate.")]
    if frozen and layer._is_untouched():
        raise ValueError(
            f"layer must be initialised before {frozen} are frozen: call layer.initialize(sample)"
        )


def check_reporting(call: Mapping[str, Any]) -> None:
    """Check the arguments for logs and checkpoints. `call` has all of `train`'s arguments, by name."""
    for name in ("checkpoint_every", "log_every"):
        if call[name] is not None:
            _checks.positive_int(name, call[name])
    if call["on_log"] is not None and not callable(call["on_log"]):
        raise TypeError(f"on_log must be a function of one log, got {type(call['on_log']).__name__}")
    if call["checkpoint_every"] is not None and call["checkpoint_dir"] is None:
        raise ValueError(f"checkpoint_every needs a checkpoint_dir, got {call['checkpoint_every']} and None")


def form_of(layer: AtlasAutoencoder) -> dict[str, Any]:
    """Everything that describes `layer` except the values of its tensors."""
    return {**layer._arguments(), "dtype": str(layer.enc_weight.dtype), "frozen parameters": _frozen(layer)}


def _frozen(layer: AtlasAutoencoder) -> list[str]:
    return [name for name, weight in layer.named_parameters() if not weight.requires_grad]


def check_ranks_agree(
    layer: AtlasAutoencoder, settings: Settings, call: Mapping[str, Any], ranks: Ranks
) -> None:
    """Only the rows, `on_log` and `progress` may differ between ranks."""
    if ranks.size == 1:
        return
    tensors = [*layer.named_parameters(), *layer.named_buffers()]
    values = {f"the layer's {name}": value for name, value in form_of(layer).items()}
    values["the shapes of the layer's tensors"] = {name: list(tensor.shape) for name, tensor in tensors}
    values["autocast's dtype"] = str(autocast_dtype(layer.enc_weight))
    values |= settings._asdict()
    values["validation"] = None if call["validation"] is None else "some data"
    values["checkpoint_dir"] = (
        None if call["checkpoint_dir"] is None else os.path.normpath(call["checkpoint_dir"])
    )
    for name in ("checkpoint_every", "log_every"):
        values[name] = None if call[name] is None else int(call[name])
    ranks.check_equal(values)


def is_untouched_on_all_ranks(layer: AtlasAutoencoder, ranks: Ranks) -> bool:
    """Whether every rank's layer still has its random weights.

    All ranks take rank 0's weights. So this raises if those are random and another rank's are not.
    """
    untouched = ranks.each(layer._is_untouched())
    if untouched[0] and not all(untouched):
        raise ValueError(
            "layer must have its weights on rank 0, which the other ranks follow, got a new layer there and "
            f"one with its own weights on rank {untouched.index(False)}. Load the same layer on every rank."
        )
    return bool(untouched[0])
