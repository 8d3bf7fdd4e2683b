"""A run with a `checkpoint_dir`: it resumes from there if it can, and is saved as it goes."""

import itertools
from collections.abc import Iterator

from fastatlas.training import fingerprints, formats, resuming
from fastatlas.training.checkpoints import Checkpoint, RunFolder
from fastatlas.training.fingerprints import DataFingerprint
from fastatlas.training.formats import Progress, Record
from fastatlas.training.loop import Run, TrainResult
from fastatlas.training.plan import Round


def train_with_checkpoints(
    run: Run,
    folder: RunFolder,
    saved: Checkpoint | None,
    data: DataFingerprint,
    record: Record,
    every: int,
) -> TrainResult:
    """Each checkpoint's record is `record`, with the progress and the loss scaler brought up to date."""

    def save(progress: Progress) -> None:
        if progress.finished or progress.step % every == 0:
            run.check_finite()
            current = record._replace(progress=progress, loss_scaler=run.stepper.scaler.state_dict())
            folder.save(run.layer, run.stepper.optimizer, data, current)

    rounds = run.plan.rounds()
    if saved is not None:
        rounds = _resume(run, saved, data, rounds)
        folder.tidy()
    try:
        return run.train(rounds, after_step=save)
    finally:
        fingerprints.note_stop(run.layer, resuming.run_id(folder.folder, record.start))


def _resume(run: Run, saved: Checkpoint, data: DataFingerprint, rounds: Iterator[Round]) -> Iterator[Round]:
    """Bring `run` to the state that was saved, and return the rounds that are left."""
    layer, ranks, progress = run.layer, run.ranks, saved.record.progress
    with ranks.together():
        saved_layer = saved.load_layer(like=layer)
        if ranks.rank == 0:  # the others' layers only follow this one
            resuming.check_layer(saved, saved_layer, layer)

    current = _skip_rounds(run, saved, rounds)
    with ranks.together():
        if saved.version > 1:
            resuming.check_data(saved, data, ranks.rank)
        if not progress.finished and current.is_last and current.end <= progress.step:
            raise resuming.other_data(saved)

    layer.load_state_dict(saved_layer.state_dict())
    run.stepper.reset(saved.record.loss_scaler)
    saved.restore_rank(layer, run.stepper.optimizer, ranks.rank)
    saved.tensors.clear()
    run.step, run.rows, run.history = progress.step, progress.rows, progress.history
    return iter(()) if progress.finished else itertools.chain([current], rounds)


def _skip_rounds(run: Run, saved: Checkpoint, rounds: Iterator[Round]) -> Round:
    """Read the data again up to the round in which the run was saved.

    For a finished run that would only serve to compare the data, so it ends once that is done.
    """
    progress = saved.record.progress
    for current in rounds:
        if current.is_start and not progress.finished:
            run.examine(current)
        if saved.version == 1 and current.first == 0:
            _check_format_1_mark(run, saved, "first", current)
        is_compared = saved.version == 1 or current.epoch > 0
        if current.end >= progress.step or (progress.finished and is_compared):
            break
    if saved.version == 1 and not progress.finished:
        _check_format_1_mark(run, saved, "latest", current)
    return current


def _check_format_1_mark(run: Run, saved: Checkpoint, name: str, current: Round) -> None:
    rows = run.load(current).part(0, formats.FORMAT_1_MARKED_ROWS)
    with run.ranks.together():
        resuming.check_format_1_mark(saved, name, rows, run.ranks.rank)
