"""Checking that a cache holds what this model and these batches would write.

Too many things decide a module's output to list them: weights, buffers, hooks, adapters, the configuration.
So we check the effect. The model runs again on the cache's first and last batches, and must give their rows.
The batches between are not run, so they and their masks must be the same, byte for byte.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fastatlas.models._collect import Activations
from fastatlas.models._following import call_mask
from fastatlas.models.cache.files import ShardFile
from fastatlas.models.cache.labels import Labelled, run_and_label
from fastatlas.models.masks.tokens import after_first_token

ELSEWHERE = "Use another folder, or delete this one."
# How far a row may move, as a share of its length. Less could refuse a cache from another processor or
# thread count, and more would hide small changes to the model.
_LEAST_TOLERANCE = 2e-5


class Digests(NamedTuple):
    """SHA-256 digests of all the batches so far, and of the masks of the current shard's batches."""

    inputs: str = ""
    masks: str = ""

    def after(self, batch: Any, chosen: Tensor | None) -> Self:
        masks = self.masks if chosen is None else _digest(self.masks, chosen.bool())
        return type(self)(_digest(self.inputs, batch), masks)


def _leaves(batch: Any) -> list[Any]:
    return pytree.tree_leaves(sorted(batch.items()) if isinstance(batch, Mapping) else batch)


def _digest(earlier: str, batch: Any) -> str:
    digest = hashlib.sha256(earlier.encode())
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype} {list(leaf.shape)}".encode())
            values = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(values.view(torch.uint8).numpy().data)
        elif isinstance(leaf, str | int | float):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def _digest_covers(batch: Any) -> bool:
    return all(leaf is None or isinstance(leaf, Tensor | str | int | float) for leaf in _leaves(batch))


def check_shards(activations: Activations, files: Sequence[ShardFile], batches: Iterator[Any]) -> Digests:
    """Take from `batches` those that `files` hold, and raise ValueError unless they would give the same rows.

    Returns the digests to go on from.
    """
    checker = _Checker(activations)
    for file in files:
        checker.check(file, batches, is_last=file is files[-1])
    return Digests(checker.digests.inputs)


class _Checker:
    def __init__(self, activations: Activations) -> None:
        self.activations, self.digests = activations, Digests()
        self.n_sequences = 0  # in the shards that have been checked
        self.has_compared_rows = False

    def check(self, file: ShardFile, batches: Iterator[Any], is_last: bool) -> None:
        self.digests = Digests(self.digests.inputs)
        end = self.n_sequences + file.n_sequences
        # The number of the next batch's first sequence. Once a batch has been passed over, it is unknown.
        start: int | None = self.n_sequences
        same_rows = True
        knows_masks = (
            file.mask_digest is not None or not self._has_own_mask
        )  # format 1 kept no digest of them
        for number in range(1, file.n_batches + 1):
            try:
                batch = next(batches)
            except StopIteration:
                raise self._other_batches(file) from None
            ends_cache = is_last and number == file.n_batches
            if self.has_compared_rows and _digest_covers(batch) and knows_masks and not ends_cache:
                self.digests, start = self.digests.after(batch, self._chosen(batch)), None
                continue
            labelled = run_and_label(self.activations, batch)
            self.digests = self.digests.after(batch, labelled.chosen)
            if start is None:
                start = end - len(labelled.lengths)
            same_rows = same_rows and _holds(file, labelled, start)
            start += len(labelled.lengths)
            self.has_compared_rows |= len(labelled.shard.rows) > 0

        if self.digests.inputs != file.digest:
            raise self._other_batches(file)
        if file.mask_digest not in (None, self.digests.masks):
            raise ValueError(f"{file.path.parent} holds a cache that was made with another mask. {ELSEWHERE}")
        if not same_rows:
            raise ValueError(
                f"{file.path.parent} holds other rows than the model now gives for the same batches. "
                "Its weights, buffers, hooks or precision, the mask or channel_dim have changed, or it is "
                f"not deterministic. {ELSEWHERE}"
            )
        self.n_sequences = end

    @property
    def _has_own_mask(self) -> bool:
        """Whether the user wrote the mask. Its flags then need not follow from the batch alone."""
        return self.activations.mask not in (None, after_first_token)

    def _chosen(self, batch: Any) -> Tensor | None:
        mask = self.activations.mask
        if mask is None or not self._has_own_mask:
            return None
        with torch.no_grad():
            return call_mask(mask, *self.activations.arguments(batch))

    def _other_batches(self, file: ShardFile) -> ValueError:
        return ValueError(
            f"batches must begin with those that the cache in {file.path.parent} was made from, in the same "
            f"order, got others or fewer for {file.path.name}. {ELSEWHERE}"
        )


def _holds(file: ShardFile, labelled: Labelled, first_sequence: int) -> bool:
    """Whether the shard holds this batch's rows, in the sequences from `first_sequence` on."""
    new = labelled.shard
    old = file.read_sequences(first_sequence, first_sequence + len(labelled.lengths))
    if (old.rows.shape, old.rows.dtype) != (new.rows.shape, new.rows.dtype):
        return False
    if not (
        torch.equal(old.sequences - first_sequence, new.sequences)
        and torch.equal(old.positions, new.positions)
    ):
        return False
    tolerance = max(2 * torch.finfo(old.rows.dtype).eps, _LEAST_TOLERANCE)
    old_rows, new_rows = old.rows.double(), new.rows.double()
    return bool(((new_rows - old_rows).norm(dim=1) <= tolerance * old_rows.norm(dim=1)).all())
