"""Which token, sequence and position each of a module's rows belongs to."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas.models._masks import CallMasks
from fastatlas.models.cache.reading import Shard


class Labelled(NamedTuple):
    """One batch, on the CPU."""

    shard: Shard
    context: Tensor  # [B, L]: all its token ids, with -1 for padding


def label(activations: Tensor, masks: CallMasks, first_sequence: int, sequence_first: bool) -> Labelled:
    """`activations` are [B, ..., D]; or [L, B, D] if `sequence_first`; or [B * L, D] for ids [B, L]."""
    shape, ids = activations.shape[:-1], masks.token_ids
    sequence_first = sequence_first and len(shape) == 2
    if ids is not None and ids.ndim == 2 and shape == (ids.numel(),):
        shape = ids.shape

    def by_sequence(values: Tensor, *width: int) -> Tensor:
        values = values.cpu().reshape(shape[:1].numel(), shape[1:].numel(), *width)
        return values.transpose(0, 1) if sequence_first else values

    def flags(masks: CallMasks) -> Tensor:
        counted = masks.for_rows(activations)
        return by_sequence(torch.ones(shape, dtype=torch.bool) if counted is None else counted)

    kept = flags(masks)
    context = torch.full(kept.shape, -1, device="cpu")
    if ids is not None and (ids.shape == shape or ids.shape == kept.shape):
        context.copy_(by_sequence(ids) if ids.shape == shape else ids)
        with contextlib.suppress(ValueError):  # then the caller's mask decides alone
            context[~flags(masks._replace(tokens=None))] = -1
    sequences, positions = kept.nonzero().unbind(1)
    rows = by_sequence(activations, activations.shape[-1])[sequences, positions]
    return Labelled(Shard(rows, context[kept], sequences + first_sequence, positions), context)
