"""The files of a cache, and reading them."""

import bisect
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._folders import as_path, open_tensors

MANIFEST = "cache.json"
HEADER = {"library_name": "fastatlas", "format_version": 1}


class Shard(NamedTuple):
    """Rows, and where each came from: `cache.tokens(sequence)[position]` is its token id."""

    rows: Tensor  # [n, D], in the model's dtype
    token_ids: Tensor  # [n], -1 if the model took no ids
    sequences: Tensor  # [n], numbered over all batches
    positions: Tensor  # [n], the column in the batch's input_ids


class Contents(NamedTuple):
    """What a shard's header says of it."""

    n_rows: int
    dim: int
    dtype: torch.dtype
    n_sequences: int
    n_batches: int
    digest: str  # of the model's inputs, from the first batch to this shard's last


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def read_contents(path: Path) -> Contents:
    with open_tensors(path) as file:
        rows, metadata = file.get_slice("rows"), file.metadata() or {}
        if not {"n_batches", "digest"} <= metadata.keys():
            raise ValueError(f"{path} is no shard of a fastatlas cache")
        n_rows, dim = rows.get_shape()
        n_sequences = file.get_slice("context_starts").get_shape()[0] - 1
        dtype = file.get_tensor("rows").dtype
        return Contents(n_rows, dim, dtype, n_sequences, int(metadata["n_batches"]), metadata["digest"])


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"folder must hold a cache from cache_activations, but there is no {path}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(manifest, dict) or not {*HEADER, "module_name", "n_shards"} <= manifest.keys():
        raise ValueError(f"{path} does not describe a fastatlas cache")
    if manifest["format_version"] != HEADER["format_version"]:
        raise ValueError(
            f"{path} has format_version {manifest['format_version']!r}, and this fastatlas reads "
            f"{HEADER['format_version']}. Upgrade fastatlas to open a newer version."
        )
    return manifest


class ActivationCache:
    """The activations that `cache_activations` left in `folder`. Iterating gives each shard's rows [n, D].

    Attributes:
        folder, module_name: where the rows are, and whose output they were.
        n_rows, dim, dtype, n_sequences: what the cache holds.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = as_path("folder", folder)
        manifest = read_manifest(self.folder)
        if not manifest["n_shards"]:
            raise ValueError(
                f"the cache in {self.folder} is unfinished: call cache_activations again, which resumes it"
            )
        self.module_name: str = manifest["module_name"]
        shards = [read_contents(shard_path(self.folder, index)) for index in range(manifest["n_shards"])]
        self._first_rows = [0, *itertools.accumulate(shard.n_rows for shard in shards)]
        self._first_sequences = [0, *itertools.accumulate(shard.n_sequences for shard in shards)]
        self.n_rows, self.n_sequences = self._first_rows[-1], self._first_sequences[-1]
        self.dim, self.dtype = shards[0].dim, shards[0].dtype

    def __repr__(self) -> str:
        return f"ActivationCache({str(self.folder)!r}: {self.n_rows:,} x {self.dim} of {self.module_name!r})"

    def __iter__(self) -> Iterator[Tensor]:
        return (shard.rows for shard in self.shards())

    def shards(self) -> Iterator[Shard]:
        """The rows in order, with their tokens, one file at a time."""
        for index, (first, end) in enumerate(itertools.pairwise(self._first_rows)):
            if end > first:
                with open_tensors(shard_path(self.folder, index)) as file:
                    shard = Shard(*map(file.get_tensor, Shard._fields))
                yield shard

    def tokens(self, sequence: int) -> Tensor:
        """A sequence's token ids [L], with -1 for padding. Those that `mask` dropped are among them."""
        _checks.count("sequence", sequence)
        if sequence >= self.n_sequences:
            raise IndexError(f"sequence must be in [0, {self.n_sequences}), got {sequence}")
        index = bisect.bisect_right(self._first_sequences, sequence) - 1
        own = int(sequence) - self._first_sequences[index]
        with open_tensors(shard_path(self.folder, index)) as file:
            start, end = file.get_tensor("context_starts")[own : own + 2].tolist()
            tokens: Tensor = file.get_tensor("context")[start:end].clone()
        return tokens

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
                with open_tensors(shard_path(self.folder, index)) as file:
                    own = ordered[start:end] - self._first_rows[index]
                    rows.index_copy_(0, places[start:end], file.get_tensor("rows").index_select(0, own))
        return rows
