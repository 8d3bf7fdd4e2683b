"""The training loop."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastatlas._torch import autocast_dtype, evaluating
from fastatlas.layer import AtlasAutoencoder
from fastatlas.layer.huge_rows import Extent, find_extent
from fastatlas.layer.revival import revive_in_training
from fastatlas.training import metrics
from fastatlas.training.formats import Progress
from fastatlas.training.metrics import Log, LoggedRows
from fastatlas.training.placing import place
from fastatlas.training.plan import Plan, Round, Schedule
from fastatlas.training.reach import bring_within_reach
from fastatlas.training.settings import Settings
from fastatlas.training.shuffling import Rows
from fastatlas.training.step import Stepper

_SHOWN_IN_BAR = ("unexplained_variance", "validation_unexplained_variance", "dead_share")
_LOGS_IN_A_RUN = 10
_LEAST_LOG_STEPS, _MOST_LOG_STEPS = 10, 1000
# Revival stops when the rate has fallen to this share. Later, a revived chart has too little time to learn.
_REVIVAL_STOPS_AT = 0.3
# Huge rows from all over the data are added to the first chunk, up to this share of it.
_SURVEYED_SHARE = 0.02


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns for a finished run. The layer itself was trained in place.

    Each log in `history` is a flat dict of numbers, measured on a sample of the training rows:

    - `step`, `rows` and `lr` are the progress so far, and the charts' latest learning rate.
    - `reconstruction`, `chart` and `entropy` are the terms of `atlas_loss`, before weighting.
    - `unexplained_variance` is `reconstruction` over the variance of the rows.
    - `huge_rows` counts the rows that those errors leave out. A row is huge if it lies more than five times
      as far from the median row as nine rows in ten do.
    - With `validation`, the last five come again for the held-out rows, as in `validation_reconstruction`.
    - `dead_share` is the share of charts that have under 5% of the mean chart's weight.
    - `dead_feature_share`, in a layer with features, is the share of them that no row uses.
    - `b0`, `b1` and `b2` are the Betti numbers from `read_topology`. They are missing if too many charts
      overlap for it to read them, or if there are more than 2,048 charts.

    Attributes:
        history: every log from step 0, including those from before the run was resumed.
        steps: how many steps the run took.
        rows: how many rows those steps took, over all ranks.
        resumed_from: the step of the checkpoint that this call began at, or 0.

    Example:
        >>> layer = fastatlas.AtlasAutoencoder(dim=8, n_charts=4, chart_dim=2)
        >>> result = fastatlas.train(layer, torch.randn(1024, 8), progress=False)
        >>> [log["step"] for log in result.history]
        [0, 4]
        >>> result.history[-1]["unexplained_variance"] < 1
        True
    """

    history: tuple[Log, ...] = field(repr=False)
    steps: int
    rows: int
    resumed_from: int


class Reporting(NamedTuple):
    """How a run reports its progress."""

    progress: bool
    log_every: int | None
    on_log: Callable[[Log], object] | None  # called on rank 0, with the layer in eval mode
    validation: LoggedRows | None = None


