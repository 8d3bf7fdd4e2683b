"""`train`: its arguments, checked and turned into a run."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fastatlas._folders import as_path
from fastatlas.layer import AtlasAutoencoder
from fastatlas.training import arguments, fingerprints, formats, resuming
from fastatlas.training.checkpoints import RunFolder
from fastatlas.training.fingerprints import DataFingerprint
from fastatlas.training.formats import Progress, Record
from fastatlas.training.isolation import changes_undone
from fastatlas.training.loop import Reporting, Run, TrainResult
from fastatlas.training.metrics import Log, LoggedRows
from fastatlas.training.plan import Plan
from fastatlas.training.ranks import Ranks, find_ranks
from fastatlas.training.saving import train_with_checkpoints
from fastatlas.training.settings import Settings, checked, defaults_for
from fastatlas.training.shuffling import Serving
from fastatlas.training.sources import may_round_coarsely, open_data
from fastatlas.training.stream import Data

_CHECKPOINT_EVERY = 1000
_VALIDATION_CHUNK_ROWS = 1 << 14  # a last chunk holds up to twice as many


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
    """Train `layer` in place with Adam, in bounded memory, and leave it in eval mode.

    If the layer still has the random weights that it was built with, `layer.initialize` is called first.
    Any other layer is trained on from the weights that it has.

    Args:
        layer: in float32 or float64, on the device to train on. Frozen parameters are left alone.
        data: rows [..., D], an `ActivationCache`, or any iterable of batches of rows, a generator too.
        steps: by default, one pass over the data. For more than that, `data` is read again.
        batch_size: the rows in a step, on each rank.
        lr: the charts' peak learning rate. Features get four times as much.
        validation: held-out data of the same kinds. At most 32,768 rows of it are read once and kept.
        checkpoint_dir: the run is saved here, and the same call resumes it, bit for bit.
        checkpoint_every: the steps between checkpoints; 1,000 by default. The last step is saved too.
        on_log: is given each log, a flat dict of numbers, with the layer in eval mode. Only rank 0 calls it.
            Whatever it does to the layer is undone.
        seed: the same seed and data give the same result. The global random state is left alone.
        progress: show a progress bar on standard error.
        log_every: the steps between logs. By default about a tenth of the run, between 10 and 1,000.
        buffer_rows: the most rows that are held for shuffling; 65,536 by default.
        sample_rows: how many training rows are kept for the logs and for revival. With 0 there is no revival,
            and the logs hold only the validation losses.
        revive_every: the steps between moving dead charts and features to where the error is largest; 0 for
            never. Nothing is moved late in a run, or while any parameter is frozen.
        chart_weight, entropy_weight: as for `atlas_loss`.
        distributed: under `torchrun`, or in a process group, train data-parallel with all other ranks.

    Returns:
        A `TrainResult`, with the logs and the length of the run.

    Example:
        >>> layer = AtlasAutoencoder(dim=8, n_charts=4, chart_dim=2)
        >>> result = train(layer, torch.randn(1024, 8), progress=False)
        >>> result.steps, result.rows
        (4, 1024)
    """
    call = dict(locals())
    arguments.check_layer_is_whole(layer)
    ranks = find_ranks(layer.enc_weight.device, distributed)
    with ranks.together():
        given = _given_settings(call)
        arguments.check_layer_is_trainable(layer)
        arguments.check_reporting(call)
        folder = None if checkpoint_dir is None else as_path("checkpoint_dir", checkpoint_dir)
    settings = Settings(**default_settings(layer, given) | given)
    arguments.check_ranks_agree(layer, settings, call, ranks)

    grad_enabled = torch.is_grad_enabled()  # a stream runs in the caller's grad mode
    modes = {module: module.training for module in layer.modules()}
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            reporting = Reporting(
                progress=progress,
                log_every=log_every,
                on_log=None if on_log is None else _isolated(on_log, layer),
                validation=None if validation is None else _read_validation(validation, layer, ranks),
            )
            if folder is None:
                result = _train_unsaved(layer, data, settings, reporting, ranks)
            else:
                every = checkpoint_every or _CHECKPOINT_EVERY
                result = _train_saved(layer, data, given, reporting, RunFolder(folder, ranks), every)
    except BaseException:
        for module, training in modes.items():
            module.training = training
        raise

    if steps is not None and result.resumed_from < result.steps < steps:
        warnings.warn(f"The data ends after {result.steps} of {steps} steps.", stacklevel=2)
    return result


def default_settings(layer: AtlasAutoencoder, given: Mapping[str, Any]) -> dict[str, Any]:
    """The default of every setting, beside those that are `given`."""
    return _signature_defaults() | defaults_for(layer, given)


def _signature_defaults() -> dict[str, Any]:
    parameters = inspect.signature(train).parameters
    return {name: parameters[name].default for name in Settings._fields}


def _given_settings(call: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the caller gave, checked. One that was left out is the signature's own object."""
    return {
        name: checked(name, call[name])
        for name, default in _signature_defaults().items()
        if call[name] is not default
    }


