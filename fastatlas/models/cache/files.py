"""The files of a cache, and the fields of each format.

`cache.json`:
    library_name, format_version
    module_name
    n_shards: null until the cache is finished
    identity: a random name, which each shard repeats (since format 2)
    n_format_1_shards: how many of the first shards were written in format 1 (since format 2)

`shard-NNNNNN.safetensors` holds whole batches. Its tensors:
    rows, token_ids, sequences, positions: as in `Shard`
    context_starts [n_sequences + 1]: the running sum of the sequences' lengths
    context: every token of those sequences, with -1 for padding (only in format 1)
    row_checksums [n]: a CRC-32 of each row, to check a few rows without the rest (since format 2)
Its metadata:
    n_batches
    digest: a SHA-256 of the model's inputs, from the cache's first batch to this shard's last
    mask_digest: a SHA-256 of what the user's mask returned for this shard's batches (since format 2)
    place: the cache's identity and the shard's number (since format 2)
    sha256: of all the above but the rows (since format 2)
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas._folders import checksum, open_tensors, staged, write_tensors

MANIFEST = "cache.json"
_FORMAT_VERSION = 2
_LABELS = ("token_ids", "sequences", "positions", "context_starts")


class Shard(NamedTuple):
    """Rows, and where each came from: `cache.tokens(sequence)[position]` is its token id."""

    rows: Tensor  # [n, D], in the model's dtype
    token_ids: Tensor  # [n], -1 for a row that has no token id
    sequences: Tensor  # [n], numbered over all batches
    positions: Tensor  # [n], the row's place along its sequence, padding included


class Manifest(NamedTuple):
    """What `cache.json` says."""

    module_name: str
    n_shards: int | None
    identity: str
    n_format_1_shards: int = 0


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"folder must hold a cache from cache_activations, but there is no {path}")
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(fields, dict) or not {"library_name", "format_version"} <= fields.keys():
        raise ValueError(f"{path} does not describe a fastatlas cache")
    if fields["format_version"] == 1:
        fields |= {"identity": "", "n_format_1_shards": len(shard_paths(folder))}
    elif fields["format_version"] != _FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {fields['format_version']!r}, and this fastatlas reads up to "
            f"{_FORMAT_VERSION}. Upgrade fastatlas to open a newer version."
        )
    if missing := [name for name in Manifest._fields if name not in fields]:
        raise ValueError(f"{path} lacks {missing}")
    return Manifest(*(fields[name] for name in Manifest._fields))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"library_name": "fastatlas", "format_version": _FORMAT_VERSION, **manifest._asdict()}
    with staged(folder) as stage:
        (stage / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def shard_paths(folder: Path) -> set[Path]:
    """The files in `folder` that are named like shards."""
    return {path for path in folder.glob("shard-*.safetensors") if path.stem.removeprefix("shard-").isdigit()}


def write_shard(
    folder: Path, manifest: Manifest, index: int, tensors: Mapping[str, Tensor], fields: Mapping[str, str]
) -> None:
    """`fields` are n_batches, digest and mask_digest."""
    place = _place(manifest, index)
    tensors = {**tensors, "row_checksums": _row_checksums(tensors["rows"], place)}
    metadata = {**fields, "place": place}
    metadata["sha256"] = _seal({name: tensors[name] for name in _LABELS}, metadata)
    with staged(folder) as stage:
        write_tensors(stage / shard_path(folder, index).name, tensors, metadata)


def _place(manifest: Manifest, index: int) -> str:
    return f"{manifest.identity}/{index}"


def _row_checksums(rows: Tensor, place: str) -> Tensor:
    """They start from the shard's `place`, so another shard's rows don't pass with their own checksums."""
    start = zlib.crc32(place.encode())
    row_bytes = rows.contiguous().view(torch.uint8).numpy()
    return torch.tensor([zlib.crc32(row, start) for row in row_bytes], dtype=torch.int64, device="cpu")


def _seal(labels: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    text = json.dumps({name: value for name, value in metadata.items() if name != "sha256"}, sort_keys=True)
    return checksum({**labels, "metadata": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})


class ShardFile:
    """One shard on disk. Whatever is read from it is checked, unless it is in format 1.

    Attributes:
        n_rows, dim, dtype, n_sequences, n_batches: what it holds.
        digest, mask_digest: of its batches. A shard in format 1 has None for the second.
    """

    def __init__(self, folder: Path, manifest: Manifest, index: int) -> None:
        self.path = shard_path(folder, index)
        self._place = None if index < manifest.n_format_1_shards else _place(manifest, index)
        with open_tensors(self.path) as file:
            self._metadata: dict[str, str] = file.metadata() or {}
            if not {"n_batches", "digest"} <= self._metadata.keys():
                raise ValueError(f"{self.path} is no shard of a fastatlas cache")
            if self._metadata.get("place") != self._place:
                raise self._damage("belongs to another cache, or to another place in this one")
            self.n_rows, self.dim = file.get_slice("rows").get_shape()
            self.dtype: torch.dtype = file.get_tensor("rows").dtype
            self.n_sequences: int = file.get_slice("context_starts").get_shape()[0] - 1
        self.n_batches, self.digest = int(self._metadata["n_batches"]), self._metadata["digest"]
        self.mask_digest = self._metadata.get("mask_digest")

    def _damage(self, problem: str) -> ValueError:
        return ValueError(f"{self.path} {problem}. Delete it, and call cache_activations to write it again.")

    def read(self) -> Shard:
        origins = self.origins()
        return Shard(self.rows(), *origins)

    def origins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' token ids, sequences and positions."""
        with open_tensors(self.path) as file:
            labels = self._labels(file)
        return labels["token_ids"], labels["sequences"], labels["positions"]

    def read_sequences(self, start: int, end: int) -> Shard:
        """The part that belongs to the cache's sequences from `start` up to `end`."""
        with open_tensors(self.path) as file:
            labels = self._labels(file)
        indices = ((labels["sequences"] >= start) & (labels["sequences"] < end)).nonzero()[:, 0]
        return Shard(self.rows(indices), *(labels[name][indices] for name in Shard._fields[1:]))

    def rows(self, indices: Tensor | None = None) -> Tensor:
        """The rows at `indices` [n], or all of them."""
        with open_tensors(self.path) as file:
            rows: Tensor = file.get_tensor("rows")
            rows = rows if indices is None else rows.index_select(0, indices)
            if self._place is not None:
                saved = file.get_tensor("row_checksums")
                if not torch.equal(
                    _row_checksums(rows, self._place), saved if indices is None else saved[indices]
                ):
                    raise self._damage("is damaged: its rows do not match their checksums")
        return rows

    def tokens(self, own_sequence: int, sequence: int) -> Tensor:
        """The ids [L] of the cache's `sequence`, which is this shard's `own_sequence`."""
        with open_tensors(self.path) as file:
            labels = self._labels(file)
            start, end = labels["context_starts"][own_sequence : own_sequence + 2].tolist()
            if self._place is None:
                stored: Tensor = file.get_tensor("context")[start:end].clone()
                return stored
        is_own = labels["sequences"] == sequence
        tokens = torch.full((end - start,), -1, device="cpu")
        return tokens.index_copy_(0, labels["positions"][is_own], labels["token_ids"][is_own])

    def _labels(self, file: Any) -> dict[str, Tensor]:
        labels = {name: file.get_tensor(name) for name in _LABELS}
        if self._place is not None and _seal(labels, self._metadata) != self._metadata.get("sha256"):
            raise self._damage("is damaged: its tokens do not match their checksum")
        return labels