class Run:
    """Trains `layer` on the rounds of `plan`. All ranks make the same calls.

    With `initializes`, the layer is placed on the data wherever the plan starts. Without `weighs_huge_rows`,
    every row counts in full.
    """

    def __init__(
        self,
        layer: AtlasAutoencoder,
        plan: Plan,
        settings: Settings,
        reporting: Reporting,
        *,
        initializes: bool,
        weighs_huge_rows: bool,
    ) -> None:
        self.layer = layer
        self.plan = plan
        self.ranks = plan.ranks
        self.settings = settings
        self.reporting = reporting
        self.initializes = initializes
        self.weighs_huge_rows = weighs_huge_rows
        self.stepper = Stepper(layer, settings, plan.ranks)
        self.extent: Extent | None = None
        self.step = 0
        self.rows = 0
        self.history: list[Log] = []
        self._logged_sample: LoggedRows | None = None

    def train(
        self, rounds: Iterable[Round], after_step: Callable[[Progress], None] | None = None
    ) -> TrainResult:
        """Take the steps of `rounds` that are still to be taken, and leave the layer in eval mode."""
        resumed_from = self.step
        self.layer.train()
        is_hidden = not self.reporting.progress or self.ranks.rank > 0
        with tqdm(desc="Training", unit="step", initial=self.step, disable=is_hidden, leave=False) as bar:
            for current in rounds:
                bar.total = current.schedule.last
                if current.is_start and self.step == current.first:
                    self._start(current)
                self._train_on(current, bar, after_step)
        self.ranks.copy_from_rank_0(self.layer.buffers())
        if self.layer.overlap is not None and self.ranks.size > 1:
            self.layer.overlap.sync()
        self.layer.eval()
        return TrainResult(tuple(self.history), self.step, self.rows, resumed_from)

    def load(self, current: Round) -> Rows:
        with self.ranks.together():
            return current.load()

    def examine(self, current: Round) -> Tensor:
        """Set `extent` from the round that the plan starts with, and return the rows that it came from."""
        limit = 2 * self.settings.chunk_rows
        rows = self.ranks.pooled(self.load(current).part(0, limit), limit)
        if not self.weighs_huge_rows:
            return rows
        self.extent = find_extent(rows, self.layer.chart_dim)

        # A small far cluster may be missing from one chunk.
        room = int(_SURVEYED_SHARE * len(rows))
        missed = rows[:0]
        with self.ranks.together():
            for block in self.plan.shuffler.survey():
                missed = torch.cat([missed, self.extent.scattered_rows(block)])
                if len(missed) > room:
                    missed = missed[::2]
        missed = self.ranks.pooled(missed, room)
        if len(missed):
            rows = torch.cat([rows, missed])
            self.extent = find_extent(rows, self.layer.chart_dim)
        return rows

    def _start(self, current: Round) -> None:
        layer = self.layer
        rows = self.examine(current)
        _check_range(layer, rows)
        if self.initializes:
            place(layer, rows, self.extent, self.settings.seed)
        elif self.extent is not None:
            bring_within_reach(layer, rows[self.extent.loss_weights(rows) > 0])
        self.ranks.copy_from_rank_0([*layer.parameters(), *layer.buffers()])
        self.stepper.reset()
        if self.step == 0:
            self._log(current.schedule)

    def _train_on(
        self, current: Round, bar: "tqdm[Any]", after_step: Callable[[Progress], None] | None
    ) -> None:
        rows, schedule = self.load(current), current.schedule
        weights = self._loss_weights(rows)
        while self.step < current.end:
            spans = current.spans(self.step)
            start, end = spans[self.ranks.rank]
            n_rows = sum(end - start for start, end in spans)
            rate = self.settings.lr * schedule.share_of_rate(self.step)
            row_weights = None if weights is None else weights[start:end]
            self.stepper.take(self.step, rows.part(start, end), row_weights, n_rows, rate)
            self.step += 1
            self.rows += n_rows
            bar.update()

            finished = self.step == schedule.last
            if finished or self.step % self._log_every(schedule) == 0:
                log = self._log(schedule)
                bar.set_postfix({name: log[name] for name in _SHOWN_IN_BAR if name in log}, refresh=False)
            if not finished and self._is_time_to_revive(schedule):
                self._revive()
            if after_step is not None:
                after_step(Progress(self.step, self.rows, finished, self.history))

    def _loss_weights(self, rows: Rows) -> Tensor | None:
        """The weight [n] of each row of a chunk, or None if none is huge."""
        extent = self.extent
        if extent is None or not any(extent.is_huge(block).any() for block in rows.blocks()):
            return None
        return torch.cat([extent.loss_weights(block) for block in rows.blocks()])

    def _is_time_to_revive(self, schedule: Schedule) -> bool:
        every = self.settings.revive_every
        return (
            every > 0
            and self.step % every == 0
            and self.settings.sample_rows > 0
            and schedule.decay(self.step) >= _REVIVAL_STOPS_AT
            and all(weight.requires_grad for weight in self.layer.parameters())
        )

    def _revive(self) -> None:
        layer, optimizer = self.layer, self.stepper.optimizer
        self.check_finite()
        sample = self.ranks.pooled(self._sample(), self.settings.sample_rows * self.ranks.size)
        if self.extent is not None:
            # Huge rows would attract all that is revived. A cluster's centre keeps the cluster's chart alive.
            sample = torch.cat([self.extent.ordinary_rows(sample), self.extent.cluster_centres])
        if len(sample) < layer.n_charts or (sample == sample[0]).all():  # it could place no chart
            return
        seed = self.settings.seed + self.step
        n_rows, group = self.plan.n_rows, self.ranks.group
        revive_in_training(layer, sample, optimizer, seed, n_rows, group, is_pretrained=not self.initializes)
        moments = [value for weight in layer.parameters() for value in optimizer.state[weight].values()]
        self.ranks.copy_from_rank_0([*layer.parameters(), *layer.buffers(), *moments])

    def _sample(self) -> Tensor:
        with self.ranks.together():
            return self.plan.shuffler.sample()

    def _sample_for_logs(self) -> LoggedRows:
        """The sample, split into ordinary and huge rows. It is split again only when it has changed."""
        sample = self._sample()
        if self._logged_sample is None or self._logged_sample.rows is not sample:
            self._logged_sample = LoggedRows(sample, self.layer.chart_dim)
        return self._logged_sample

    def _log_every(self, schedule: Schedule) -> int:
        """By default from the run's length or, while that is unknown, from the next power of ten."""
        if self.reporting.log_every is not None:
            return self.reporting.log_every
        length: int = schedule.last or 10 ** len(str(self.step - 1))
        return min(max(-(-length // _LOGS_IN_A_RUN), _LEAST_LOG_STEPS), _MOST_LOG_STEPS)

    def _log(self, schedule: Schedule) -> Log:
        layer, reporting = self.layer, self.reporting
        self.check_finite()
        rate = self.settings.lr * schedule.share_of_rate(self.step - 1)
        log: Log = {"step": self.step, "rows": self.rows, "lr": rate}
        with evaluating(layer):
            if self.settings.sample_rows:
                log |= metrics.sample_log(layer, self._sample_for_logs(), self.ranks)
            if reporting.validation is not None:
                log |= metrics.validation_log(layer, reporting.validation, self.ranks)
            self.history.append(log)
            with self.ranks.together():
                if reporting.on_log is not None and self.ranks.rank == 0:
                    with self.stepper.optimizer.state_hidden():
                        reporting.on_log(dict(log))
        torch.clear_autocast_cache()  # the next step must not reuse casts that carry no gradient
        return log

    def check_finite(self) -> None:
        if not all(weight.detach().sum().isfinite() for weight in self.layer.parameters()):
            raise FloatingPointError(
                f"the layer's weights must stay finite, got NaN or infinity by step {self.step}. "
                "Lower `lr`; no checkpoint was written with them."
            )


def _check_range(layer: AtlasAutoencoder, rows: Tensor) -> None:
    if autocast_dtype(layer.enc_weight) == torch.float16:
        largest = max(abs(float(end)) for end in rows.aminmax())
        if largest > torch.finfo(torch.float16).max:
            raise ValueError(
                f"data must fit float16 under float16 autocast, got a value of size {largest:g}. "
                "Use torch.autocast(..., dtype=torch.bfloat16)."
            )
