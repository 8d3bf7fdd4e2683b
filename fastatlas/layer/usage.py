"""How long each chart, or each feature, has gone unused in training. `revive` judges by it."""

import torch
from torch import Tensor

from fastatlas.ops._usage import COUNT_IDLE_ROWS, IdleCall


class Usage:
    """Counts of training rows for `size` charts or features. A weight above `threshold` is a use.

    The counts are not buffers, since each rank has its own, and a state dict does not hold them.

    Attributes:
        counts: [size + 1]. For each, the rows since it was last used; and then the count of all rows.
        was_loaded: whether the weights came from elsewhere, so that they may have been trained unseen.
    """

    def __init__(self, size: int, threshold: float, was_loaded: bool = False) -> None:
        self.threshold = threshold
        self.was_loaded = was_loaded
        with torch.inference_mode(False):
            self.counts = torch.zeros(size + 1, dtype=torch.int64, device="cpu")

    def add(self, weights: Tensor, indices: Tensor | None, mask: Tensor | None) -> None:
        """Count a batch: `weights` [..., size], or [..., k] on `indices` [..., k]."""
        if weights.is_meta:
            return
        counts = self.counts
        if counts.device != weights.device:  # FSDP moves a model's parameters and buffers, and nothing else
            counts = self.counts = counts.to(weights.device)
        COUNT_IDLE_ROWS(IdleCall(counts, weights.detach(), indices, mask, self.threshold))

    def move(self, device: torch.device) -> None:
        if device.type != "meta":
            self.counts = self.counts.to(device)

    def reset(self, was_loaded: bool = False) -> None:
        self.was_loaded = was_loaded
        with torch.inference_mode(self.counts.is_inference()):
            self.counts.zero_()

    def restart(self, indices: Tensor) -> None:
        """Count those at `indices` [n] as just used."""
        with torch.inference_mode(self.counts.is_inference()):
            self.counts[indices.to(self.counts.device)] = 0
