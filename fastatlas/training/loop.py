"""The training loop."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from fastatlas._modes import evaluating
from fastatlas.layer import AtlasAutoencoder
from fastatlas.layer.huge_rows import find_extent
from fastatlas.layer.revival import revive_in_training
from fastatlas.training import metrics
from fastatlas.training.checkpoints import Checkpoints, Progress, mark_of
from fastatlas.training.metrics import Log
from fastatlas.training.plan import Round, Schedule, rounds
from fastatlas.training.ranks import Ranks
from fastatlas.training.settings import Settings
from fastatlas.training.shuffling import Rows, Shuffler
from fastatlas.training.step import Stepper

_MARKED_ROWS = 256
_SHOWN = ("unexplained_variance", "validation_unexplained_variance", "dead_share")
_LOGS, _LOG_STEPS = 10, (10, 1000)  # in a run, and the range of steps between two
_REVIVED_ABOVE = 0.3  # of the rate. Later, what is reseeded has too little time to learn


@dataclass(frozen=True)
class TrainResult:
    """A finished run. The layer was trained in place.

    Attributes:
        history: every log, from step 0, those from before a resume included.
        steps, rows: how many the run took, over all ranks.
        resumed_from: the step of the checkpoint that this call began at, or 0.
    """

    history: tuple[Log, ...] = field(repr=False)
    steps: int
    rows: int
    resumed_from: int


class Watching(NamedTuple):
    """What a run does besides training. None of it changes the result."""

    validation: Tensor | None
    on_log: Callable[[Log], object] | None
    log_every: int | None
    checkpoints: Checkpoints | None
    checkpoint_every: int
    progress: bool


class Run:
    def __init__(
        self,
        layer: AtlasAutoencoder,
        shuffler: Shuffler,
        settings: Settings,
        watching: Watching,
        ranks: Ranks,
    ) -> None:
        self.layer, self.shuffler, self.settings = layer, shuffler, settings
        self.watching, self.ranks = watching, ranks
        self.step, self.rows = 0, 0
        self.history: list[Log] = []
        self.marks: dict[str, Tensor] = {}

    def run(self) -> TrainResult:
        plan = self._begin(rounds(self.shuffler, self.settings.batch_size, self.settings.steps, self.ranks))
        resumed_from, hidden = self.step, not self.watching.progress or self.ranks.rank > 0
        with tqdm(desc="Training", unit="step", initial=self.step, disable=hidden, leave=False) as bar:
            for current in plan:
                bar.total = current.schedule.last
                self._train_on(current, bar)
        self.ranks.follow_first(self.layer.buffers())
        if self.layer.overlap is not None and self.ranks.size > 1:
            self.layer.overlap.sync()
        return TrainResult(tuple(self.history), self.step, self.rows, resumed_from)

    def _load(self, current: Round) -> Rows:
        with self.ranks.together():
            rows = current.load()
        if self.watching.checkpoints is not None:
            self.marks["latest"] = mark_of(rows.part(0, _MARKED_ROWS))
            self.marks.setdefault("first", self.marks["latest"])
        return rows

    def _begin(self, plan: Iterator[Round]) -> Iterator[Round]:
        """Initialise or resume, and return what is left of `plan`. Bad data is found before any change."""
        current, checkpoints = next(plan), self.watching.checkpoints
        limit = 2 * self.settings.window_rows
        self.extent = find_extent(self.ranks.pooled(self._load(current).part(0, limit), limit))
        if checkpoints is None or checkpoints.progress is None:
            self._initialize(self._load(current))
            self.stepper = Stepper(self.layer, self.settings, self.ranks)
            self._log(current.schedule)
        else:
            saved = checkpoints.progress
            self._load(current)
            checkpoints.check_data("first", self.marks["first"])
            if not saved.finished:
                while current.end < saved.step and current.end != current.schedule.last:
                    current = next(plan)
                self._load(current)
                checkpoints.check_data("latest", self.marks["latest"], current.schedule.last)
            self.stepper = Stepper(self.layer, self.settings, self.ranks)
            checkpoints.restore(self.layer, self.stepper.optimizer)
            self.step, self.rows, self.history = saved.step, saved.rows, saved.history
            if saved.finished:
                return iter(())
        if self.ranks.size > 1:
            self.stepper.distribute()
        self.layer.train().zero_grad()
        return itertools.chain([current], plan)

    def _initialize(self, rows: Rows) -> None:
        layer, limit = self.layer, 2 * self.settings.window_rows
        if not self.ranks.each([int(layer.initialized)])[0][0]:
            sample = self.ranks.pooled(rows.part(0, limit), limit)
            if len(sample) < layer.n_charts:
                raise ValueError(
                    f"data must have at least n_charts = {layer.n_charts} rows in its first buffer to "
                    f"initialise the layer, got {len(sample)}"
                )
            layer.initialize(sample, seed=self.settings.seed)
        self.ranks.follow_first([*layer.parameters(), *layer.buffers()])

    def _train_on(self, current: Round, bar: "tqdm[Any]") -> None:
        rows, schedule, watching = self._load(current), current.schedule, self.watching
        weights = (
            self.extent.loss_weights(rows.part(0, len(rows.order))) if self.settings.sample_rows else None
        )
        while self.step < current.end:
            spans = current.spans(self.step)
            batch, n_rows = rows.part(*spans[self.ranks.rank]), sum(end - start for start, end in spans)
            start, end = spans[self.ranks.rank]
            row_weights = None if weights is None else weights[start:end]
            rate = self.settings.lr * schedule.share_of_rate(self.step)
            self.stepper.take(self.step, batch, row_weights, n_rows, rate)
            self.step, self.rows = self.step + 1, self.rows + n_rows
            bar.update()
            finished = self.step == schedule.last
            if finished or self.step % self._log_every(schedule) == 0:
                log = self._log(schedule)
                bar.set_postfix({name: log[name] for name in _SHOWN if name in log}, refresh=False)
            if self.settings.revive_every and self.step % self.settings.revive_every == 0 and not finished:
                self._revive(schedule)
            if watching.checkpoints is not None and (finished or self.step % watching.checkpoint_every == 0):
                self._check_finite()
                progress = Progress(self.step, self.rows, finished, self.history)
                watching.checkpoints.save(self.layer, self.stepper.optimizer, progress, self.marks)

    def _revive(self, schedule: Schedule) -> None:
        layer, limit = self.layer, self.settings.sample_rows
        frozen = not all(weight.requires_grad for weight in layer.parameters())
        if frozen or not limit or schedule.decay(self.step) < _REVIVED_ABOVE:
            return
        self._check_finite()
        sample = self.ranks.pooled(metrics._without_scattered_rows(self._sample()), limit * self.ranks.size)
        if len(sample) < layer.n_charts or (sample == sample[0]).all():  # which could place no chart
            return
        group = dist.group.WORLD if self.ranks.size > 1 else None
        revive_in_training(layer, sample, self.stepper.optimizer, self.settings.seed + self.step, None, group)
        moments = [
            value for weight in layer.parameters() for value in self.stepper.optimizer.state[weight].values()
        ]
        self.ranks.follow_first([*layer.parameters(), *layer.buffers(), *moments])

    def _sample(self) -> Tensor:
        with self.ranks.together():
            return self.shuffler.sample()

    def _log_every(self, schedule: Schedule) -> int:
        """By default from the run's length or, while that is unknown, from its length so far."""
        length = schedule.last or 10 ** len(str(self.step - 1))
        return self.watching.log_every or min(max(-(-length // _LOGS), _LOG_STEPS[0]), _LOG_STEPS[1])

    def _log(self, schedule: Schedule) -> Log:
        layer, watching = self.layer, self.watching
        self._check_finite()
        rate = self.settings.lr * schedule.share_of_rate(self.step - 1)
        log: Log = {"step": self.step, "rows": self.rows, "lr": rate}
        with evaluating(layer):
            if self.settings.sample_rows:
                sample = self._sample()
                log |= metrics.errors(layer, sample, self.ranks) | metrics.usage(layer, sample, self.ranks)
            if watching.validation is not None:
                errors = metrics.errors(layer, watching.validation, self.ranks)
                log |= {f"validation_{name}": value for name, value in errors.items()}
            self.history.append(log)
            with self.ranks.together():
                if watching.on_log is not None and self.ranks.rank == 0:
                    watching.on_log(dict(log))
        return log

    def _check_finite(self) -> None:
        if not all(weight.detach().sum().isfinite() for weight in self.layer.parameters()):
            raise FloatingPointError(
                f"the layer's weights must stay finite, got NaN or infinity by step {self.step}. "
                "Lower `lr`; no checkpoint was written with them."
            )
