"""`train`: its arguments, checked."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._folders import as_path
from fastatlas._modes import is_sharded
from fastatlas.layer import AtlasAutoencoder
from fastatlas.training.checkpoints import Checkpoints
from fastatlas.training.loop import Run, TrainResult, Watching
from fastatlas.training.metrics import Log
from fastatlas.training.ranks import Ranks, join
from fastatlas.training.settings import Settings, checked, defaults_for
from fastatlas.training.shuffling import Shuffler, shuffler
from fastatlas.training.stream import Data

_CHECKPOINT_EVERY = 1000
_VALIDATION_WINDOW = 1 << 14


def train(
    layer: AtlasAutoencoder,
    data: Data,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    validation: Data | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    on_log: Callable[[Log], object] | None = None,
    seed: int = 0,
    progress: bool = True,
    log_every: int | None = None,
    buffer_rows: int | None = None,
    sample_rows: int | None = None,
    revive_every: int = 100,
    chart_weight: float = 0.1,
    entropy_weight: float = 0.0,
    distributed: bool = True,
) -> TrainResult:
    """Train `layer` in place with Adam, in bounded memory. A layer that never was is first initialised.

    Args:
        layer: in float32 or float64, on the device to train on. Frozen parameters are left alone.
        data: rows [..., D], an `ActivationCache`, or any iterable of batches of rows, a generator too.
        steps: by default, one pass. For more than that, `data` is read again.
        batch_size: rows in a step, on each rank.
        lr: the charts' peak rate. Features get four times as much.
        validation: held-out data of the same kinds. At most 32,768 rows of it are read once and kept.
        checkpoint_dir: the run is saved here, and the same call resumes it, bit for bit.
        checkpoint_every: steps between checkpoints; 1,000 by default. The last step is saved too.
        on_log: is given each log, a flat dict of numbers, with the layer in eval mode. On rank 0 only.
        seed: the same seed and data give the same result. The global random state is left alone.
        progress: show a progress bar on standard error.
        log_every: steps between logs. By default about a tenth of the run, between 10 and 1,000.
        buffer_rows: the most rows that are held for shuffling; 65,536 by default.
        sample_rows: how many training rows the logs and revival judge by. With 0 there is no revival, and
            the logs hold only the validation losses.
        revive_every: steps between calls of `layer.revive`; 0 for none. There are none late in a run, or
            while any parameter is frozen.
        chart_weight, entropy_weight: as for `atlas_loss`.
        distributed: under `torchrun`, or in a process group, train data-parallel with all other ranks.
    """
    arguments = locals()
    _check_layer(layer)
    given = _given_settings(arguments)
    for name, value in (("checkpoint_every", checkpoint_every), ("log_every", log_every)):
        if value is not None:
            _checks.positive_int(name, value)
    if on_log is not None and not callable(on_log):
        raise TypeError(f"on_log must be a function of one log, got {type(on_log).__name__}")
    if checkpoint_every is not None and checkpoint_dir is None:
        raise ValueError(f"checkpoint_every needs a checkpoint_dir, got {checkpoint_every} and None")
    folder = None if checkpoint_dir is None else as_path("checkpoint_dir", checkpoint_dir)

    modes, grad_enabled = {module: module.training for module in layer.modules()}, torch.is_grad_enabled()
    ranks = join(layer.enc_weight.device, distributed)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            checkpoints = None if folder is None else Checkpoints(folder, ranks)
            if checkpoints is not None:
                given = checkpoints.defaults_in_use() | given
            settings = Settings(**_signature_defaults() | defaults_for(layer, given) | given)
            like = layer.enc_weight.new_empty(0, layer.dim)
            rows = shuffler(data, like, settings.window_rows, settings.sample_rows, settings.seed, ranks)
            if checkpoints is not None:
                checkpoints.check_settings(_identity(layer, settings, rows, ranks), _signature_defaults())
            held_out = None if validation is None else _held_out(validation, like, ranks)
            every = checkpoint_every or _CHECKPOINT_EVERY
            watching = Watching(held_out, on_log, log_every, checkpoints, every, progress)
            return Run(layer, rows, settings, watching, ranks).run()
    finally:
        for module, training in modes.items():
            module.training = training


def _signature_defaults() -> dict[str, Any]:
    parameters = inspect.signature(train).parameters
    return {name: parameters[name].default for name in Settings._fields}


def _given_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """The settings that the caller did not leave out, checked."""
    return {
        name: checked(name, arguments[name])
        for name, default in _signature_defaults().items()
        if arguments[name] is not default
    }


def _check_layer(layer: AtlasAutoencoder) -> None:
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, with no wrapper, got {type(layer).__name__}")
    weight = layer.enc_weight
    if is_sharded(weight) or weight.is_meta or weight.is_inference():
        raise ValueError("layer must hold whole, trainable weights, got sharded, meta or inference tensors")
    if weight.element_size() < 4:
        raise TypeError(
            f"layer must be float32 or float64 for Adam's small steps to count, got {weight.dtype}. "
            "Train it so, under torch.autocast if you like, and cast it afterwards."
        )
    frozen = _frozen(layer)
    if len(frozen) == len(list(layer.parameters())):
        raise ValueError("layer must have a parameter to train, got all with requires_grad=False")
    placed = [
        name for name in frozen if layer._arguments()["gate"] != "custom" or not name.startswith("gate.")
    ]
    if placed and not layer.initialized:
        raise ValueError(
            f"layer must be initialised before {placed} are frozen: call layer.initialize(sample)"
        )


def _frozen(layer: AtlasAutoencoder) -> list[str]:
    return [name for name, weight in layer.named_parameters() if not weight.requires_grad]


def _identity(layer: AtlasAutoencoder, settings: Settings, rows: Shuffler, ranks: Ranks) -> dict[str, Any]:
    """What must be the same for a run to resume."""
    return {
        **layer._arguments(),
        "dtype": str(layer.enc_weight.dtype),
        "frozen parameters": _frozen(layer),
        **settings._asdict(),
        "world size": ranks.size,
        "rows": [n if n >= 0 else "a stream" for (n,) in ranks.each([rows.n_rows or -1])],
    }


def _held_out(validation: Data, like: Tensor, ranks: Ranks) -> Tensor:
    try:
        source = shuffler(validation, like, _VALIDATION_WINDOW, 0, 0, ranks)
        with ranks.together():
            window = next(source.windows(0))
            rows = window.load().part(0, window.n_rows)
        if not any(n for (n,) in ranks.each([len(rows)])):
            raise ValueError("data must have at least one row, got none")
    except (TypeError, ValueError) as error:
        if str(error).startswith("data must"):
            error.args = (f"validation {error}",)
        raise
    return rows
