"""A layer's charts: their weights, and the frame that they work in."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import (
    autocast_dtype,
    constant_when_compiled,
    is_sharded,
    without_autocast,
)
from fastatlas.layer import rounding
from fastatlas.layer.full_precision import FullPrecisionBuffers, refuse_rounded
from fastatlas.layer.gates import reset_affine
from fastatlas.layer.untouched import RandomlyInitialized, has_values


class Charts(FullPrecisionBuffers, RandomlyInitialized):
    """The encoders and decoders of m charts, without the gate that mixes them.

    They work in a *frame*: a shift and a scale of the data's units. It is the identity until `initialize`.
    """

    # The charts see (x - shift) / scale, and the gate (x - centre) / scale.
    shift: Tensor
    centre: Tensor
    scale: Tensor
    # Chart i's weights act on (row - row_origin[i]) and (code - code_origin[i]). The charts stay affine, but
    # a step on a weight no longer moves the chart's whole output, which keeps Adam well conditioned.
    row_origin: Tensor
    code_origin: Tensor

    # Only curved charts have `hidden_weight` and `hidden_bias`. Older pickles get this default.
    hidden_dim: int | None = None

    # What is known of the frame's values, so that a training step need not wait for the device.
    _may_be_identity = True  # False once this module has set or loaded a frame
    _found_identity: bool | None = None  # None until a training step has looked
    _blurring_dtypes: tuple[torch.dtype, ...] = ()  # the 16-bit dtypes that are too coarse for these charts

    def __init__(
        self,
        dim: int,
        n_charts: int,
        chart_dim: int,
        hidden_dim: int | None,
        decoder_activation: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        for name, size in (("dim", dim), ("n_charts", n_charts), ("chart_dim", chart_dim)):
            _checks.positive_int(name, size)
        if hidden_dim is not None:
            _checks.positive_int("hidden_dim", hidden_dim)
        _checks.one_of("decoder_activation", decoder_activation, _checks.ACTIVATIONS)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype!r}")
        self.dim, self.n_charts, self.chart_dim = int(dim), int(n_charts), int(chart_dim)
        self.hidden_dim = None if hidden_dim is None else int(hidden_dim)
        self.decoder_activation = decoder_activation

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.enc_weight = parameter(n_charts, chart_dim, dim)
        self.enc_bias = parameter(n_charts, chart_dim)
        self.dec_weight = parameter(n_charts, dim, chart_dim + (hidden_dim or 0))
        self.dec_bias = parameter(n_charts, dim)
        if hidden_dim is not None:
            self.hidden_weight = parameter(n_charts, hidden_dim, chart_dim)
            self.hidden_bias = parameter(n_charts, hidden_dim)
        frame_shapes = {
            "shift": (self.dim,),
            "centre": (self.dim,),
            "scale": (),
            "row_origin": (self.n_charts, self.dim),
            "code_origin": (self.n_charts, self.chart_dim),
        }
        for name, shape in frame_shapes.items():
            self._register_full_precision(name, shape, self.enc_weight)

    def _reset_charts(self) -> None:
        reset_affine(self.enc_weight, self.enc_bias)
        reset_affine(self.dec_weight, self.dec_bias)
        if self.hidden_dim is not None:
            reset_affine(self.hidden_weight, self.hidden_bias)
        self._reset_frame()
        self._mark_as_random()

    def _reset_frame(self) -> None:
        for origin in (self.shift, self.centre, self.row_origin, self.code_origin):
            origin.zero_()
        self.scale.fill_(1)
        self._may_be_identity, self._found_identity, self._blurring_dtypes = True, None, ()

    def _note_new_frame(self) -> None:
        """Update what is cached about the frame. Call this after writing it. It waits for the device."""
        self._may_be_identity, self._found_identity = not self.initialized, None
        self._blurring_dtypes = self._find_blurring_dtypes()

    def _find_blurring_dtypes(self) -> tuple[torch.dtype, ...]:
        if not self.initialized:
            return ()
        return rounding.blurring_dtypes(self.row_origin, self.code_origin, -self.shift / self.scale)

    @property
    def initialized(self) -> bool:
        """Whether `initialize` has run, on this layer or before it was saved.

        Returns:
            False for a new layer, and after `reset_parameters` or `to_empty`. Also False for a layer that
                `transformers` did not find in a checkpoint, since that one is new and random.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1)
            >>> layer.initialized
            False
            >>> layer.initialize(torch.randn(100, 3))
            >>> layer.initialized
            True
        """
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
        """Whether the frame has no shift and a scale of 1. This waits for the device."""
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
        """Move or cast the layer. If the new dtype is too coarse for the charts, the weights keep theirs."""
        frame = list(self.buffers(recurse=False))
        target = fn(self.scale.new_empty(0))
        if target.dtype in rounding.NARROW_DTYPES and self.scale.element_size() >= 4:
            self._blurring_dtypes = self._find_blurring_dtypes()
        if target.dtype in self._blurring_dtypes:
            return super()._apply(lambda tensor: tensor.to(target.device), recurse)
        super()._apply(fn, recurse)
        if not all(map(_has_kept_values, frame, self.buffers(recurse=False))):  # `to_empty`
            self._reset_frame()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if f"{prefix}scale" in state_dict and self.scale.element_size() >= 4:
            self._note_new_frame()

    def _check_unsharded(self, name: str, tensor: Tensor) -> None:
        if is_sharded(tensor):
            raise TypeError(
                f"{name} must be a plain tensor, got a DTensor. FSDP gathers the weights for `forward` and "
                "after `unshard()`; call `initialize` before sharding."
            )

    def _check_input(self, name: str, tensor: Tensor, width: int, *, any_dtype: bool = False) -> None:
        weight = self.enc_weight
        _checks.floats(name, tensor)
        self._check_unsharded(name, tensor)
        self._check_unsharded("the layer's weight", weight)
        if tensor.shape[-1] != width:
            _checks.shape(name, tensor, (*tensor.shape[:-1], width), f"[..., {width}]")
        _checks.same_device(name, tensor, "the layer", weight)
        self._check_precision(weight.dtype)
        if (
            tensor.dtype != weight.dtype
            and not any_dtype
            and tensor.dtype not in self._blurring_dtypes  # the weights stayed wide when the model was cast
            and autocast_dtype(tensor) != autocast_dtype(weight)
        ):
            raise TypeError(f"{name} must have the layer's dtype, {weight.dtype}, got {tensor.dtype}")


def _has_kept_values(before: Tensor, after: Tensor) -> bool:
    """False if `Module._apply` has put unset memory in a tensor's place. This may wait for the device."""
    if after is before or not has_values(after):
        return True
    return not before.is_meta and torch.allclose(before.to(after), after, rtol=0, atol=0, equal_nan=True)
