"""Buffers that follow their module between devices but never into a 16-bit dtype."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class FullPrecisionBuffers(nn.Module):
    """A module whose own buffers stay float32 (or float64) when the model is cast to 16 bits."""

    def register_full_precision(self, name: str, shape: tuple[int, ...], like: Tensor) -> None:
        self.register_buffer(
            name, like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, after in self.named_buffers(recurse=False):
            if after.element_size() < 4:
                setattr(self, name, before[name].to(after.device, torch.float32))
        return self
