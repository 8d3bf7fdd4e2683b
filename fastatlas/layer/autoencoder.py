"""The atlas autoencoder."""

from typing import Literal, overload

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._precision import at_least_float32, autocast_dtype, without_autocast
from fastatlas.layer import placement
from fastatlas.layer.gates import DistanceGate, LinearGate, gate_logits
from fastatlas.layer.loss import AtlasOutput
from fastatlas.layer.state import FullPrecisionBuffers
from fastatlas.layer.tracker import OverlapTracker
from fastatlas.ops.backends import BACKENDS
from fastatlas.ops._mix import mix
from fastatlas_kernels.interface import Weights

# How far, in standard deviations, the frame's origin lies below the sample's least value in each column.
# More keeps unseen rows clear of the decoder's ReLU; less leaves 16-bit types more digits for the signal.
_FRAME_MARGIN = 1.0


class AtlasAutoencoder(FullPrecisionBuffers):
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

    # The charts see (x - shift) / scale, and the gate (x - centre) / scale.
    shift: Tensor
    centre: Tensor
    scale: Tensor
    # Chart i's weights act on (row - row_origin[i]) and (code - code_origin[i]). The charts stay affine, but
    # a step on a weight no longer moves the chart's whole output, which keeps Adam well conditioned.
    row_origin: Tensor
    code_origin: Tensor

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
        if top_k is not None:
            _checks.positive_int("top_k", top_k)
            if top_k > n_charts:
                raise ValueError(f"top_k must be at most n_charts = {n_charts}, got {top_k}")
        _checks.one_of("decoder_activation", decoder_activation, _checks.ACTIVATIONS)
        _checks.one_of("backend", backend, BACKENDS)
        self.dim, self.n_charts, self.chart_dim, self.top_k = dim, n_charts, chart_dim, top_k
        self.decoder_activation, self.backend = decoder_activation, backend

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.enc_weight = parameter(n_charts, chart_dim, dim)
        self.enc_bias = parameter(n_charts, chart_dim)
        self.dec_weight = parameter(n_charts, dim, chart_dim)
        self.dec_bias = parameter(n_charts, dim)
        buffers = {
            "shift": (dim,),
            "centre": (dim,),
            "scale": (),
            "row_origin": (n_charts, dim),
            "code_origin": (n_charts, chart_dim),
        }
        for name, shape in buffers.items():
            self.register_full_precision(name, shape, self.enc_weight)
        if not isinstance(gate, nn.Module):
            _checks.one_of("gate", gate, ("distance", "linear"))
            gate = (DistanceGate if gate == "distance" else LinearGate)(
                dim, n_charts, device=device, dtype=dtype
            )
        self.gate = gate
        self.overlap = (
            OverlapTracker(n_charts, momentum=overlap_momentum, backend=backend, device=device)
            if track_overlap
            else None
        )
        self._reset_charts()

    def _reset_charts(self) -> None:
        for weight, bias in ((self.enc_weight, self.enc_bias), (self.dec_weight, self.dec_bias)):
            bound = weight.shape[-1] ** -0.5  # as in nn.Linear
            nn.init.uniform_(weight, -bound, bound)
            nn.init.uniform_(bias, -bound, bound)
        for origin in (self.shift, self.centre, self.row_origin, self.code_origin):
            origin.zero_()
        self.scale.fill_(1)

    def reset_parameters(self) -> None:
        """Return to a random layer in the identity frame, with an empty tracker."""
        self._reset_charts()
        for module in self.gate.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        if self.overlap is not None:
            self.overlap.reset()

    def extra_repr(self) -> str:
        shown = ("dim", "n_charts", "chart_dim", "decoder_activation", "top_k", "backend")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

    def _weights(self) -> Weights:
        """The charts as the ops take them, with their origins folded into the biases."""
        with without_autocast(self.enc_weight.device):
            enc_offset = self.row_origin[:, None] @ at_least_float32(self.enc_weight).mT
            dec_offset = self.code_origin[:, None] @ at_least_float32(self.dec_weight).mT
        enc_bias = (self.enc_bias - enc_offset[:, 0]).to(self.enc_bias.dtype)
        dec_bias = (self.dec_bias - dec_offset[:, 0]).to(self.dec_bias.dtype)
        return Weights(self.enc_weight, enc_bias, self.dec_weight, dec_bias)

    def _check_input(self, name: str, tensor: Tensor, width: int) -> None:
        _checks.floats(name, tensor)
        _checks.shape(name, tensor, (*tensor.shape[:-1], width), f"[..., {width}]")
        _checks.same_device(name, tensor, "the layer", self.enc_weight)
        if autocast_dtype(tensor) != autocast_dtype(self.enc_weight):
            raise TypeError(
                f"{name} must have the layer's dtype, {self.enc_weight.dtype}, got {tensor.dtype}"
            )

    def _logits(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        with without_autocast(x.device):
            return gate_logits(self.gate, (x - self.centre) / self.scale, self.n_charts, self.top_k)

    def _into_frame(self, x: Tensor) -> Tensor:
        return ((x - self.shift) / self.scale).to(autocast_dtype(self.enc_weight))

    def _out_of_frame(self, rows: Tensor) -> Tensor:
        with without_autocast(rows.device):
            return torch.addcmul(self.shift, rows, self.scale).to(rows.dtype)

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
        _checks.row_mask(mask, "x", x)
        mask = None if mask is None else mask.bool()
        counted = x if mask is None else torch.where(mask[..., None], x, self.centre)
        logits, charts = self._logits(counted)
        alpha = logits.softmax(-1)
        if mask is not None:
            alpha = torch.where(mask[..., None], alpha, 0)
        mixed, error = mix(
            self._into_frame(counted),
            alpha,
            charts,
            self._weights(),
            self.decoder_activation,
            self.backend,
            with_error=return_details,
        )
        x_hat = self._out_of_frame(mixed)
        if mask is not None:
            x_hat = torch.where(mask[..., None], x_hat, x.to(x_hat.dtype))
        if self.training and self.overlap is not None:
            self.overlap.update(alpha, mask, charts=charts)
        if error is None:
            return x_hat
        # The clamp keeps 0 * log 0 at 0 for a gate that rules a chart out with a logit of -inf.
        log_alpha = logits.log_softmax(-1).clamp(min=torch.finfo(logits.dtype).min)
        entropy = -(alpha * log_alpha).sum(-1)
        return AtlasOutput(x_hat, alpha, error * self.scale.square(), entropy, mask, charts)

    def encode(self, x: Tensor) -> Tensor:
        """The coordinates of x [..., D] in every chart: [..., m, d]."""
        self._check_input("x", x, self.dim)
        weights = self._weights()
        codes = nn.functional.linear(
            self._into_frame(x), weights.enc_weight.flatten(0, 1), weights.enc_bias.flatten()
        )
        return codes.relu().unflatten(-1, (self.n_charts, self.chart_dim))

    def decode(self, coordinates: Tensor, chart: int | Tensor) -> Tensor:
        """The rows [..., D] at `coordinates` [..., d] of `chart`: an int, or indices that broadcast with [...]."""
        self._check_input("coordinates", coordinates, self.chart_dim)
        if isinstance(chart, int) and not 0 <= chart < self.n_charts:
            raise IndexError(f"chart must be in [0, {self.n_charts}), got {chart}")
        weights = self._weights()
        rows = torch.einsum("...d,...Dd->...D", coordinates, weights.dec_weight[chart])
        rows = rows + weights.dec_bias[chart].to(rows.dtype)
        return self._out_of_frame(rows.relu() if self.decoder_activation == "relu" else rows)

    @torch.no_grad()
    def initialize(self, sample: Tensor, *, seed: int = 0) -> None:
        """Set the frame from `sample` [..., D], place the charts on it, and reset the tracker.

        A custom gate is left as it is, and each chart goes where that gate sends rows.
        """
        _checks.floats("sample", sample)
        _checks.shape("sample", sample, (*sample.shape[:-1], self.dim), "[..., D]")
        sample = sample.reshape(-1, self.dim).to(self.centre)
        if len(sample) < self.n_charts:
            raise ValueError(f"sample must have at least n_charts = {self.n_charts} rows, got {len(sample)}")
        if not sample.isfinite().all():
            row = int((~sample.isfinite()).any(-1).nonzero()[0])
            raise ValueError(f"sample must be finite, got NaN or infinity in row {row}")
        if (sample == sample[0]).all():
            raise ValueError("sample must vary, got rows that are all the same")
        with without_autocast(sample.device):
            centre = sample.mean(0)
            scale = (sample - centre).square().sum(-1).mean().sqrt()
            rows = (sample - centre) / scale
            if isinstance(self.gate, DistanceGate | LinearGate):
                self.gate.place(*placement.find_cover(rows.float(), self.n_charts, seed))
            alpha = gate_logits(self.gate, rows, self.n_charts, None)[0].softmax(-1)
            lift = _FRAME_MARGIN * rows.std(0) - rows.amin(0)
            self._place(centre, scale, lift, placement.local_charts(rows, alpha, self.chart_dim))

    def _place(self, centre: Tensor, scale: Tensor, lift: Tensor, charts: placement.LocalCharts) -> None:
        """Adopt charts found on the centred, scaled rows, which adding `lift` [D] makes non-negative."""
        if self.decoder_activation == "identity":
            lift = torch.zeros_like(lift)
        self.centre.copy_(centre)
        self.scale.copy_(scale)
        self.shift.copy_(centre - lift * scale)
        self.row_origin.copy_(charts.means + lift)
        self.code_origin.copy_(charts.margins)
        self.enc_weight.copy_(charts.bases)
        self.enc_bias.copy_(charts.margins)
        self.dec_weight.copy_(charts.bases.mT)
        self.dec_bias.copy_(self.row_origin)
        if self.overlap is not None:
            self.overlap.reset()
