"""Which rows each step takes, and at what share of the rate. All ranks agree on it, a chunk at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fastatlas.training.ranks import Ranks
from fastatlas.training.shuffling import UNKNOWN, Chunk, Rows, Shuffler, chunk_spans

_WARM_UP_SHARE = 1 / 16  # of a run of known length
_LONGEST_WARM_UP = 100
_WARM_UP_IF_LENGTH_UNKNOWN = 25
# With `steps`, a drifting stream may be endless. It is stored for as many rows as the steps take, or for this
# many chunks if that is more. More would see more of a long stream, and take more disk.
_LEAST_CHUNKS_STORED = 64


def _cosine(done: int, length: int) -> float:
    return (1 + math.cos(math.pi * done / length)) / 2


class Schedule(NamedTuple):
    """The rate warms up, and falls along a cosine from the step at which the run's end becomes known."""

    first: int  # the steps before this schedule began
    asked: int | None  # the `steps` argument
    data_ends: tuple[int, int] | None = None  # the step at which the data's end was seen, and the last step

    @property
    def last(self) -> int | None:
        if self.data_ends is not None:
            return self.data_ends[1]
        return None if self.asked is None else self.first + self.asked

    def decay(self, done: int) -> float:
        """The share of the rate that is left after `done` steps, leaving the warm-up aside."""
        share = 1.0 if self.asked is None else _cosine(done - self.first, self.asked)
        if self.data_ends is None:
            return share
        seen, last = self.data_ends
        return share * _cosine(done - seen, last - seen)

    def share_of_rate(self, done: int) -> float:
        warm_up: float = _WARM_UP_IF_LENGTH_UNKNOWN
        if self.last is not None:
            warm_up = min(_WARM_UP_SHARE * (self.last - self.first), _LONGEST_WARM_UP)
        return min((done - self.first + 1) / warm_up, 1) * self.decay(done)


class Round(NamedTuple):
    """The steps on one chunk of each rank. A rank with fewer rows takes smaller batches, or empty ones."""

    first: int  # the steps before it
    n_steps: int
    epoch: int
    counts: list[int]  # each rank's rows
    load: Callable[[], Rows]
    schedule: Schedule

    @property
    def is_start(self) -> bool:
        """Whether the run starts here, or starts over because its stream has drifted."""
        return self.first == self.schedule.first

    @property
    def end(self) -> int:
        end = self.first + self.n_steps
        return end if self.schedule.last is None else min(end, self.schedule.last)

    @property
    def is_last(self) -> bool:
        return self.end == self.schedule.last

    def spans(self, done: int) -> list[tuple[int, int]]:
        """Each rank's part of its chunk, for the step after `done`."""
        index = done - self.first
        return [(n * index // self.n_steps, n * (index + 1) // self.n_steps) for n in self.counts]


class Plan:
    """The rounds of one pass over the data or, given `steps`, of as many passes as they take.

    Attributes:
        shuffler: where the latest round's rows come from.
        n_rows: the rows in a pass, over all ranks. None until that is known.
    """

    def __init__(self, shuffler: Shuffler, batch_size: int, steps: int | None, ranks: Ranks) -> None:
        self.shuffler = shuffler
        self.batch_size = batch_size
        self.steps = steps
        self.ranks = ranks
        self.n_rows: int | None = None
        self._done = 0

    def rounds(self) -> Iterator[Round]:
        """If any rank's stream drifts, every stream is stored, and the schedule starts over on the copies."""
        try:
            yield from self._rounds_from_start()
        except _Drifted:
            most_rows = None
            if self.steps is not None:
                chunk_rows = self.shuffler.serving.chunk_rows
                most_rows = max(self.steps * self.batch_size, _LEAST_CHUNKS_STORED * chunk_rows)
        else:
            return
        with self.ranks.together():
            self.shuffler = self.shuffler.stored(most_rows)
        yield from self._rounds_from_start()

    def _rounds_from_start(self) -> Iterator[Round]:
        has_one_pass = self.steps is None or any(self.ranks.each(self.shuffler.is_one_shot))
        schedule = Schedule(self._done, self.steps)
        n_rows_so_far = 0
        for epoch in itertools.count():
            for chunk, counts, later in self._chunks(epoch):
                n_steps = self._steps_for(counts)
                n_rows_so_far += sum(counts)
                if epoch == 0 and UNKNOWN not in later:
                    self.n_rows = n_rows_so_far + sum(later)
                if has_one_pass and schedule.data_ends is None and UNKNOWN not in later:
                    last = self._done + n_steps + self._steps_for_the_rest(later)
                    if schedule.last is None or last < schedule.last:
                        schedule = schedule._replace(data_ends=(self._done, last))

                current = Round(self._done, n_steps, epoch, counts, chunk.load, schedule)
                yield current
                if current.is_last:
                    return
                self._done += n_steps

    def _chunks(self, epoch: int) -> Iterator[tuple[Chunk, list[int], list[int]]]:
        """This rank's chunks in one pass, each with every rank's `n_rows` and `n_later`."""
        like = self.shuffler.like
        empty = Chunk(0, 0, lambda: Rows(like, like.new_empty(0, dtype=torch.int64)))
        chunks = self.shuffler.chunks(epoch)
        while True:
            with self.ranks.together():
                chunk = next(chunks, empty)
            own = torch.tensor([chunk.n_rows, chunk.n_later, chunk.has_drifted], device="cpu")
            counts, later, drifted = self.ranks.stacked(own).T.tolist()
            if any(drifted):
                raise _Drifted
            if not any(counts):
                raise ValueError(
                    f"data must be re-iterable to last {self.steps} steps, got no rows on pass {epoch + 1}"
                    if epoch
                    else "data must have at least one row, got none"
                )
            yield chunk, counts, later
            if not any(later):
                return

    def _steps_for(self, counts: list[int]) -> int:
        """The steps of a round in which the ranks have these `counts` of rows."""
        return -(-max(counts) // self.batch_size)

    def _steps_for_the_rest(self, later: list[int]) -> int:
        chunk_rows = self.shuffler.serving.chunk_rows
        sizes = [[len(span) for span in chunk_spans(n_rows, chunk_rows)] for n_rows in later]
        return sum(self._steps_for(list(counts)) for counts in itertools.zip_longest(*sizes, fillvalue=0))


class _Drifted(Exception):
    """Ends the rounds on a stream, on all ranks at once."""
