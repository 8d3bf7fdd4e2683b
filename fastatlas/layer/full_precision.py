"""Buffers that follow their module between devices but never into a 16-bit dtype."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastatlas._torch import is_sharded
from fastatlas.layer.ranks import shard_first_ranks_weights


def refuse_rounded(name: str, dtype: torch.dtype) -> None:
    raise TypeError(
        f"{name} must be at least float32, got {dtype}: something rounded it behind the layer's back, as "
        "accelerate's dtype= and FSDP's buffer_dtype do. Load it unrounded, and then cast with .to(dtype)."
    )


class FullPrecisionBuffers(nn.Module):
    """A module whose own buffers stay float32 (or float64) when the model is cast to 16 bits."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) and is_sharded(value):
            self._on_sharding(name, value)
        super().__setattr__(name, value)

    def _on_sharding(self, name: str, shard: nn.Parameter) -> None:
        """`fully_shard` replaces a parameter on all ranks at once. The first time, make the ranks agree."""
        seen = vars(self).setdefault("_sharded", set())
        if name in seen:
            return
        seen.add(name)
        whole = self._parameters.get(name)
        if whole is not None and not is_sharded(whole):
            shard_first_ranks_weights(whole, shard, self.buffers(recurse=False))

    def _register_full_precision(self, name: str, shape: tuple[int, ...], like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.register_buffer(name, like.new_empty(shape, dtype=dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, after in self.named_buffers(recurse=False):
            if after.element_size() < 4:
                setattr(self, name, before[name].to(after.device, torch.float32))
        return self
