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
    """The activations that `cache_activations` left in a folder. `train`, `fit` and `describe` take one.

    The rows lie in files called shards. Iterating over the cache gives each shard's rows `[n, D]`, in order.

    Whatever is read is compared with its checksum, and a damaged shard raises `ValueError`. Delete that file
    and call `cache_activations` again, which writes it and the later shards anew.

    Args:
        folder: the folder of a finished cache.

    Attributes:
        folder: that folder, as a `Path`.
        module_name: the name of the module whose output the rows are.
        n_rows: the number of rows.
        dim: D, the width of a row.
        dtype: the rows' dtype, which is that of the module's output.
        n_sequences: the number of sequences, over all batches.

    Raises:
        ValueError: if the cache is unfinished. Calling `cache_activations` again finishes it.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 8))
        >>> input_ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
        >>> cache = fastatlas.cache_activations(model, "0", [input_ids], "activations")
        >>> reopened = fastatlas.ActivationCache("activations")
        >>> reopened.n_rows, reopened.dim, reopened.n_sequences
        (6, 8, 2)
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
        """Read the rows in order, one file at a time, with the token that each came from.

        A row's sequence is numbered over all batches. Its position is its column in `input_ids`, padding
        included. In a convolutional map, each image is a sequence, and its positions are counted row by row.

        Returns:
            An iterator of named tuples. Each has the `rows` `[n, D]`, and their `token_ids`, `sequences` and
                `positions`, all `[n]`. A row with no token has the id -1.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 8))
            >>> input_ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
            >>> cache = fastatlas.cache_activations(model, "0", [input_ids], "activations")
            >>> for shard in cache.shards():
            ...     print(shard.token_ids.tolist(), shard.sequences.tolist(), shard.positions.tolist())
            [5, 6, 7, 8, 9, 10] [0, 0, 0, 1, 1, 1] [0, 1, 2, 0, 1, 2]
        """
        return (file.read() for file in self._files if file.n_rows)

    def tokens(self, sequence: int) -> Tensor:
        """Read the token ids of one sequence.

        Args:
            sequence: its number, counted over all batches.

        Returns:
            The ids `[L]`, with -1 for padding and for the tokens that `mask` left out. A cache from release
                0.1.0 stored the tokens that `mask` left out, and gives them here.

        Raises:
            IndexError: if the cache has no such sequence.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 8))
            >>> input_ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
            >>> cache = fastatlas.cache_activations(model, "0", [input_ids], "activations")
            >>> cache.tokens(1).tolist()
            [8, 9, 10]
        """
        _checks.count("sequence", sequence)
        if sequence >= self.n_sequences:
            raise IndexError(f"sequence must be in [0, {self.n_sequences}), got {sequence}")
        index = bisect.bisect_right(self._first_sequences, sequence) - 1
        own_sequence = int(sequence) - self._first_sequences[index]
        return self._files[index].tokens(own_sequence, int(sequence))

    def _origins(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each shard's token ids, sequences and positions, without reading its rows."""
        return (file.origins() for file in self._files if file.n_rows)

    def take(self, indices: Tensor) -> Tensor:
        """Read some rows, without reading the others.

        Args:
            indices: the rows' numbers, as a tensor `[n]` of int64 or int32. They may come in any order.

        Returns:
            The rows `[n, D]` in that order, on the CPU.

        Raises:
            IndexError: if an index is negative, or not below `n_rows`.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 8))
            >>> input_ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
            >>> cache = fastatlas.cache_activations(model, "0", [input_ids], "activations")
            >>> rows = cache.take(torch.tensor([4, 0]))
            >>> torch.equal(rows, model(torch.tensor([9, 5])))
            True
        """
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
