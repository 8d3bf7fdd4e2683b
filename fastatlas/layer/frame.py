"""The frame: the shift and scale between the data's units and those that the gate and the charts work in."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fastatlas._modes import constant_when_compiled
from fastatlas._precision import autocast_dtype, without_autocast
from fastatlas.layer import rounding
from fastatlas.layer.state import FullPrecisionBuffers, refuse_rounded
from fastatlas.layer.untouched import has_values


class Framed(FullPrecisionBuffers):
    """A module with a frame. Until `initialize` sets it, the frame is the identity."""

    # The charts see (x - shift) / scale, and the gate (x - centre) / scale.
    shift: Tensor
    centre: Tensor
    scale: Tensor
    # Chart i's weights act on (row - row_origin[i]) and (code - code_origin[i]). The charts stay affine, but
    # a step on a weight no longer moves the chart's whole output, which keeps Adam well conditioned.
    row_origin: Tensor
    code_origin: Tensor

    # What is known of the frame's values, so that a training step need not wait for the device.
    _may_be_identity = True  # False once this module has set or loaded a frame
    _found_identity: bool | None = None  # None until a training step has looked
    _blurring_dtypes: tuple[torch.dtype, ...] = ()  # the 16-bit dtypes that are too coarse for these charts

    def _register_frame(self, enc_weight: Tensor) -> None:
        n_charts, chart_dim, dim = enc_weight.shape
        shapes = {
            "shift": (dim,),
            "centre": (dim,),
            "scale": (),
            "row_origin": (n_charts, dim),
            "code_origin": (n_charts, chart_dim),
        }
        for name, shape in shapes.items():
            self.register_full_precision(name, shape, enc_weight)

    def _reset_frame(self) -> None:
        for origin in (self.shift, self.centre, self.row_origin, self.code_origin):
            origin.zero_()
        self.scale.fill_(1)
        self._may_be_identity, self._found_identity, self._blurring_dtypes = True, None, ()

    def _note_new_frame(self) -> None:
        """Call this after writing the frame. It waits for the device."""
        self._may_be_identity, self._found_identity = not self.initialized, None
        self._blurring_dtypes = self._find_blurring_dtypes()

    def _find_blurring_dtypes(self) -> tuple[torch.dtype, ...]:
        if not self.initialized:
            return ()
        return rounding.blurring_dtypes(self.row_origin, self.code_origin, -self.shift / self.scale)

    @property
    def initialized(self) -> bool:
        """Whether `initialize` has set this layer's frame, here or before it was saved."""
        frame = list(self.buffers(recurse=False))
        if not all(map(has_values, frame)) or self._is_identity():
            return False
        # Some loaders leave unset memory in layers that a checkpoint lacks. It is seldom a valid frame.
        return bool(
            all(buffer.isfinite().all() for buffer in frame)
            and self.scale >= torch.finfo(self.scale.dtype).tiny ** 0.75
            and (self.code_origin >= 0).all()
        )

    @constant_when_compiled
    def _is_identity(self) -> bool:
        """This waits for the device."""
        return float(self.scale) == 1 and not self.shift.any()

    @constant_when_compiled
    def _trains_in_identity_frame(self) -> bool:
        """`_is_identity` for a training step, which asks a GPU only the first time.

        That first look cannot be left out: DDP and accelerate write a frame without telling the module.
        """
        scale = self.scale
        if not has_values(scale):
            return False
        if scale.is_cpu:
            return self._is_identity()
        if self._found_identity is None and not (scale.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._found_identity = self._is_identity()
        return bool(self._found_identity)

    def _check_precision(self, weight_dtype: torch.dtype) -> None:
        """Refuse a frame or weights that were rounded without `_apply`, as in FSDP's mixed precision."""
        if weight_dtype in self._blurring_dtypes:
            rounding.refuse_blurring(weight_dtype)
        if self.scale.dtype.itemsize < 4:
            if not self._is_identity():
                refuse_rounded("the layer's frame", self.scale.dtype)
            self._apply(lambda tensor: tensor)  # which widens the buffers again

    def _without_blurring(self, x: Tensor) -> contextlib.AbstractContextManager[object]:
        """Turns autocast off, if its dtype is too coarse for these charts."""
        if autocast_dtype(x) in self._blurring_dtypes:
            return without_autocast(x.device)
        return contextlib.nullcontext()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast that would blur the charts leaves the weights' dtype as it is."""
        was_meta = self.scale.is_meta
        target = fn(self.scale.new_empty(0))
        if target.dtype in rounding.NARROW_DTYPES and self.scale.element_size() >= 4:
            self._blurring_dtypes = self._find_blurring_dtypes()
        if target.dtype in self._blurring_dtypes:
            return super()._apply(lambda tensor: tensor.to(target.device), recurse)
        super()._apply(fn, recurse)
        if was_meta and not self.scale.is_meta:  # `to_empty`
            self._reset_frame()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if f"{prefix}scale" in state_dict and self.scale.element_size() >= 4:
            self._note_new_frame()
