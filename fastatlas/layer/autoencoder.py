"""The atlas autoencoder."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._grouped import affine_by_chart
from fastatlas._modes import exporting, is_sharded, transforming
from fastatlas._precision import autocast_dtype
from fastatlas.geometry import Cover, OffsetCover
from fastatlas.layer import checkpoint, gates, hub, initialization, ranks
from fastatlas.layer.frame import Framed
from fastatlas.layer.gates import BUILT_IN, Route, reset_affine
from fastatlas.layer.loss import AtlasOutput, Recording
from fastatlas.layer.tracker import OverlapTracker, check_momentum
from fastatlas.ops import _frame
from fastatlas.ops._gate import Weighed
from fastatlas.ops._inference import try_in_one_call
from fastatlas.ops._mix import mix
from fastatlas.ops.backends import BACKENDS
from fastatlas_kernels.interface import Frame, Weights


class AtlasAutoencoder(Framed):
    """m small autoencoders (charts), mixed by a softmax gate. Maps [..., dim] to [..., dim].

    Args:
        dim: D, the width of a row.
        n_charts: m.
        chart_dim: d, the width of a chart's coordinates.
        gate: "distance" (trainable centres), "linear", or a module from [..., D] to logits [..., m].
        decoder_activation: "relu" or "identity".
        top_k: keep only each row's k largest weights, renormalised, and pay for only those charts.
        track_overlap: keep `self.overlap`, an `OverlapTracker` that is fed in training mode.
        overlap_momentum: that tracker's momentum.
        backend: "auto", "triton", "cpu" or "reference".
    """

    def __init__(
        self,
        dim: int,
        n_charts: int,
        chart_dim: int,
        *,
        gate: str | nn.Module = "distance",
        decoder_activation: str = "relu",
        top_k: int | None = None,
        track_overlap: bool = False,
        overlap_momentum: float | None = 0.05,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("dim", dim), ("n_charts", n_charts), ("chart_dim", chart_dim)):
            _checks.positive_int(name, size)
        _checks.top_k(top_k, n_charts)
        _checks.one_of("decoder_activation", decoder_activation, _checks.ACTIVATIONS)
        _checks.one_of("backend", backend, BACKENDS)
        check_momentum("overlap_momentum", overlap_momentum)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype!r}")
        self.dim, self.n_charts, self.chart_dim = int(dim), int(n_charts), int(chart_dim)
        self.top_k = None if top_k is None else int(top_k)
        self._recording: Recording | None = None
        self.decoder_activation, self.backend = decoder_activation, backend

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.enc_weight = parameter(n_charts, chart_dim, dim)
        self.enc_bias = parameter(n_charts, chart_dim)
        self.dec_weight = parameter(n_charts, dim, chart_dim)
        self.dec_bias = parameter(n_charts, dim)
        self._register_frame(self.enc_weight)
        if not isinstance(gate, nn.Module):
            _checks.one_of("gate", gate, tuple(BUILT_IN))
            gate = BUILT_IN[gate](dim, n_charts, device=device, dtype=dtype)
        self.gate = gate
        self.overlap = (
            OverlapTracker(n_charts, momentum=overlap_momentum, backend=backend, device=device)
            if track_overlap
            else None
        )
        self._reset_charts()

    def _reset_charts(self) -> None:
        reset_affine(self.enc_weight, self.enc_bias)
        reset_affine(self.dec_weight, self.dec_bias)
        self._reset_frame()

    def reset_parameters(self) -> None:
        """Return to a random layer in the identity frame, with an empty tracker."""
        self._reset_charts()
        for module in self.gate.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        if self.overlap is not None:
            self.overlap.reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made inside a `record_losses` block does not record."""
        return {**super().__getstate__(), "_recording": None}  # type: ignore[no-untyped-call]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module. A distributed checkpoint of it holds the W of all ranks' rows."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if (key := f"{prefix}overlap._extra_state") in state:
            state[key] = ranks.joined_when_saved(state[key], state.get(f"{prefix}enc_weight"))
        return state

    def _arguments(self) -> dict[str, Any]:
        """What would build this layer again, with "custom" for a gate that is the caller's own."""
        derived = {
            "gate": next((name for name, kind in BUILT_IN.items() if isinstance(self.gate, kind)), "custom"),
            "track_overlap": self.overlap is not None,
            "overlap_momentum": None if self.overlap is None else self.overlap.momentum,
        }
        return {name: derived[name] if name in derived else getattr(self, name) for name in _SAVED_ARGUMENTS}

    def extra_repr(self) -> str:
        # The gate and the tracker show themselves.
        shown = [name for name in (*_SAVED_ARGUMENTS, "backend") if name in vars(self)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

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
        self._check_unrounded()
        if (
            tensor.dtype != weight.dtype
            and not any_dtype
            and autocast_dtype(tensor) != autocast_dtype(weight)
        ):
            raise TypeError(f"{name} must have the layer's dtype, {weight.dtype}, got {tensor.dtype}")

    def _weigh(self, x: Tensor, mask: Tensor | None, with_entropy: bool = False) -> Weighed:
        # So that `x += layer(x)` works, backward reads a copy of x, which the gate's kernels write.
        keep_x = torch.is_grad_enabled() and any(
            t.requires_grad for t in (x, self.enc_weight, *self.gate.parameters())
        )
        rows, form = (x, mask, self.centre, self.scale), (self.n_charts, self.top_k, self.backend)
        return gates.weigh(self.gate, *rows, *form, with_entropy, keep_x)

    def _infer(self, x: Tensor, weights: Weights, frame: Frame) -> Tensor | None:
        terms = gates.fused_terms(self.gate, frame.mask, self.centre, frame.scale)
        if terms is None:
            return None
        return try_in_one_call(x, terms, self.top_k, weights, self.decoder_activation, frame, self.backend)

    def route(self, x: Tensor, mask: Tensor | None = None) -> Route:
        """The gate alone, on x [..., D] of any float dtype. It feeds no tracker."""
        self._check_input("x", x, self.dim, any_dtype=True)
        _checks.row_mask(mask, "x", x)
        x = x.to(self.centre.dtype) if x.dtype == torch.float64 else x
        alpha, charts, *_ = self._weigh(x, None if mask is None else mask.bool())
        return Route(alpha, charts, alpha.argmax(-1) if charts is None else charts[..., 0])

    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_details: Literal[False] = False
    ) -> Tensor: ...
    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_details: Literal[True]
    ) -> AtlasOutput: ...
    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_details: bool = False
    ) -> Tensor | AtlasOutput:
        """Reconstruct x [..., D]. Rows where `mask` [...] is false pass through and count for nothing."""
        self._check_input("x", x, self.dim)
        recording = self._recording
        if mask is None and recording is not None:
            mask = recording.mask
        _checks.row_mask(mask, "x", x)
        mask = None if mask is None else mask.bool()
        if self.training and self.decoder_activation == "relu" and torch.is_grad_enabled():
            self._check_reachable(x, mask)
        in_detail = return_details or recording is not None
        weights = Weights(self.enc_weight, self.enc_bias, self.dec_weight, self.dec_bias)
        frame = Frame(mask, self.shift, self.scale, self.row_origin, self.code_origin, autocast_dtype(x))
        # Neither a transformed function nor an exported program can change the tracker.
        tracker = self.overlap if self.training and not (transforming() or exporting()) else None
        if not in_detail and tracker is None and (x_hat := self._infer(x, weights, frame)) is not None:
            return x_hat
        alpha, charts, entropy, kept_x = self._weigh(x, mask, with_entropy=in_detail)
        x_hat, error = mix(
            x, alpha, charts, weights, self.decoder_activation, self.backend, in_detail, frame, kept_x
        )
        if tracker is not None:
            tracker.update(alpha, mask, charts=charts)
        if error is None or entropy is None:
            return x_hat
        output = AtlasOutput(x_hat, alpha, error, entropy, mask, charts)
        if recording is not None:
            recording.add(x, output)
        return output if return_details else x_hat

    def encode(self, x: Tensor, chart: int | Tensor | None = None) -> Tensor:
        """The coordinates of x [..., D], in units of the frame's scale.

        They are [..., m, d] for every chart, or [..., d] in `chart`: an int, or indices that broadcast.
        """
        self._check_input("x", x, self.dim)
        rows = _frame.enter(x, self.shift, self.scale)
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
        rows = affine_by_chart(coordinates, charts, self.dec_weight, self.dec_bias, self.code_origin)
        return _frame.in_data_units(
            rows.relu() if self.decoder_activation == "relu" else rows, self.shift, self.scale
        )

    @torch.no_grad()
    def initialize(self, sample: Tensor, *, seed: int = 0, cover: Cover | OffsetCover | None = None) -> None:
        """Set the frame from `sample` [..., D], place the charts on it, and reset the tracker.

        A custom gate is left as it is, and each chart goes where that gate sends rows. `cover` gives
        a built-in gate its centres and temperature, in the data's units, in place of those from k-means.
        """
        self._check_whole("the layer's weight", self.enc_weight)
        _checks.floats("sample", sample)
        _checks.shape("sample", sample, (*sample.shape[:-1], self.dim), "[..., D]")
        sample = sample.reshape(-1, self.dim).to(self.centre)
        relu = self.decoder_activation == "relu"
        state = initialization.place(sample, self.gate, self.n_charts, self.chart_dim, relu, seed, cover)
        for name, value in state.items():
            getattr(self, name).copy_(value)
        self._may_be_blank = False
        if self.overlap is not None:
            self.overlap.reset()

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, state_dict: Mapping[str, Tensor] | None = None
    ) -> None:
        """Write `config.json` and `model.safetensors`, with the frame, the gate and the tracked W.

        A save that fails leaves the folder as it was. A sharded layer needs its gathered `state_dict`.
        """
        state = self.state_dict() if state_dict is None else state_dict
        checkpoint.save(type(self), self._arguments(), self.gate, Path(os.path.expanduser(folder)), state)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        gate: nn.Module | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **hub_options: Any,
    ) -> Self:
        """Load a saved layer in eval mode: on the CPU and in its saved dtype, unless told otherwise.

        A checkpoint holds no code, so one with a custom gate needs `gate`, a module of the same build that
        receives the saved values. `hub_options`, such as `revision`, go to `huggingface_hub`.
        """
        _checks.one_of("backend", backend, BACKENDS)
        layer = checkpoint.load(
            cls, _SAVED_ARGUMENTS, hub.locate(folder_or_hub_id, hub_options), gate, backend
        )
        return layer.to(device=device, dtype=dtype).eval()


# A checkpoint keeps every argument of the constructor but those that say where and how to run.
_SAVED_ARGUMENTS = tuple(
    name
    for name in inspect.signature(AtlasAutoencoder).parameters
    if name not in ("backend", "device", "dtype")
)


def _chart_indices(chart: int | Tensor, name: str, rows: Tensor, n_charts: int) -> Tensor:
    charts = torch.as_tensor(chart, device=rows.device)
    if charts.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"chart must be an int or a tensor of int64 or int32, got {charts.dtype}")
    if not isinstance(chart, Tensor) and charts.ndim == 0 and not 0 <= chart < n_charts:
        raise IndexError(f"chart must be in [0, {n_charts}), got {chart}")
    sizes = zip(reversed(charts.shape), reversed(rows.shape[:-1]), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"chart must broadcast with {name}.shape[:-1] = {list(rows.shape[:-1])}, "
            f"got shape {list(charts.shape)}"
        )
    return charts
