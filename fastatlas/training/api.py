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
    """Train a layer in place to reconstruct some data, in bounded memory. The layer ends in eval mode.

    If the layer still has the random weights that it was built with, `layer.initialize` is called first.
    Any other layer is trained on from the weights that it has.

    The optimizer is Adam, with betas (0.9, 0.99). The learning rate warms up, and then follows a cosine to
    zero. On a long stream with no `steps`, it stays level until the last buffer. `torch.autocast` around the
    call works.

    The rows may come in any order. Arrays and caches are shuffled whole, and a stream is shuffled in a
    buffer. If a stream's later rows lie elsewhere than its first, as in sorted data, it is copied to a
    temporary file in `TMPDIR`. The run then starts over on that copy.

    Rows that lie very far from the rest, such as a language model's first tokens, need no mask. Those that
    form a cluster count in the loss as if they were of ordinary size. Scattered ones do not count.

    Args:
        layer: the `AtlasAutoencoder`, in float32 or float64, on the device to train on. Parameters with
            `requires_grad=False` stay as they are.
        data: the rows. Give an array `[..., D]`, a list of arrays, an `ActivationCache`, or a stream. An
            array may be a tensor, a NumPy array, a memory map, a data frame or a sparse matrix. A stream is
            any other iterable of arrays, such as a `DataLoader`, `collect` or a generator.
        steps: the number of steps. By default, one pass over the data. For more than that, `data` is read
            again. A generator that ends sooner ends the run, with a warning.
        batch_size: the rows in a step, on each rank. By default 256, or 512 for a layer with features.
        lr: the charts' peak learning rate. Features get four times as much. By default 0.002, and less in
            proportion if a batch has under 4 rows for each chart.
        validation: held-out data, of any kind that `data` takes. At most 32,768 of its rows are read, once.
        checkpoint_dir: the folder to save the run in. The same call then resumes it, bit for bit on the same
            machine and number of threads. A finished run is only loaded. Between the calls, only
            `validation`, `on_log`, `log_every`, `checkpoint_every` and `progress` may change.
        checkpoint_every: the steps between checkpoints, by default 1,000. The last step is saved too. Each
            checkpoint replaces the one before, and `AtlasAutoencoder.from_pretrained` opens it.
        on_log: a function that is called with each log, a flat dict of numbers. `TrainResult` lists the keys.
            Only rank 0 calls it. The layer is in eval mode, and whatever the function does to it is undone.
        seed: the same seed and data give the same result. The global random state is left alone.
        progress: whether to show a progress bar on standard error.
        log_every: the steps between logs. By default about a tenth of the run, between 10 and 1,000. There is
            also a log at step 0 and at the end.
        buffer_rows: the most rows that are held for shuffling. By default 65,536, or more for large batches
            or many charts.
        sample_rows: the size of an even sample of the training rows. Logs are measured on it, and revived
            charts are placed on it. By default 8,192, or 4,096 with features, and more for many charts or
            features. With 0 nothing is revived, and the logs hold only the validation losses.
        revive_every: the steps between moving dead charts and features, as `layer.revive` does. 0 means
            never. Nothing moves once the rate has decayed to 30%, while any parameter is frozen, or if the
            sample has fewer rows than there are charts.
        chart_weight: the weight of the chart error, as in `atlas_loss`.
        entropy_weight: the weight of the gate's entropy, as in `atlas_loss`.
        distributed: whether to train together with the other ranks, under `torchrun` or in a process group.
            Every rank must then call this, and only `data`, `on_log` and `progress` may differ. Ranks that
            pass the same array, list or cache share its rows out. Any other data is that rank's own.

    Returns:
        A `TrainResult`, with the logs and the length of the run.

    Raises:
        ValueError: if the data has no rows, a batch of another width, or NaN or infinity. Also if the
            checkpoint is damaged, or comes from other settings, other data or another layer.
        FloatingPointError: at the next log or checkpoint after the weights have become NaN.
        OSError: if the disk is full. The last checkpoint survives this error, and the others too.

    Example:
        >>> layer = fastatlas.AtlasAutoencoder(dim=8, n_charts=4, chart_dim=2)
        >>> result = fastatlas.train(layer, torch.randn(1024, 8), progress=False)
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
    """The settings that the caller gave, checked.

    A setting counts as left out if its value is the very object that the signature has as its default.
    """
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
    # A finished run's data is compared strictly, since refusing such a run loses no progress.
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
