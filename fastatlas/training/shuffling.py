"""Shuffling in bounded memory. A pass is a run of windows, which depend only on the data and the seed.

So a run resumes by passing over windows, and a checkpoint need not hold the buffer.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas._arrays import as_tensor
from fastatlas.geometry import row_blocks
from fastatlas.models.cache import ActivationCache
from fastatlas.training.ranks import Ranks
from fastatlas.training.reservoir import Reservoir
from fastatlas.training.stream import Data, Stream, check_values

UNKNOWN = -1
_BLOCK_ROWS = 64  # neighbours that are read together: more suits a disk, and fewer mixes better
_LEAST_BLOCKS = 512  # in a window


class Rows(NamedTuple):
    """The rows `held[order]`, not yet gathered."""

    held: Tensor
    order: Tensor

    def part(self, start: int, end: int) -> Tensor:
        return self.held.index_select(0, self.order[start:end])


class Window(NamedTuple):
    n_rows: int
    n_later: int  # rows that follow in this pass, or UNKNOWN
    load: Callable[[], Rows]  # valid until the next window is asked for


def cut(n_rows: int, size: int) -> list[range]:
    """Windows of `size` rows. The last takes up to twice as many, so that it is never a scrap."""
    starts = range(0, max(n_rows - size, 1), size)
    return list(map(range, starts, [*starts[1:], n_rows]))


class Shuffler:
    """Serves rows with the device, dtype and width of `like` [0, D].

    Its windows are as from `cut`, and it holds at most twice `size` rows.
    """

    n_rows: int | None = None
    is_one_shot = False
    share = slice(None)

    def __init__(self, like: Tensor, size: int, sample_rows: int, seed: tuple[int, ...]) -> None:
        self.like, self.size, self.sample_rows, self.seed = like, size, sample_rows, seed

    def windows(self, epoch: int) -> Iterator[Window]:
        raise NotImplementedError

    def sample(self) -> Tensor:
        """Up to `sample_rows` rows, drawn evenly from all that are known."""
        raise NotImplementedError

    def identity(self) -> int:
        """The same for ranks that hold the same rows, if they can share them out."""
        return self.seed[1]

    def _rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=purpose))

    def _order(self, n_rows: int, epoch: int, window: int) -> Tensor:
        return torch.from_numpy(self._rng(epoch, window).permutation(n_rows)).to(self.like.device)


class _Streamed(Shuffler):
    """A shuffle buffer. Whenever it overflows, a random half leaves and new rows take their places."""

    def __init__(self, stream: Stream, *form: Any) -> None:
        super().__init__(*form)
        self.stream, self.is_one_shot = stream, stream.is_one_shot
        self.buffer = self.like.new_empty(2 * self.size, stream.dim)
        self.reservoir = Reservoir(self.sample_rows, stream.dim, self._rng())

    def windows(self, epoch: int) -> Iterator[Window]:
        free = torch.arange(len(self.buffer), device=self.buffer.device)
        staying, n_filled, n_windows = free[:0], 0, 0
        for batch in self.stream.batches(int(self._rng(epoch).integers(2**62))):
            if epoch == 0 and self.sample_rows:
                self.reservoir.add(batch)
            while len(batch):
                if n_filled == len(free):
                    free, staying = self._order(len(self.buffer), epoch, n_windows).split(self.size)
                    yield Window(self.size, UNKNOWN, functools.partial(Rows, self.buffer, free))
                    n_filled, n_windows = 0, n_windows + 1
                slots = free[n_filled : n_filled + len(batch)]
                self.buffer.index_copy_(0, slots, batch[: len(slots)].to(self.buffer))
                batch, n_filled = batch[len(slots) :], n_filled + len(slots)
        rest = torch.cat([staying, free[:n_filled]])
        order = rest[self._order(len(rest), epoch, n_windows)]
        yield Window(len(rest), 0, functools.partial(Rows, self.buffer, order))

    def sample(self) -> Tensor:
        return torch.from_numpy(self.reservoir.rows).to(self.like, copy=True)


class _Indexed(Shuffler):
    """Rows that can be read in any order. Each window takes blocks of them from all over the data.

    Ranks that hold the same rows share the blocks out.
    """

    n_rows: int

    def __init__(self, n_rows: int, take: Callable[[Tensor], Tensor], *form: Any) -> None:
        super().__init__(*form)
        self.n_rows, self.take = n_rows, take
        self.buffer = self.like.new_empty(min(2 * self.size, n_rows), self.like.shape[1])
        self.in_buffer = np.empty(0, np.int64)

    def identity(self) -> int:
        spread = np.linspace(0, self.n_rows, min(self.n_rows, _BLOCK_ROWS), endpoint=False, dtype=np.int64)
        return hash((self.n_rows, zlib.crc32(self._read(spread).cpu().numpy().tobytes())))

    def _read(self, positions: NDArray[np.int64], into: Tensor | None = None) -> Tensor:
        """A few rows at a time, since large temporaries of ever new sizes would fragment the heap."""
        into = self.like.new_empty(len(positions), self.like.shape[1]) if into is None else into
        start = 0
        for block in row_blocks(into, into.shape[1]) if len(into) else ():
            own = positions[start : start + len(block)]
            rows = as_tensor(self.take(torch.from_numpy(own)))
            check_values(rows, own)
            block.copy_(rows)
            start += len(block)
        return into

    def windows(self, epoch: int) -> Iterator[Window]:
        block = min(_BLOCK_ROWS, max(min(self.size, self.n_rows) // _LEAST_BLOCKS, 1))
        n_blocks, n_odd = divmod(self.n_rows, block)
        # The same on all ranks. The odd rows at the end are a short block that comes last.
        shuffled = np.random.default_rng([self.seed[0], epoch]).permutation(n_blocks)
        blocks = np.append(shuffled, n_blocks)[: n_blocks + bool(n_odd)][self.share]
        n_own = len(blocks) * block - (block - n_odd if n_blocks in blocks[-1:] else 0)

        def load(start: int, end: int) -> Rows:
            places = np.arange(start, end)
            positions = np.sort(blocks[places // block] * block + places % block)
            if not np.array_equal(positions, self.in_buffer):
                self._read(positions, self.buffer[: len(positions)])
                self.in_buffer = positions
            return Rows(self.buffer, self._order(end - start, epoch, start // self.size))

        for span in cut(n_own, self.size):
            yield Window(len(span), n_own - span.stop, functools.partial(load, span.start, span.stop))

    def sample(self) -> Tensor:
        return self._sample

    @functools.cached_property
    def _sample(self) -> Tensor:
        chosen = self._rng().choice(self.n_rows, min(self.sample_rows, self.n_rows), replace=False)
        return self._read(np.sort(chosen))


def _take(table: Any, positions: Tensor) -> Tensor:
    index = np.unravel_index(positions.numpy(), table.shape[:-1])
    return as_tensor(table[index[0] if len(index) == 1 else index])


def _for(data: Data, dim: int, *form: Any) -> Shuffler:
    if isinstance(data, ActivationCache):
        if data.dim != dim:
            raise ValueError(f"data must have the layer's width, D = {dim}, got a cache of width {data.dim}")
        return _Indexed(data.n_rows, data.take, *form)
    stream = Stream(data, dim)
    if stream.table is None or 0 in stream.table.shape:
        return _Streamed(stream, *form)
    if not isinstance(data, np.memmap):
        for _ in stream.batches(0):  # a bad value is found before any training
            pass
    return _Indexed(math.prod(stream.table.shape[:-1]), functools.partial(_take, stream.table), *form)


def shuffler(data: Data, like: Tensor, size: int, sample_rows: int, seed: int, ranks: Ranks) -> Shuffler:
    with ranks.together():
        found = _for(data, like.shape[1], like, size, sample_rows, (seed, ranks.rank))
        identity = found.identity()
    if ranks.each([identity]) == [[identity]] * ranks.size:
        found.share = slice(ranks.rank, None, ranks.size)
    return found
