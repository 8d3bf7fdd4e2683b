"""Shuffling in bounded memory.

A pass over the data is a series of chunks. A chunk is some rows that are held in a buffer, in random order.
The chunks depend only on the data and the seed. So a run resumes by skipping chunks, and a checkpoint need
not hold the buffer.
"""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas._arrays import as_tensor
from fastatlas.geometry import row_blocks
from fastatlas.training.stream import check_values

UNKNOWN = -1
_BLOCK_ROWS = 64  # neighbours that are read together: more suits a disk, and fewer mixes better
_LEAST_BLOCKS = 512  # in a chunk
# The most values and rows that are searched for far clusters. More finds rarer ones, and delays the start.
_SURVEY_ELEMENTS = 1 << 26
_SURVEY_ROWS = 1 << 20


class Rows(NamedTuple):
    """The rows `buffer[order]`, not yet gathered."""

    buffer: Tensor
    order: Tensor

    def part(self, start: int, end: int) -> Tensor:
        return self.buffer.index_select(0, self.order[start:end])

    def blocks(self) -> Iterator[Tensor]:
        """All the rows in order, a few at a time."""
        for indices in row_blocks(self.order, self.buffer.shape[1]):
            yield self.buffer.index_select(0, indices)


class Chunk(NamedTuple):
    n_rows: int
    n_later: int  # rows that follow in this pass, or UNKNOWN
    load: Callable[[], Rows]  # valid until the next chunk is asked for
    has_drifted: bool = False  # whether a stream's rows here are unlike its first ones


class Serving(NamedTuple):
    """The form in which a shuffler serves its rows, and the seed and rank that decide their order."""

    like: Tensor  # [0, D], with the device, dtype and width to serve
    chunk_rows: int  # the buffer holds twice as many
    sample_rows: int
    seed: int
    rank: int


def chunk_spans(n_rows: int, chunk_rows: int) -> list[range]:
    """Cut `n_rows` into chunks. The last takes up to twice `chunk_rows`, so that it is never tiny."""
    starts = range(0, max(n_rows - chunk_rows, 1), chunk_rows)
    return list(map(range, starts, [*starts[1:], n_rows]))


class Shuffler:
    """Serves one rank's data in chunks, whose sizes are those of `chunk_spans`."""

    n_rows: int | None = None  # None for a stream
    is_one_shot = False  # whether there can be only one pass

    def __init__(self, serving: Serving) -> None:
        self.serving = serving
        self.like = serving.like

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        raise NotImplementedError

    def sample(self) -> Tensor:
        """Up to `sample_rows` rows, drawn evenly from all that are known."""
        raise NotImplementedError

    def survey(self) -> Iterator[Tensor]:
        """Blocks of rows from all over the data, if that is known and is more than a chunk."""
        return iter(())

    def stored(self, most_rows: int | None) -> "Shuffler":
        """The same data in a form that is shuffled whole. A stream is read for up to `most_rows`."""
        return self

    def _rng(self, *purpose: int) -> np.random.Generator:
        seed = (self.serving.seed, self.serving.rank)
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=purpose))

    def _order(self, n_rows: int, epoch: int, chunk: int) -> Tensor:
        return torch.from_numpy(self._rng(epoch, chunk).permutation(n_rows)).to(self.like.device)


class IndexedShuffler(Shuffler):
    """For rows that can be read in any order. Each chunk takes blocks of them from all over the data.

    `take` maps sorted positions [n] to rows [n, D]. `share` picks this rank's blocks from all of them.
    """

    n_rows: int

    def __init__(self, n_rows: int, take: Callable[[Tensor], Tensor], serving: Serving) -> None:
        super().__init__(serving)
        self.n_rows = n_rows
        self.take = take
        self.share = slice(None)
        self._buffer = self.like.new_empty(min(2 * serving.chunk_rows, n_rows), self.like.shape[1])
        self._in_buffer = np.empty(0, np.int64)

    def identity(self) -> int:
        """A number that is the same for ranks that hold the same rows."""
        spread = np.linspace(0, self.n_rows, min(self.n_rows, _BLOCK_ROWS), endpoint=False, dtype=np.int64)
        return hash((self.n_rows, zlib.crc32(self._read(spread).cpu().numpy().tobytes())))

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        chunk_rows = self.serving.chunk_rows
        block_rows = min(_BLOCK_ROWS, max(min(chunk_rows, self.n_rows) // _LEAST_BLOCKS, 1))
        n_blocks, n_left_over = divmod(self.n_rows, block_rows)

        # This order is the same on all ranks. Rows left over at the end form a short block, which comes last.
        blocks = np.random.default_rng([self.serving.seed, epoch]).permutation(n_blocks)
        if n_left_over:
            blocks = np.append(blocks, n_blocks)
        blocks = blocks[self.share]
        n_own = len(blocks) * block_rows
        if n_blocks in blocks[-1:]:
            n_own -= block_rows - n_left_over

        def load(span: range) -> Rows:
            places = np.arange(span.start, span.stop)
            positions = np.sort(blocks[places // block_rows] * block_rows + places % block_rows)
            if not np.array_equal(positions, self._in_buffer):
                self._read(positions, into=self._buffer[: len(positions)])
                self._in_buffer = positions
            return Rows(self._buffer, self._order(len(span), epoch, span.start // chunk_rows))

        for span in chunk_spans(n_own, chunk_rows):
            yield Chunk(len(span), n_own - span.stop, functools.partial(load, span))

    def sample(self) -> Tensor:
        return self._sample

    @functools.cached_property
    def _sample(self) -> Tensor:
        return self._read(self._random_positions(self.serving.sample_rows))

    def survey(self) -> Iterator[Tensor]:
        if self.n_rows > len(self._buffer):
            dim = self.like.shape[1]
            positions = torch.from_numpy(self._random_positions(min(_SURVEY_ELEMENTS // dim, _SURVEY_ROWS)))
            for block in row_blocks(positions[self.share], dim):
                yield self._read(block.numpy())

    def _random_positions(self, count: int) -> NDArray[np.int64]:
        return np.sort(self._rng().choice(self.n_rows, min(count, self.n_rows), replace=False))

    def _read(self, positions: NDArray[np.int64], into: Tensor | None = None) -> Tensor:
        """Read and check the rows at `positions`.

        It reads a few at a time, since large temporaries of changing sizes would fragment the heap.
        """
        if into is None:
            into = self.like.new_empty(len(positions), self.like.shape[1])
        start = 0
        for block in row_blocks(into, into.shape[1]) if len(into) else ():
            own = positions[start : start + len(block)]
            rows = as_tensor(self.take(torch.from_numpy(own)))
            check_values(rows, own)
            block.copy_(rows)
            start += len(block)
        return into
