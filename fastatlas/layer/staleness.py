"""Noticing that a layer's weights have changed while its overlap matrix W has not.

That happens to a moving average of a model: W is copied with the layer once, and from then on only the
weights are updated.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastatlas.layer.untouched import quick_checksum


class Snapshot(NamedTuple):
    """Checksums of a layer's weights and of its W at one moment."""

    weights: Tensor
    overlaps: Tensor
    layout: list[tuple[torch.dtype, torch.Size]]  # of the weights

    @classmethod
    def of(cls, layer: Any, diagonal: Tensor) -> Self | None:
        """`diagonal` [m] is that of the tracked total. None if the weights cannot be read."""
        # The gate decides W. Under a frozen gate, the encoders show that training has gone on elsewhere.
        watched = [layer.enc_weight, *layer.gate.parameters()]
        weights, overlaps = quick_checksum(watched), quick_checksum([diagonal])
        if weights is None or overlaps is None:
            return None
        return cls(weights, overlaps, [(weight.dtype, weight.shape) for weight in watched])

    def is_outdated_by(self, now: "Snapshot | None") -> Tensor:
        """A bool: whether the weights differ `now`, and W does not."""
        if now is None or now.layout != self.layout:  # as while FSDP lends the layer other tensors
            return torch.tensor(False, device="cpu")
        weights_changed = (now.weights != self.weights.to(now.weights.device)).any()
        overlaps_changed = (now.overlaps != self.overlaps.to(now.overlaps.device)).any()
        return weights_changed & ~overlaps_changed
