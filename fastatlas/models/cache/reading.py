"""Reading a finished cache."""

import bisect
import itertools
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._folders import as_path
from fastatlas.models.cache.files import Shard, ShardFile, read_manifest


class ActivationCache:
    """The activations that `cache_activations` left in a folder. Iterating gives each shard's rows [n, D].

    Whatever is read is compared with its checksum, and a damaged shard raises ValueError.

    Args:
        folder: the folder of a finished cache.

    Attributes:
        folder, module_name: where the rows are, and whose output they were.
        n_rows, dim, dtype, n_sequences: what the cache holds.

    Example:
        >>> cache = ActivationCache("activations")  # doctest: +SKIP
        >>> first_rows = cache.take(torch.arange(10))  # doctest: +SKIP
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = as_path("folder", folder)
        manifest = read_manifest(self.folder)
        if not manifest.n_shards:
            raise ValueError(
                f"the cache in {self.folder} is unfinished: call cache_activations again, which resumes it"
            )
        self.module_name = manifest.module_name
        self._files = [ShardFile(self.folder, manifest, index) for index in range(manifest.n_shards)]
        self._first_rows = [0, *itertools.accumulate(file.n_rows for file in self._files)]
        self._first_sequences = [0, *itertools.accumulate(file.n_sequences for file in self._files)]
        self.n_rows: int = self._first_rows[-1]
        self.n_sequences = self._first_sequences[-1]
        self.dim: int = self._files[0].dim
        self.dtype = self._files[0].dtype

    def __repr__(self) -> str:
        return f"ActivationCache({str(self.folder)!r}: {self.n_rows:,} x {self.dim} of {self.module_name!r})"

    def __iter__(self) -> Iterator[Tensor]:
        return (shard.rows for shard in self.shards())

    def shards(self) -> Iterator[Shard]:
        """The rows in order, with their tokens, one file at a time."""
        return (file.read() for file in self._files if file.n_rows)

    def tokens(self, sequence: int) -> Tensor:
        """A sequence's token ids [L], with -1 for the padding and for the tokens that `mask` left out.

        A cache in format 1 stored the tokens that `mask` left out, and gives them here.
        """
        return self._tokens(sequence, with_masked=True)

    def _tokens(self, sequence: int, with_masked: bool) -> Tensor:
        _checks.count("sequence", sequence)
        if sequence >= self.n_sequences:
            raise IndexError(f"sequence must be in [0, {self.n_sequences}), got {sequence}")
        index = bisect.bisect_right(self._first_sequences, sequence) - 1
        own_sequence = int(sequence) - self._first_sequences[index]
        return self._files[index].tokens(own_sequence, int(sequence), with_masked)

    def take(self, indices: Tensor) -> Tensor:
        """The rows [n, D] at `indices` [n], read without the rest."""
        _checks.tensor("indices", indices)
        if indices.ndim != 1 or indices.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"indices must be integers [n], got {indices.dtype} of {list(indices.shape)}")
        ordered, places = indices.cpu().long().sort()
        if len(ordered) and not 0 <= ordered[0] <= ordered[-1] < self.n_rows:
            raise IndexError(f"indices must be in [0, {self.n_rows}), got {ordered[0]} to {ordered[-1]}")
        rows = torch.empty(len(ordered), self.dim, dtype=self.dtype, device="cpu")
        cuts = torch.searchsorted(ordered, ordered.new_tensor(self._first_rows)).tolist()
        for index, (start, end) in enumerate(itertools.pairwise(cuts)):
            if end > start:
                own = ordered[start:end] - self._first_rows[index]
                rows.index_copy_(0, places[start:end], self._files[index].rows(own))
        return rows
