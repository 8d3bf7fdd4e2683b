"""Telling whether weights are still the random ones that a module started with.

The answer comes from a checksum of the values. Version counters would miss fused optimizers and `.data`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastatlas.layer.unset import ResetIfLeftUnset

_METADATA_KEY = "random_weights_checksum"


def has_values(tensor: Tensor) -> bool:
    """Whether all of this tensor can be read here: it is not sharded, fake or on the meta device."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def quick_checksum(weights: Iterable[Tensor]) -> Tensor | None:
    """One integer for each weight, on the weights' device. It changes if any value is changed or moved.

    The result is None if a weight's values cannot be read here.
    """
    weights = list(weights)
    if not weights or not all(map(has_values, weights)):
        return None
    totals = []
    for weight in weights:
        integers = torch.int16 if weight.element_size() == 2 else torch.int32
        bits = torch.atleast_2d(weight.detach()).flatten(1).contiguous().view(integers)
        # These sums wrap around. Wider ones would need a copy of the weight.
        sums = torch.cat([bits.sum(0, dtype=integers), bits.sum(1, dtype=integers)])
        positions = torch.arange(1, len(sums) + 1, device=sums.device)
        totals.append((sums * positions).sum().to(weights[0].device))
    return torch.stack(totals)


class RandomlyInitialized(ResetIfLeftUnset):
    """A module that knows whether its own parameters have changed since they were drawn at random."""

    _random_checksum: list[int] | None = None

    def _checksum(self) -> list[int] | None:
        found = quick_checksum(self.parameters(recurse=False))
        return None if found is None else found.tolist()

    def _mark_as_random(self) -> None:
        self._random_checksum = self._checksum()

    def _is_still_random(self) -> bool:
        return self._random_checksum is not None and self._random_checksum == self._checksum()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Weights still count as random after a cast, and after `to_empty` from the meta device."""
        weight = next(self.parameters(recurse=False), None)
        was_random = weight is not None and (
            weight.is_meta or (result_dtype(fn, weight) != weight.dtype and self._is_still_random())
        )
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if was_random:
            self._mark_as_random()
        return self

    # The checksum travels in a state dict's metadata, so that the state dict gains no key.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata[_METADATA_KEY] = self._random_checksum

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if any(prefix + name in state_dict for name in self._parameters):
            self._random_checksum = metadata.get(_METADATA_KEY)


def checksums_in(state: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """The checksums that a state dict carries, by the names of their modules."""
    metadata = getattr(state, "_metadata", {})
    return {name: entry[_METADATA_KEY] for name, entry in metadata.items() if entry.get(_METADATA_KEY)}


def with_checksums(state: Mapping[str, Tensor], checksums: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """A state dict that carries `checksums`, as `checksums_in` gave them."""
    result: Any = OrderedDict(state)
    result._metadata = {name: {_METADATA_KEY: value} for name, value in checksums.items()}
    return result  # type: ignore[no-any-return]


def result_dtype(fn: Callable[[Tensor], Tensor], like: Tensor) -> torch.dtype:
    """The dtype that `Module._apply(fn)` would give to a tensor with the dtype and device of `like`."""
    return fn(torch.empty(0, dtype=like.dtype, device=like.device)).dtype
