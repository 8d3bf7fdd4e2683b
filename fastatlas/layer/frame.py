"""The part of a layer that says where its charts work, and notices when that cannot be right."""

import warnings

import torch
from torch import Tensor

from fastatlas._modes import constant_when_compiled, exporting, traced
from fastatlas.layer.state import FullPrecisionBuffers, refuse_rounded


class Framed(FullPrecisionBuffers):
    # The charts see (x - shift) / scale, and the gate (x - centre) / scale.
    shift: Tensor
    centre: Tensor
    scale: Tensor
    # Chart i's weights act on (row - row_origin[i]) and (code - code_origin[i]). The charts stay affine, but
    # a step on a weight no longer moves the chart's whole output, which keeps Adam well conditioned.
    row_origin: Tensor
    code_origin: Tensor
    _may_be_blank = True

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
        self._may_be_blank = True

    @constant_when_compiled
    def _is_blank(self) -> bool:
        """Whether the frame is still the identity. This waits for the device."""
        return bool(self.scale == 1) and not self.shift.any()

    @property
    def initialized(self) -> bool:
        """Whether `initialize` has set this layer's frame, here or before it was saved."""
        return not (self.scale.is_meta or self._is_blank())

    def _check_unrounded(self) -> None:
        if self.scale.dtype.itemsize < 4:
            if not self._is_blank():
                refuse_rounded("the layer's frame", self.scale.dtype)
            self._apply(lambda tensor: tensor)  # which widens the buffers again

    def _check_reachable(self, x: Tensor, mask: Tensor | None) -> None:
        """In training, ReLU decoders in the identity frame can never reach a negative row."""
        if torch.compiler.is_dynamo_compiling():
            if not exporting():
                self._warn_if_blank()
        elif self._may_be_blank and not traced((x,)):
            self._warn_if_blank(x, mask)

    @constant_when_compiled
    def _warn_if_blank(self, x: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Once, since it waits for the device. A compiler runs it as it traces, and can show it no rows."""
        capturing = self.scale.is_cuda and torch.cuda.is_current_stream_capturing()
        if not self._may_be_blank or self.scale.is_meta or capturing:
            return
        self._may_be_blank = False
        if self._is_blank() and (x is None or ((x if mask is None else x[mask]) < 0).any()):
            warnings.warn(
                "This AtlasAutoencoder is being trained without initialize(), so its ReLU decoders cannot "
                "reconstruct negative values. Call layer.initialize(sample), "
                'or use decoder_activation="identity".',
                stacklevel=6,
            )
