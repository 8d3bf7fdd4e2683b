"""The way from a layer to its ops: the gate weighs the charts, and the mix adds up their outputs."""

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import autocast_dtype
from fastatlas.layer import gates, rounding
from fastatlas.layer.gates import Route
from fastatlas.layer.loss import AtlasOutput
from fastatlas.layer.statistics import ChartsWithStatistics
from fastatlas.layer.tracker import OverlapTracker
from fastatlas.layer.untouched import has_values
from fastatlas.layer.usage import Usage
from fastatlas.ops import _frame
from fastatlas.ops._decode_mix import mix_codes
from fastatlas.ops._gate import GateResult, from_logits, run_gate
from fastatlas.ops._inference import try_in_one_call
from fastatlas.ops._mix import mix
from fastatlas_kernels.interface import Frame, LayerCall, Weights


class GatedCharts(ChartsWithStatistics):
    """Charts, and the gate that mixes them. `AtlasAutoencoder` sets these attributes."""

    gate: nn.Module
    top_k: int | None
    backend: str

    def _find_blurring_dtypes(self) -> tuple[torch.dtype, ...]:
        """The 16-bit dtypes that are too coarse for the charts, or for a linear gate not yet rounded."""
        dtypes = super()._find_blurring_dtypes()
        bias = self.gate.bias if isinstance(self.gate, gates.LinearGate) else None
        if bias is None or not has_values(bias) or bias.element_size() < 4 or not self.initialized:
            return dtypes
        return tuple(dict.fromkeys(dtypes + rounding.dtypes_blurring_logits(bias)))

    def _run_gate(
        self,
        x: Tensor,
        mask: Tensor | None,
        top_k: int | None,
        *,
        with_entropy: bool = False,
        tracked: bool = False,
    ) -> GateResult:
        """The charts' weights for each row. With `tracked`, also the weights to feed a tracker."""
        n_tracked = gates.n_tracked_charts(self.n_charts, top_k) if tracked else top_k
        if n_tracked == top_k:
            n_tracked = None

        gate, centre, scale = self.gate, self.centre, self.scale
        terms = gates.fused_terms(gate, mask, centre, scale)
        if terms is not None:
            return run_gate(x, terms, top_k, self.backend, with_entropy=with_entropy, n_tracked=n_tracked)

        # A custom or hooked gate runs as a module.
        rows = _frame.enter(x, centre, scale, mask).to(centre.dtype)
        logits = gates.module_logits(gate, rows, self.n_charts)
        return from_logits(logits, mask, top_k, with_entropy=with_entropy, n_tracked=n_tracked)

    def _mix(
        self,
        x: Tensor,
        mask: Tensor | None,
        in_detail: bool = False,
        tracker: OverlapTracker | None = None,
        usage: Usage | None = None,
    ) -> tuple[Tensor, AtlasOutput | None]:
        """The charts' mix and, with `in_detail`, its `AtlasOutput`. `tracker` and `usage` count the rows."""
        weights = Weights(self.enc_weight, self.enc_bias, self.dec_weight, self.dec_bias)
        dtype = result_dtype = autocast_dtype(x)
        # If autocast's dtype is too coarse for these charts, only the result is rounded to it.
        too_coarse = dtype in self._blurring_dtypes
        if too_coarse:
            dtype = weights.enc_weight.dtype
            x = x.to(dtype)
        frame = Frame(mask, self.shift, self.scale, self.row_origin, self.code_origin, dtype)

        is_flat = self.hidden_dim is None
        if is_flat and not in_detail and tracker is None and usage is None:
            mixed = self._try_in_one_call(x, weights, frame)
            if mixed is not None:
                return mixed.to(result_dtype) if too_coarse else mixed, None

        routing = self._run_gate(x, mask, self.top_k, with_entropy=in_detail, tracked=tracker is not None)
        alpha, charts = routing.alpha, routing.charts
        if tracker is not None:
            tracker.update(routing.tracked_alpha, mask, charts=routing.tracked_charts)

        activation, backend = self.decoder_activation, self.backend
        with self._without_blurring(x):
            if is_flat:
                mixed, error = mix(
                    x, alpha, charts, weights, activation, backend, with_error=in_detail, frame=frame
                )
            else:
                mixed, error = self._mix_curved(x, alpha, charts, in_detail, frame)
        if too_coarse:
            mixed = mixed.to(result_dtype)

        if usage is not None:
            usage.add(alpha, charts, mask)
        if error is None or routing.entropy is None:
            return mixed, None
        return mixed, AtlasOutput(mixed, alpha, error, routing.entropy, mask, charts)

    def _mix_curved(
        self, x: Tensor, alpha: Tensor, charts: Tensor | None, with_error: bool, frame: Frame
    ) -> tuple[Tensor, Tensor | None]:
        """x_hat and the chart error. Plain PyTorch runs all but the decoders: its outputs are narrow."""
        rows = _frame.enter(x, frame.shift, frame.scale, frame.mask)
        if charts is not None:
            rows = rows[..., None, :]  # one row for all k of its charts
        codes = self._decoder_inputs(self._encoded(rows, charts), charts)
        return mix_codes(
            codes,
            alpha,
            charts,
            self.dec_weight,
            self.dec_bias,
            self.decoder_activation,
            self.backend,
            x=x,
            with_error=with_error,
            frame=frame,
        )

    def _try_in_one_call(self, x: Tensor, weights: Weights, frame: Frame) -> Tensor | None:
        """The charts' mix from a single C++ call, or None where that does not apply."""
        terms = gates.fused_terms(self.gate, frame.mask, self.centre, frame.scale)
        if terms is None or self.decoder_activation not in _checks.ACTIVATIONS:
            return None
        relu = self.decoder_activation == "relu"
        return try_in_one_call(LayerCall(x, terms, self.top_k, weights, relu, frame), self.backend)

    @torch.no_grad()
    def _overlap_weights(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The `alpha` and `charts` to feed a tracker. They are `route`'s, but a small `top_k` is raised."""
        top_k = gates.n_tracked_charts(self.n_charts, self.top_k)
        alpha, charts, _ = self._route(x, mask, top_k)
        return alpha, charts

    def route(self, x: Tensor, mask: Tensor | None = None) -> Route:
        """Find each row's weights on the charts. This runs the gate alone, and adds nothing to the tracker.

        Args:
            x: the rows, `[..., D]`, in any float dtype.
            mask: `[...]`, true for the rows that count.

        Returns:
            A `Route`, with each row's weights and its main chart.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1)
            >>> route = layer.route(torch.randn(100, 3))
            >>> route.alpha.shape, route.main.shape
            (torch.Size([100, 8]), torch.Size([100]))
        """
        return self._route(x, mask, self.top_k)

    def _route(self, x: Tensor, mask: Tensor | None, top_k: int | None) -> Route:
        self._check_input("x", x, self.dim, any_dtype=True)
        _checks.row_mask(mask, "x", x)
        x = x.to(self.centre.dtype) if x.dtype == torch.float64 else x
        alpha, charts = self._run_gate(x, None if mask is None else mask.bool(), top_k)[:2]
        return Route(alpha, charts, alpha.argmax(-1) if charts is None else charts[..., 0])