def _train_unsaved(
    layer: AtlasAutoencoder, data: Data, settings: Settings, reporting: Reporting, ranks: Ranks
) -> TrainResult:
    initializes = arguments.is_untouched_on_all_ranks(layer, ranks)
    shuffler = open_data(data, settings.serving(layer, ranks.rank), ranks, watches_drift=True)
    plan = Plan(shuffler, settings.batch_size, settings.steps, ranks)
    run = Run(layer, plan, settings, reporting, initializes=initializes, weighs_huge_rows=True)
    return run.train(plan.rounds())


def _train_saved(
    layer: AtlasAutoencoder,
    data: Data,
    given: dict[str, Any],
    reporting: Reporting,
    folder: RunFolder,
    every: int,
) -> TrainResult:
    ranks = folder.ranks
    defaults = default_settings(layer, given)
    saved = folder.read_latest()
    if saved is None:
        settings = Settings(**defaults | given)
        at_defaults = [name for name, value in settings._asdict().items() if value == defaults[name]]
        initializes = arguments.is_untouched_on_all_ranks(layer, ranks)
        start: str | None = fingerprints.start_of(layer)
    else:
        # What the caller leaves out has the default of the day on which the run began.
        at_defaults = saved.record.at_defaults
        settings = Settings(**defaults | {name: saved.record.settings[name] for name in at_defaults} | given)
        start = saved.record.start
        initializes = fingerprints.is_untouched(start)

    # A run from format 1 goes on as it began: it takes batches in their order, and counts every row in full.
    began_in_format_1 = start is None
    # A finished run must never stand in for other work, and refusing it loses nothing.
    is_unfinished = saved is not None and not saved.record.progress.finished
    is_lenient = is_unfinished and may_round_coarsely(data, layer.enc_weight)
    tolerance = fingerprints.MODEL_TOLERANCE if is_lenient else fingerprints.ROUNDING_TOLERANCE
    fingerprint = DataFingerprint(layer.dim, tolerance)
    shuffler = open_data(
        data,
        settings.serving(layer, ranks.rank),
        ranks,
        fingerprint=fingerprint,
        lists_are_streams=began_in_format_1,
        watches_drift=not began_in_format_1,
    )
    identity = {
        **arguments.form_of(layer),
        **settings._asdict(),
        "world size": ranks.size,
        "rows": [n if n >= 0 else "a stream" for n in ranks.each(shuffler.n_rows or -1)],
    }
    if saved is not None:
        resuming.check_settings(saved, identity, defaults)

    saved_settings = {name: identity[name] for name in formats.SETTINGS[formats.LATEST]}
    record = Record(saved_settings, Progress(0, 0, False, []), at_defaults, start, loss_scaler={})
    plan = Plan(shuffler, settings.batch_size, settings.steps, ranks)
    run = Run(
        layer, plan, settings, reporting, initializes=initializes, weighs_huge_rows=not began_in_format_1
    )
    return train_with_checkpoints(run, folder, saved, fingerprint, record, every)


def _isolated(on_log: Callable[[Log], object], layer: AtlasAutoencoder) -> Callable[[Log], None]:
    def call(log: Log) -> None:
        with changes_undone(layer):
            on_log(log)

    return call


def _read_validation(validation: Data, layer: AtlasAutoencoder, ranks: Ranks) -> LoggedRows:
    like = layer.enc_weight.new_empty(0, layer.dim)
    serving = Serving(like, _VALIDATION_CHUNK_ROWS, sample_rows=0, seed=0, rank=ranks.rank)
    try:
        shuffler = open_data(validation, serving, ranks)
        with ranks.together():
            chunk = next(shuffler.chunks(0))
            rows = chunk.load().part(0, chunk.n_rows)
        if not any(ranks.each(len(rows))):
            raise ValueError("data must have at least one row, got none")
    except (TypeError, ValueError) as error:
        if str(error).startswith("data must"):
            error.args = (f"validation {error}",)
        raise
    return LoggedRows(rows, layer.chart_dim)
