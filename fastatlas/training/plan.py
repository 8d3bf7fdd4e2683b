"""Which rows each step takes, and at what share of the rate. All ranks agree on it, a window at a time."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fastatlas.training.ranks import Ranks
from fastatlas.training.shuffling import UNKNOWN, Rows, Shuffler, Window, cut

_WARM_UP_SHARE = 1 / 16
_WARM_UP_STEPS = 25  # if the length is not known; at most four times that if it is


def _cosine(done: int, span: int) -> float:
    return (1 + math.cos(math.pi * done / span)) / 2


class Schedule(NamedTuple):
    """A warm-up, and a cosine from the step at which the end comes into sight."""

    asked: int | None = None
    data_ends: tuple[int, int] | None = None  # the step at which that was seen, and the last

    @property
    def last(self) -> int | None:
        return self.asked if self.data_ends is None else self.data_ends[1]

    def decay(self, done: int) -> float:
        share = 1.0 if self.asked is None else _cosine(done, self.asked)
        if self.data_ends is None:
            return share
        seen, last = self.data_ends
        return share * _cosine(done - seen, last - seen)

    def share_of_rate(self, done: int) -> float:
        warm_up = min(_WARM_UP_SHARE * self.last, 4 * _WARM_UP_STEPS) if self.last else _WARM_UP_STEPS
        return min((done + 1) / warm_up, 1) * self.decay(done)


class Round(NamedTuple):
    """The steps on one window of each rank's. A rank with fewer rows takes smaller batches, or empty ones."""

    first: int  # steps before it
    n_steps: int
    counts: list[int]  # each rank's rows
    load: Callable[[], Rows]
    schedule: Schedule

    @property
    def end(self) -> int:
        return min(self.first + self.n_steps, self.schedule.last or self.first + self.n_steps)

    def spans(self, done: int) -> list[tuple[int, int]]:
        """Each rank's part of its window, for the step after `done`."""
        index = done - self.first
        return [(n * index // self.n_steps, n * (index + 1) // self.n_steps) for n in self.counts]


def _steps_for(n_rows: list[int], size: int, batch_size: int) -> int:
    """Of the rounds that each rank's `n_rows` will take."""
    sizes = ([len(span) for span in cut(n, size)] for n in n_rows)
    return sum(-(-max(counts) // batch_size) for counts in itertools.zip_longest(*sizes, fillvalue=0))


def rounds(shuffler: Shuffler, batch_size: int, steps: int | None, ranks: Ranks) -> Iterator[Round]:
    """One pass or, given `steps`, as many as they take."""
    like = shuffler.like
    nothing = Window(0, 0, lambda: Rows(like, like.new_empty(0, dtype=torch.int64)))
    one_pass = steps is None or any(flag for (flag,) in ranks.each([int(shuffler.is_one_shot)]))
    done, schedule = 0, Schedule(steps)
    for epoch in itertools.count():
        windows, more = shuffler.windows(epoch), True
        while more:
            with ranks.together():
                window = next(windows, nothing)
            counts, later = map(list, zip(*ranks.each([window.n_rows, window.n_later]), strict=True))
            if not any(counts):
                raise ValueError(
                    f"data must be re-iterable to last {steps} steps, got no rows on pass {epoch + 1}"
                    if epoch
                    else "data must have at least one row, got none"
                )
            n_steps, more = -(-max(counts) // batch_size), any(later)
            if one_pass and schedule.data_ends is None and UNKNOWN not in later:
                last = done + n_steps + _steps_for(later, shuffler.size, batch_size)
                if steps is not None and last < steps:
                    warnings.warn(f"The data ends after {last} of {steps} steps.", stacklevel=4)
                if steps is None or last < steps:
                    schedule = Schedule(steps, (done, last))
            yield Round(done, n_steps, counts, window.load, schedule)
            done += n_steps
            if schedule.last is not None and done >= schedule.last:
                return
