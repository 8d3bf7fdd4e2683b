"""Shuffling a stream: in a buffer while its rows stay alike, and in a temporary file if they drift."""

import functools
import itertools
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastatlas.training.drift import DriftWatch
from fastatlas.training.fingerprints import DataFingerprint
from fastatlas.training.reservoir import Reservoir
from fastatlas.training.shuffling import UNKNOWN, Chunk, IndexedShuffler, Rows, Serving, Shuffler
from fastatlas.training.stream import Stream

# If the caller wants no sample, this many rows are still kept, to stand in for a drifting stream's past.
_ROWS_KEPT_WITHOUT_SAMPLE = 8192
_PREVIEW_ROWS = 2048
_PREVIEW_ROWS_PER_BATCH = 32  # fewer would notice a smaller part of the stream, and read more batches


class StreamShuffler(Shuffler):
    """A shuffle buffer. Whenever it overflows, a random half leaves, and new rows take their places.

    The first pass is added to `fingerprint`, if there is one, as far as it has entered the buffer.
    """

    def __init__(
        self, stream: Stream, serving: Serving, fingerprint: DataFingerprint | None, watches_drift: bool
    ) -> None:
        super().__init__(serving)
        self.stream = stream
        self._reordered = stream.reordered()
        self.is_one_shot = stream.is_one_shot
        self.fingerprint = fingerprint
        self.watches_drift = watches_drift
        self._buffer = self.like.new_empty(2 * serving.chunk_rows, stream.dim)
        n_kept = serving.sample_rows or (_ROWS_KEPT_WITHOUT_SAMPLE if watches_drift else 0)
        self._reservoir = Reservoir(n_kept, stream.dim, self._rng()) if n_kept else None
        self._watch: DriftWatch | None = None

        # Where the pass stands, at the latest chunk.
        self._n_entered = 0  # rows that have entered the buffer
        self._held = Rows(self._buffer, self._places()[:0])  # those still in it
        self._unread: Iterable[Tensor] = ()

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        chunk_rows = self.serving.chunk_rows
        free = self._places()
        staying = free[:0]
        n_filled = n_chunks = self._n_entered = 0

        batches = self._batches(self.stream, epoch)
        for batch in batches:
            if epoch == 0 and self._reservoir is not None:
                self._reservoir.add(batch)
            while len(batch):
                if n_filled == len(free):
                    has_drifted = epoch == 0 and self._has_drifted(newest=free[-chunk_rows:])
                    self._held = Rows(self._buffer, self._places())
                    self._unread = itertools.chain([batch], batches)
                    free, staying = self._order(len(self._buffer), epoch, n_chunks).split(chunk_rows)
                    yield Chunk(chunk_rows, UNKNOWN, functools.partial(Rows, self._buffer, free), has_drifted)
                    n_filled, n_chunks = 0, n_chunks + 1
                places = free[n_filled : n_filled + len(batch)]
                entering, batch = batch[: len(places)], batch[len(places) :]
                self._buffer.index_copy_(0, places, entering.to(self._buffer))
                n_filled += len(entering)
                self._n_entered += len(entering)
                if epoch == 0 and self.fingerprint is not None:
                    self.fingerprint.add(entering)

        rest = torch.cat([staying, free[:n_filled]])
        has_drifted = epoch == 0 and n_chunks > 0 and self._has_drifted(newest=rest)
        self._held = Rows(self._buffer, rest[self._order(len(rest), epoch, n_chunks)])
        self._unread = ()
        yield Chunk(len(rest), 0, functools.partial(Rows, *self._held), has_drifted)

    def sample(self) -> Tensor:
        assert self._reservoir is not None
        return torch.from_numpy(self._reservoir.rows).to(self.like, copy=True)

    def stored(self, most_rows: int | None) -> Shuffler:
        batches: Iterable[Tensor]
        if self.is_one_shot:
            batches = itertools.chain(self._past(), self._held.blocks(), self._unread)
        else:
            batches = self._batches(self.stream, epoch=0)
        table = self._store(batches, most_rows)
        if len(table) == most_rows and self._reordered is not None:  # only its start had room
            del table
            table = self._store(self._batches(self._reordered, epoch=0), most_rows)
        self._buffer = self.like  # frees its memory for the new shuffler's
        self._held = Rows(self.like, self._places())

        stored = IndexedShuffler(len(table), lambda positions: table[positions], self.serving)
        stored.is_one_shot = self.is_one_shot
        return stored

    def _store(self, batches: Iterable[Tensor], most_rows: int | None) -> Tensor:
        return _write_to_temporary_file(self._fingerprinted(batches, most_rows), self.like)

    def _batches(self, stream: Stream, epoch: int) -> Iterator[Tensor]:
        return stream.batches(int(self._rng(epoch).integers(2**62)))

    def _places(self) -> Tensor:
        return torch.arange(len(self._buffer), device=self._buffer.device)

    def _has_drifted(self, newest: Tensor) -> bool:
        """Whether the rows at these places in the buffer are unlike the stream's first rows."""
        if not self.watches_drift:
            return False
        if self._watch is None:  # the buffer is full for the first time, in the stream's order
            self._watch = DriftWatch(self._buffer[: self.serving.chunk_rows], self._rng())
            # A run with `steps` may never read as far as the drift.
            if self._reordered is not None and self._watch.reaches_further(self._preview(self._reordered)):
                return True
        return self._watch.has_drifted(self._buffer, newest)

    def _preview(self, reordered: Stream) -> Tensor:
        """Some rows [n, D] from all over the stream."""
        parts, n_rows = [self.like], 0
        for batch in self._batches(reordered, epoch=0):
            step = -(-len(batch) // _PREVIEW_ROWS_PER_BATCH)
            parts.append(batch[::step].to(self.like, copy=True))
            n_rows += len(parts[-1])
            if n_rows >= _PREVIEW_ROWS:
                break
        return torch.cat(parts)

    def _past(self) -> Iterator[Tensor]:
        """As many rows as have left the buffer for good.

        Those were all alike, so the sample's rows from that time stand in for them, repeated as needed.
        """
        assert self._reservoir is not None
        n_gone = self._n_entered - len(self._held.order)
        n_before_drift = max(self._n_entered - self.serving.chunk_rows, n_gone)
        rows = torch.from_numpy(self._reservoir.rows[self._reservoir.positions < n_before_drift])
        for start in range(0, n_gone, len(rows)) if len(rows) else ():
            yield rows[: n_gone - start]

    def _fingerprinted(self, batches: Iterable[Tensor], most_rows: int | None) -> Iterator[Tensor]:
        """The first `most_rows` of `batches`, each added to the fingerprint."""
        n_rows = 0
        for batch in batches:
            batch = batch if most_rows is None else batch[: most_rows - n_rows]
            if self.fingerprint is not None:
                self.fingerprint.add(batch)
            yield batch
            n_rows += len(batch)
            if n_rows == most_rows:
                return


def _write_to_temporary_file(batches: Iterable[Tensor], like: Tensor) -> Tensor:
    """The rows [N, D], mapped from a file that has no name, and vanishes with them or with the process."""
    empty = like.cpu()
    with tempfile.TemporaryFile(buffering=0) as file:
        for batch in batches:
            unwritten = memoryview(batch.to(empty).numpy().tobytes())
            try:
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            except OSError as error:
                raise OSError(
                    "data must come shuffled, or fit in a temporary file, got a stream whose rows drift, and "
                    f"{tempfile.gettempdir()} could not hold it ({error}). Shuffle the stream's documents, "
                    "store it with cache_activations, or set TMPDIR to a larger disk."
                ) from error
        if file.tell() == 0:
            return empty
        values = np.memmap(file, empty.numpy().dtype, mode="r+")
    return torch.from_numpy(values).view(-1, like.shape[1])
