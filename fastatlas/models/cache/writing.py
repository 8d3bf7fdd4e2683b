"""Running a model once, into a cache."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fastatlas import _checks
from fastatlas._folders import as_path, remove_scratch, staged, write_tensors
from fastatlas._modes import is_sharded
from fastatlas.models._collect import Activations
from fastatlas.models._masks import MaskFunction
from fastatlas.models.cache.labels import Labelled, label
from fastatlas.models.cache.pending import Pending
from fastatlas.models.cache.reading import (
    HEADER,
    MANIFEST,
    ActivationCache,
    read_contents,
    read_manifest,
    shard_path,
)

_WEIGHTS_COMPARED = 64  # of each parameter: enough to tell models apart, without reading gigabytes
_ELSEWHERE = "Use another folder, or delete this one."


def _digest(earlier: str, batch: Any) -> str:
    digest = hashlib.sha256(earlier.encode())
    for leaf in pytree.tree_leaves(sorted(batch.items()) if isinstance(batch, Mapping) else batch):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype} {list(leaf.shape)}".encode())
            values = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(values.view(torch.uint8).numpy().data)
        elif isinstance(leaf, str | int | float):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def _weights_digest(model: nn.Module) -> str:
    weights: list[Any] = [weight for weight in model.parameters() if not weight.is_meta]
    flat = [(weight.to_local() if is_sharded(weight) else weight).detach().flatten() for weight in weights]
    return _digest("", [values[:: max(len(values) // _WEIGHTS_COMPARED, 1)] for values in flat])


class _Writer:
    """Adds batches to the shards that `folder` already has."""

    def __init__(self, folder: Path, settings: dict[str, str], shard_bytes: int) -> None:
        self.folder, self.settings, self.shard_bytes = folder, settings, shard_bytes
        self.is_new = not (folder / MANIFEST).exists()
        found = set(folder.glob("shard-*.safetensors"))
        if self.is_new and found:
            raise FileExistsError(f"{folder} holds shards but no {MANIFEST}. {_ELSEWHERE}")
        saved = settings if self.is_new else read_manifest(folder)
        for name, value in settings.items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{folder} holds a cache with {name} {saved.get(name)!r}, got {value!r}. {_ELSEWHERE}"
                )
        numbered = (shard_path(folder, index) for index in itertools.count())
        paths = list(itertools.takewhile(found.__contains__, numbered))
        self.shards = [read_contents(path) for path in paths]
        # What follows a lost shard is written again, and perhaps cut at other batches.
        self.stale = {path for path in found - set(paths) if path.stem.removeprefix("shard-").isdigit()}
        self.n_sequences = sum(shard.n_sequences for shard in self.shards)
        self.form = (self.shards[0].dim, self.shards[0].dtype) if self.shards else None
        self.pending, self.digest = Pending(shard_bytes), ""

    def skip_finished(self, batches: Iterator[Any]) -> None:
        for index, shard in enumerate(self.shards):
            self.digest = functools.reduce(_digest, itertools.islice(batches, shard.n_batches), self.digest)
            if self.digest != shard.digest:
                raise ValueError(
                    f"batches must begin with those that the cache in {self.folder} was made from, in the "
                    f"same order, got others or fewer for its shard {index}. {_ELSEWHERE}"
                )

    def add(self, batch: Any, labelled: Labelled) -> None:
        rows = labelled.shard.rows
        self.form = self.form or (rows.shape[1], rows.dtype)
        if (rows.shape[1], rows.dtype) != self.form:
            raise ValueError(
                f"the activations must have D = {self.form[0]} and dtype {self.form[1]} in every batch, "
                f"got {rows.shape[1]} and {rows.dtype}"
            )
        if len(rows) and not all(end.isfinite() for end in rows.aminmax()):
            row = int((~rows.isfinite()).any(1).nonzero()[0])
            raise ValueError(
                f"the activations must be finite, got NaN or infinity in sequence "
                f"{labelled.shard.sequences[row]} at position {labelled.shard.positions[row]}"
            )
        self.digest = _digest(self.digest, batch)
        self.pending.add(labelled, self.digest)
        self.n_sequences += len(labelled.context)
        if self.pending.extent.n_bytes >= self.shard_bytes:
            self.flush()

    def flush(self) -> None:
        extent = self.pending.extent
        if not extent.n_batches:
            return
        tensors = self.pending.pop()
        path = shard_path(self.folder, len(self.shards))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if self.is_new or self.stale:
                self.write_manifest(None)
            while self.stale:
                self.stale.pop().unlink()
            with staged(self.folder) as stage:
                metadata = {"n_batches": str(extent.n_batches), "digest": extent.digest}
                write_tensors(stage / path.name, tensors, metadata)
        except OSError as error:
            raise OSError(
                f"could not write {path} ({error}). The earlier shards are intact, and the same call resumes."
            ) from error
        self.shards.append(read_contents(path))

    def write_manifest(self, n_shards: int | None) -> None:
        text = json.dumps({**HEADER, **self.settings, "n_shards": n_shards}, indent=2) + "\n"
        if (
            self.is_new or read_manifest(self.folder)["n_shards"] != n_shards
        ):  # a finished one may be read-only
            with staged(self.folder) as stage:
                (stage / MANIFEST).write_text(text, encoding="utf-8")
        self.is_new = False


def cache_activations(
    model: nn.Module,
    module_name: str,
    batches: Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    mask: MaskFunction | None = None,
    shard_bytes: int = 1 << 26,
) -> ActivationCache:
    """Run the model once, and keep one submodule's output with each row's token id, sequence and position.

    Called again, it passes over the batches that `folder` already holds without running the model, and adds
    the rest. Those batches, the weights, the module and the mask's name must be the same as before.

    Args:
        model, module_name, batches, mask: as for `collect`. `batches` may be a generator.
        folder: where the shards go.
        shard_bytes: a shard ends with the batch that takes it past this size. A kill loses at most one.
    """
    activations = Activations(model, module_name, batches, mask)
    _checks.positive_int("shard_bytes", shard_bytes)
    mask_name = getattr(mask, "__name__", type(mask).__name__) if mask is not None else "None"
    settings = {"module_name": module_name, "mask": mask_name, "weights": _weights_digest(model)}
    writer, remaining = _Writer(as_path("folder", folder), settings, shard_bytes), iter(batches)
    sequence_first = any(level.sequence_first for level in activations.calls.levels)
    writer.skip_finished(remaining)
    remove_scratch(writer.folder)
    try:
        for batch in remaining:
            take = functools.partial(label, first_sequence=writer.n_sequences, sequence_first=sequence_first)
            writer.add(batch, activations.run(batch, take))
    finally:
        writer.flush()
    if not any(shard.n_rows for shard in writer.shards):
        raise ValueError("batches must give at least one row that counts, got none")
    writer.write_manifest(len(writer.shards))
    return ActivationCache(writer.folder)
