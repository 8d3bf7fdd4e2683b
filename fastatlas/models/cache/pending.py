"""The shard that is being filled."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas.models.cache.checking import Digests
from fastatlas.models.cache.files import Shard

_MOST_RESERVED = 1 << 28  # bytes for a shard's rows, before they come


class Extent(NamedTuple):
    """How much has been added. It is replaced in one step, so an interrupt cannot leave part of a batch."""

    lengths: dict[str, int]
    n_batches: int = 0
    n_bytes: int = 0
    digests: Digests = Digests()


class Pending:
    """A buffer for each tensor, used again for every shard.

    A list of batches, allocated one by one among the model's temporaries, would fragment the heap.
    """

    def __init__(self, shard_bytes: int) -> None:
        self._reserved = min(shard_bytes, _MOST_RESERVED)
        self._buffers: dict[str, Tensor] = {}
        self.extent = Extent({})

    def add(self, shard: Shard, sequence_lengths: Tensor, digests: Digests) -> None:
        lengths, n_batches, n_bytes, _ = self.extent
        if n_batches:
            n_earlier_tokens = self._buffers["context_starts"][lengths["context_starts"] - 1]
            starts = n_earlier_tokens + sequence_lengths.cumsum(0)
        else:
            starts = torch.nn.functional.pad(sequence_lengths.cumsum(0), (1, 0))
        rows, parts = shard.rows, {"context_starts": starts, **shard._asdict()}
        room, grown = self._reserved // (rows.shape[1] * rows.element_size()), {}
        for name, part in parts.items():
            start, buffer = lengths.get(name, 0), self._buffers.get(name, part[:0].clone())
            grown[name] = end = start + len(part)
            if end > len(buffer):
                earlier, buffer = buffer[:start], part.new_empty(2 * max(end, room), *part.shape[1:])
                buffer[:start] = earlier
            buffer[start:end] = part
            self._buffers[name] = buffer
        self.extent = Extent(grown, n_batches + 1, n_bytes + sum(p.nbytes for p in parts.values()), digests)

    def pop(self) -> dict[str, Tensor]:
        """The shard's tensors, which last until the next `add`."""
        lengths, self.extent = self.extent.lengths, Extent({})
        return {name: self._buffers[name][:length] for name, length in lengths.items()}
