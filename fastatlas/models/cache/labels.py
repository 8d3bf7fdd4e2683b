"""Running one batch, and saying which token, sequence and position each of its rows belongs to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas.models._collect import Activations
from fastatlas.models._following import Visit
from fastatlas.models.cache.files import Shard
from fastatlas.models.masks.layouts import FLAT, POOLED, Layout


class Labelled(NamedTuple):
    """One batch, on the CPU. Its sequences are numbered from 0."""

    shard: Shard
    lengths: Tensor  # [n_sequences], padding included
    chosen: Tensor | None  # what the user's mask returned


def run_and_label(activations: Activations, batch: Any) -> Labelled:
    """If the module runs several times, each of its calls adds the batch's sequences again."""
    calls = activations.run(batch, _label, token_ids=True)
    if len(calls) == 1:
        return calls[0]
    shards, n_sequences = [], 0
    for call in calls:
        shards.append(call.shard._replace(sequences=call.shard.sequences + n_sequences))
        n_sequences += len(call.lengths)
    joined = Shard(*(torch.cat(parts) for parts in zip(*shards, strict=True)))
    return Labelled(joined, torch.cat([call.lengths for call in calls]), calls[0].chosen)


def _label(activations: Tensor, visit: Visit) -> Labelled:
    found = visit.rows(activations)
    counted, tokens, layout = found.counted, found.tokens, found.layout
    shape = activations.shape[:-1]
    ids = None
    if tokens is not None and layout != POOLED:
        shape, ids = torch.Size(tokens.shape), tokens.ids
    elif visit.context.call.length_first and len(shape) == 2:
        shape, layout = torch.Size(shape[::-1]), Layout(1, 0)
    n_sequences, length = shape[:1].numel(), shape[1:].numel()
    rows_per_token = activations.shape[:-1].numel() // max(shape.numel(), 1)

    def by_token(values: Tensor, *width: int) -> Tensor:
        if layout is not None and layout != FLAT and layout.length_axis is not None:
            values = values.movedim((layout.batch_axis, layout.length_axis), (0, 1))
        return values.cpu().reshape(n_sequences, length, rows_per_token, *width)

    if counted is None:
        counted = torch.ones(activations.shape[:-1], dtype=torch.bool, device="cpu")
    sequences, positions, copies = by_token(counted).nonzero().unbind(1)
    rows = by_token(activations, activations.shape[-1])[sequences, positions, copies]
    if ids is None:
        token_ids = torch.full_like(sequences, -1)
    else:
        token_ids = ids.cpu().long().reshape(n_sequences, length)[sequences, positions]
    lengths = torch.full((n_sequences,), length, device="cpu")
    return Labelled(Shard(rows, token_ids, sequences, positions), lengths, visit.context.chosen)
