"""Running a model once, into a cache."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from torch import nn

from fastatlas import _checks
from fastatlas._folders import as_path, remove_scratch
from fastatlas.models._collect import Activations
from fastatlas.models.cache import files
from fastatlas.models.cache.checking import ELSEWHERE, Digests, check_shards
from fastatlas.models.cache.files import MANIFEST, Manifest, ShardFile
from fastatlas.models.cache.labels import Labelled, run_and_label
from fastatlas.models.cache.pending import Pending
from fastatlas.models.cache.reading import ActivationCache
from fastatlas.models.masks.rows import MaskFunction

_LOCK = ".writer.lock"


class _Writer:
    """Adds batches to the shards that `folder` already has.

    Attributes:
        shards: the folder's shards, up to the first that is missing.
        digests: of the batches that have been added.
    """

    def __init__(self, folder: Path, module_name: str, shard_bytes: int) -> None:
        self.folder, self.shard_bytes = folder, shard_bytes
        self.saved_manifest, self.saved_paths = self._look_at_folder()
        if self.saved_manifest is None and self.saved_paths:
            raise FileExistsError(f"{folder} holds shards but no {MANIFEST}. {ELSEWHERE}")
        manifest = self.saved_manifest or Manifest(module_name, None, "")
        if manifest.module_name != module_name:
            raise ValueError(
                f"{folder} holds a cache with module_name {manifest.module_name!r}, got {module_name!r}. "
                f"{ELSEWHERE}"
            )
        numbered = (files.shard_path(folder, index) for index in itertools.count())
        paths = list(itertools.takewhile(self.saved_paths.__contains__, numbered))
        self.shards = [ShardFile(folder, manifest, index) for index in range(len(paths))]
        # What follows a lost shard is written again, and perhaps cut at other batches.
        self.stale = self.saved_paths - set(paths)
        self.manifest = manifest._replace(
            identity=manifest.identity or uuid.uuid4().hex,
            n_format_1_shards=min(manifest.n_format_1_shards, len(paths)),
        )
        self.n_sequences = sum(shard.n_sequences for shard in self.shards)
        self.dim_and_dtype = (self.shards[0].dim, self.shards[0].dtype) if self.shards else None
        self.pending, self.digests = Pending(shard_bytes), Digests()

    @property
    def is_finished(self) -> bool:
        return self.manifest.n_shards == len(self.shards)

    def _look_at_folder(self) -> tuple[Manifest | None, set[Path]]:
        manifest = files.read_manifest(self.folder) if (self.folder / MANIFEST).exists() else None
        return manifest, files.shard_paths(self.folder)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keep other writers out. The system releases the lock if this process dies."""
        busy = RuntimeError(
            f"Another call of cache_activations is writing to {self.folder}. Wait for it to end, or give "
            "each process a folder of its own."
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise busy from None
        with lock:
            if self._look_at_folder() != (self.saved_manifest, self.saved_paths):
                raise busy  # it wrote while we were checking the shards
            remove_scratch(self.folder)
            yield

    def add(self, batch: Any, labelled: Labelled) -> None:
        shard = labelled.shard._replace(sequences=labelled.shard.sequences + self.n_sequences)
        rows = shard.rows
        self.dim_and_dtype = self.dim_and_dtype or (rows.shape[1], rows.dtype)
        if (rows.shape[1], rows.dtype) != self.dim_and_dtype:
            dim, dtype = self.dim_and_dtype
            raise ValueError(
                f"the activations must have D = {dim} and dtype {dtype} in every batch, "
                f"got {rows.shape[1]} and {rows.dtype}"
            )
        if len(rows) and not all(end.isfinite() for end in rows.aminmax()):
            row = int((~rows.isfinite()).any(1).nonzero()[0])
            raise ValueError(
                f"the activations must be finite, got NaN or infinity in sequence "
                f"{shard.sequences[row]} at position {shard.positions[row]}"
            )
        self.digests = self.digests.after(batch, labelled.chosen)
        self.pending.add(shard, labelled.lengths, self.digests)
        self.n_sequences += len(labelled.lengths)
        if self.pending.extent.n_bytes >= self.shard_bytes:
            self.flush()

    def flush(self) -> None:
        """Write the pending batches as a shard."""
        extent, index = self.pending.extent, len(self.shards)
        if not extent.n_batches:
            return
        tensors = self.pending.pop()
        fields = {
            "n_batches": str(extent.n_batches),
            "digest": extent.digests.inputs,
            "mask_digest": extent.digests.masks,
        }
        try:
            # A cache that grows stays open to readers. One that has lost a shard does not.
            keeps_its_shards = (self.manifest.n_shards or 0) <= index and not self.stale
            self.save_manifest(self.manifest.n_shards if keeps_its_shards else None)
            while self.stale:
                self.stale.pop().unlink()
            files.write_shard(self.folder, self.manifest, index, tensors, fields)
        except OSError as error:
            raise OSError(
                f"could not write {files.shard_path(self.folder, index)} ({error}). The earlier shards are "
                "intact, and the same call resumes."
            ) from error
        self.shards.append(ShardFile(self.folder, self.manifest, index))
        self.digests = Digests(self.digests.inputs)

    def save_manifest(self, n_shards: int | None) -> None:
        self.manifest = self.manifest._replace(n_shards=n_shards)
        if self.manifest != self.saved_manifest:
            files.write_manifest(self.folder, self.manifest)
            self.saved_manifest = self.manifest


def cache_activations(
    model: nn.Module,
    module_name: str,
    batches: Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    mask: MaskFunction | None = None,
    channel_dim: int | None = None,
    shard_bytes: int = 1 << 26,
) -> ActivationCache:
    """Run a model once, and keep one module's output on disk. Padding is left out.

    Each row is stored with its token id, its sequence and its position. The rows go into safetensors files
    called shards.

    The same call again skips the batches that the folder holds, and adds any that follow. First it checks
    that the batches and the mask are the same as before. It also runs the first and the last stored batch,
    and compares their rows. So it notices any change to the model that shows in those two batches.

    Args:
        model: any `nn.Module`.
        module_name: a name from `model.named_modules()`. The first tensor of that module's output is used, on
            every call of the module and before its forward hooks.
        batches: an iterable of the model's inputs. A dict is passed as keywords, and a tuple or a list as
            arguments. Their tensors are moved to the model's device.
        folder: where to write. Give each process a folder of its own.
        mask: a function that chooses the rows, such as `after_first_token`. It is called with the model's
            arguments, and returns a flag for each token `[B, L]` or for each row, true for those that count.
            The other rows and their token ids are not stored. The stored rows may still depend on those
            tokens, so share a cache only as you would share its text.
        channel_dim: the dimension of the output along which a row lies. Give 1 for a convolutional map
            `[B, C, H, W]`, which then has a row of C numbers for each position. By default it is the last
            dimension, and such a map is refused. -1 takes the last dimension with no check.
        shard_bytes: a shard ends with the batch that brings it to this size, by default 64 MiB. A killed
            process loses at most one shard.

    Returns:
        The finished `ActivationCache`.

    Raises:
        ValueError: if the folder holds the rows of another model, module, mask or batches. The folder is then
            unchanged. Also if a row that counts holds NaN or infinity, and in the cases that `collect` lists.
        RuntimeError: if another call is writing to the folder.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 8), torch.nn.Linear(8, 1))
        >>> batches = torch.randint(100, (6, 5)).split(2)  # 6 sequences of 5 tokens, in 3 batches
        >>> cache = fastatlas.cache_activations(model, "0", batches, "activations")
        >>> cache.n_rows, cache.dim
        (30, 8)
    """
    activations = Activations(model, module_name, batches, mask, channel_dim)
    _checks.positive_int("shard_bytes", shard_bytes)
    writer, remaining = _Writer(as_path("folder", folder), module_name, shard_bytes), iter(batches)
    writer.digests = check_shards(activations, writer.shards, remaining)
    upcoming = list(itertools.islice(remaining, 1))
    if not upcoming and writer.is_finished:
        return ActivationCache(writer.folder)  # with no lock, since the folder may be read-only

    with writer.alone():
        try:
            for batch in itertools.chain(upcoming, remaining):
                writer.add(batch, run_and_label(activations, batch))
        finally:
            writer.flush()
        if not any(shard.n_rows for shard in writer.shards):
            raise ValueError("batches must give at least one row that counts, got none")
        writer.save_manifest(len(writer.shards))
    return ActivationCache(writer.folder)
