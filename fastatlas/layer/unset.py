"""Giving values to a module that transformers' `from_pretrained` leaves unset.

That loader builds a model on the meta device. It assigns unset memory to each tensor that the checkpoint
lacks, and then draws values only for the kinds of module that it knows. It marks each tensor that it loads,
and at the end each module, with the attribute below. Unset memory can hold anything, even an earlier layer's
valid frame, so only those marks tell it from loaded values.
"""

from typing import Any

from torch import Tensor, nn

_MARK = "_is_hf_initialized"


class ResetIfLeftUnset(nn.Module):
    """A module that comes out of that loader as a new one, if the checkpoint lacked any of its tensors."""

    _may_be_unset = False  # whether a meta tensor was replaced by one with no mark

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            old = getattr(self, name, None)
            if isinstance(old, Tensor) and old.is_meta and not value.is_meta and not hasattr(value, _MARK):
                self._may_be_unset = True
        super().__setattr__(name, value)
        if name == _MARK and self._may_be_unset:
            self._may_be_unset = False
            self.reset_parameters()

    def _load_from_state_dict(self, *args: Any) -> None:
        """With `assign=True` this replaces meta tensors too, but by real values."""
        super()._load_from_state_dict(*args)
        self._may_be_unset = False
