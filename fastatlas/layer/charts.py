"""A layer's charts, each on its own: their weights, and the way between rows and coordinates."""

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._grouped import affine_by_chart
from fastatlas._modes import is_sharded
from fastatlas._precision import at_least_float32, autocast_dtype
from fastatlas.layer.frame import Framed
from fastatlas.layer.gates import reset_affine
from fastatlas.layer.untouched import RandomlyInitialized
from fastatlas.ops import _frame


class Charts(Framed, RandomlyInitialized):
    """The encoders and decoders of m charts, without the gate that mixes them."""

    def __init__(
        self,
        dim: int,
        n_charts: int,
        chart_dim: int,
        decoder_activation: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        for name, size in (("dim", dim), ("n_charts", n_charts), ("chart_dim", chart_dim)):
            _checks.positive_int(name, size)
        _checks.one_of("decoder_activation", decoder_activation, _checks.ACTIVATIONS)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype!r}")
        self.dim, self.n_charts, self.chart_dim = int(dim), int(n_charts), int(chart_dim)
        self.decoder_activation = decoder_activation

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.enc_weight = parameter(n_charts, chart_dim, dim)
        self.enc_bias = parameter(n_charts, chart_dim)
        self.dec_weight = parameter(n_charts, dim, chart_dim)
        self.dec_bias = parameter(n_charts, dim)
        self._register_frame(self.enc_weight)

    def _reset_charts(self) -> None:
        reset_affine(self.enc_weight, self.enc_bias)
        reset_affine(self.dec_weight, self.dec_bias)
        self._reset_frame()
        self._mark_as_random()

    def _check_whole(self, name: str, tensor: Tensor) -> None:
        if is_sharded(tensor):
            raise TypeError(
                f"{name} must be a plain tensor, got a DTensor. FSDP gathers the weights for `forward` and "
                "after `unshard()`; call `initialize` before sharding."
            )

    def _check_input(self, name: str, tensor: Tensor, width: int, *, any_dtype: bool = False) -> None:
        weight = self.enc_weight
        _checks.floats(name, tensor)
        self._check_whole(name, tensor)
        self._check_whole("the layer's weight", weight)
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

    def encode(self, x: Tensor, chart: int | Tensor | None = None) -> Tensor:
        """The coordinates of x [..., D], in units of the frame's scale.

        They are [..., m, d] for every chart, or [..., d] in `chart`: an int, or indices that broadcast.
        """
        self._check_input("x", x, self.dim)
        rows = _frame.enter(x, self.shift, self.scale)
        with self._without_blurring(x):
            if chart is not None:
                charts = _chart_indices(chart, "x", x, self.n_charts)
                return affine_by_chart(rows, charts, self.enc_weight, self.enc_bias, self.row_origin).relu()
            weight, bias = _frame.fold(self.enc_weight, self.enc_bias, self.row_origin)
            codes = nn.functional.linear(rows.to(weight.dtype), weight.flatten(0, 1), bias.flatten())
        return torch.unflatten(codes.relu(), -1, (self.n_charts, self.chart_dim))

    def decode(self, coordinates: Tensor, chart: int | Tensor) -> Tensor:
        """The rows [..., D] at `coordinates` [..., d] of `chart`: an int, or indices that broadcast."""
        self._check_input("coordinates", coordinates, self.chart_dim)
        charts = _chart_indices(chart, "coordinates", coordinates, self.n_charts)
        return _frame.in_data_units(self._decoded(coordinates, charts), self.shift, self.scale)

    def _decoded(self, coordinates: Tensor, charts: Tensor) -> Tensor:
        with self._without_blurring(coordinates):
            rows = affine_by_chart(coordinates, charts, self.dec_weight, self.dec_bias, self.code_origin)
        return rows.relu() if self.decoder_activation == "relu" else rows

    def steer(self, x: Tensor, chart: int | Tensor, coordinates: Tensor) -> Tensor:
        """Move x [..., D] to `coordinates` [..., d] of `chart`, keeping what that chart doesn't explain.

        This is x + decode(coordinates, chart) - decode(encode(x, chart), chart), in x's dtype. All three
        arguments broadcast. At x's own coordinates it returns x exactly.
        """
        self._check_input("coordinates", coordinates, self.chart_dim, any_dtype=True)
        own = self.encode(x, _chart_indices(chart, "coordinates", coordinates, self.n_charts))
        _check_broadcast("coordinates.shape[:-1]", coordinates.shape[:-1], "x", x)
        charts = torch.as_tensor(chart, device=x.device)
        # Two calls on one shape and layout round alike.
        there, here = (
            at_least_float32(self._decoded(codes.contiguous(), charts))
            for codes in torch.broadcast_tensors(coordinates.to(own.dtype), own)
        )
        return torch.addcmul(at_least_float32(x), there - here, self.scale.clone()).to(x.dtype)


def _chart_indices(chart: int | Tensor, name: str, rows: Tensor, n_charts: int) -> Tensor:
    charts = torch.as_tensor(chart, device=rows.device)
    if charts.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"chart must be an int or a tensor of int64 or int32, got {charts.dtype}")
    if not isinstance(chart, Tensor) and charts.ndim == 0 and not 0 <= chart < n_charts:
        raise IndexError(f"chart must be in [0, {n_charts}), got {chart}")
    _check_broadcast("chart", charts.shape, name, rows)
    return charts


def _check_broadcast(name: str, shape: torch.Size, rows_name: str, rows: Tensor) -> None:
    sizes = zip(reversed(shape), reversed(rows.shape[:-1]), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"{name} must broadcast with {rows_name}.shape[:-1] = {list(rows.shape[:-1])}, "
            f"got shape {list(shape)}"
        )
