"""The atlas autoencoder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import autocast_dtype, exporting, transforming
from fastatlas.geometry import Cover
from fastatlas.layer import checkpoint, formats, gates, hub, initialization, rendezvous, revival
from fastatlas.layer.dictionary import Dictionary, check_sizes
from fastatlas.layer.gates import BUILT_IN, Route
from fastatlas.layer.loss import AtlasOutput, NonNegativeOutput
from fastatlas.layer.statistics import ChartsWithStatistics
from fastatlas.layer.tracker import OverlapTracker, check_momentum
from fastatlas.layer.usage import Usage
from fastatlas.ops import _frame
from fastatlas.ops._gate import GateResult, from_logits, run_gate
from fastatlas.ops._inference import try_in_one_call
from fastatlas.ops._mix import mix
from fastatlas.ops.backends import BACKENDS
from fastatlas_kernels.interface import Frame, LayerCall, Weights


class AtlasAutoencoder(ChartsWithStatistics):
    """m small autoencoders (charts), mixed by a softmax gate. Maps [..., dim] to [..., dim].

    Args:
        dim: D, the width of a row.
        n_charts: m.
        chart_dim: d, the width of a chart's coordinates.
        gate: "distance" (trainable centres), "linear", or a module from [..., D] to logits [..., m].
        decoder_activation: "relu" or "identity".
        top_k: keep only each row's k largest weights, renormalised, and pay for only those charts.
        n_features: add this many features, to reconstruct what the charts' mix leaves of a row.
        feature_k: how many of them a row uses. Given together with `n_features`.
        track_overlap: keep `self.overlap`, an `OverlapTracker` that is fed in training mode.
        overlap_momentum: the share of that tracker's W that is replaced by every 256 rows, or every 4 * m
            rows if that is more. None forgets nothing.
        backend: "auto", "triton", "cpu" or "reference".

    Example:
        >>> x = torch.randn(1000, 48)
        >>> layer = AtlasAutoencoder(dim=48, n_charts=16, chart_dim=4)
        >>> layer.initialize(x)
        >>> layer(x).shape
        torch.Size([1000, 48])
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
        n_features: int | None = None,
        feature_k: int | None = None,
        track_overlap: bool = False,
        overlap_momentum: float | None = 0.05,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, n_charts, chart_dim, decoder_activation, device, dtype)
        _checks.top_k(top_k, n_charts)
        check_sizes(n_features, feature_k)
        _checks.one_of("backend", backend, BACKENDS)
        check_momentum("overlap_momentum", overlap_momentum)
        self.top_k = None if top_k is None else int(top_k)
        self.backend = backend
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
        self.dictionary = (
            Dictionary(dim, n_features, feature_k, device, dtype) if n_features and feature_k else None
        )
        self._start_statistics()

    @property
    def n_features(self) -> int | None:
        return None if self.dictionary is None else len(self.dictionary.enc_bias)

    @property
    def feature_k(self) -> int | None:
        return None if self.dictionary is None else self.dictionary.top_k

    def reset_parameters(self) -> None:
        """Return to a random layer in the identity frame, with an empty tracker."""
        self._reset_charts()
        for module in self.gate.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        if self.dictionary is not None:
            self.dictionary.reset_parameters()
        self._reset_statistics()

    def _is_untouched(self) -> bool:
        """Whether all that `initialize` would replace is as it was drawn at random. Waits for the device."""
        gate = self.gate if isinstance(self.gate, tuple(BUILT_IN.values())) else None
        parts: list[Any] = [part for part in (self, gate, self.dictionary) if part is not None]
        return all(part._is_still_random() for part in parts) and not self.initialized

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "dictionary" not in state["_modules"]:  # which 0.1.0 did not have
            state = {"dictionary": None, **state}
        state.pop("_recording", None)  # which releases before 0.2.0 had
        super().__setstate__(state)

    def _arguments(self) -> dict[str, Any]:
        """What would build this layer again, with "custom" for a gate that is the caller's own."""
        derived = {
            "gate": next((name for name, kind in BUILT_IN.items() if isinstance(self.gate, kind)), "custom"),
            "track_overlap": self.overlap is not None,
            "overlap_momentum": None if self.overlap is None else self.overlap.momentum,
        }
        names = formats.FIELDS[formats.LATEST]
        return {name: derived[name] if name in derived else getattr(self, name) for name in names}

    def extra_repr(self) -> str:
        # The gate, the dictionary and the tracker show themselves.
        shown = [name for name in (*formats.FIELDS[formats.LATEST], "backend") if name in vars(self)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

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
        """The charts' mix, and its details if they are asked for. `tracker` and `usage` count the rows."""
        weights = Weights(self.enc_weight, self.enc_bias, self.dec_weight, self.dec_bias)
        dtype = result_dtype = autocast_dtype(x)
        # If autocast's dtype is too coarse for these charts, only the result is rounded to it.
        too_coarse = dtype in self._blurring_dtypes
        if too_coarse:
            dtype = weights.enc_weight.dtype
            x = x.to(dtype)
        frame = Frame(mask, self.shift, self.scale, self.row_origin, self.code_origin, dtype)

        if not in_detail and tracker is None and usage is None:
            mixed = self._try_in_one_call(x, weights, frame)
            if mixed is not None:
                return mixed.to(result_dtype) if too_coarse else mixed, None

        routing = self._run_gate(x, mask, self.top_k, with_entropy=in_detail, tracked=tracker is not None)
        alpha, charts = routing.alpha, routing.charts
        if tracker is not None:
            tracker.update(routing.tracked_alpha, mask, charts=routing.tracked_charts)
        activation, backend = self.decoder_activation, self.backend
        with self._without_blurring(x):
            mixed, error = mix(
                x, alpha, charts, weights, activation, backend, with_error=in_detail, frame=frame
            )
        if too_coarse:
            mixed = mixed.to(result_dtype)
        if usage is not None:
            usage.add(alpha, charts, mask)
        if error is None or routing.entropy is None:
            return mixed, None
        return mixed, AtlasOutput(mixed, alpha, error, routing.entropy, mask, charts)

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
        """The gate alone, on x [..., D] of any float dtype. It feeds no tracker."""
        return self._route(x, mask, self.top_k)

    def _route(self, x: Tensor, mask: Tensor | None, top_k: int | None) -> Route:
        self._check_input("x", x, self.dim, any_dtype=True)
        _checks.row_mask(mask, "x", x)
        x = x.to(self.centre.dtype) if x.dtype == torch.float64 else x
        alpha, charts = self._run_gate(x, None if mask is None else mask.bool(), top_k)[:2]
        return Route(alpha, charts, alpha.argmax(-1) if charts is None else charts[..., 0])

    @overload
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        return_details: Literal[False] = False,
        features: bool = True,
    ) -> Tensor: ...
    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_details: Literal[True], features: bool = True
    ) -> AtlasOutput: ...
    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_details: bool = False, features: bool = True
    ) -> Tensor | AtlasOutput:
        """Reconstruct rows.

        Args:
            x: [..., D].
            mask: [...], true for the rows that count. The others pass through unchanged.
            return_details: return the `AtlasOutput` that `atlas_loss` takes.
            features: if False, a layer that has features gives the charts' mix alone.

        Returns:
            x_hat [..., D], or the `AtlasOutput`.
        """
        self._check_input("x", x, self.dim)
        _checks.row_mask(mask, "x", x)
        mask = None if mask is None else mask.bool()
        # Neither a transformed function nor an exported program can change the layer's state.
        tracking = self.training and not (transforming() or exporting())
        learning = tracking and torch.is_grad_enabled()
        tracker = self.overlap if tracking else None
        usage = self._chart_usage if learning else None
        x_hat, details = self._mix(x, mask, return_details, tracker, usage)
        if features and self.dictionary is not None:
            x_hat, values, indices = self.dictionary(x, x_hat, mask, self.scale, self.backend)
            if learning:
                self._feature_usage.add(values, indices, mask)
        if details is None:
            return x_hat
        kind = NonNegativeOutput if self._may_be_identity and self._cannot_learn_negatives() else AtlasOutput
        return kind(x_hat, details.alpha, details.chart_error, details.entropy, details.mask, details.charts)

    def _cannot_learn_negatives(self) -> bool:
        """Whether this call may be trained on, through ReLU decoders in the identity frame."""
        if self.decoder_activation != "relu" or not torch.is_grad_enabled() or transforming() or exporting():
            return False
        # A compiled loss refuses in its forward pass, where only the mode tells training from scoring.
        return (self.training or not torch.compiler.is_compiling()) and self._trains_in_identity_frame()

    def features(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The values and the indices of the features in x [..., D], both [..., feature_k], largest first.

        A value of 0 marks a place that the row leaves unused. This feeds no tracker.
        """
        if self.dictionary is None:
            raise ValueError("features(x) needs a layer with n_features and feature_k, got one without")
        self._check_input("x", x, self.dim)
        _checks.row_mask(mask, "x", x)
        mask = None if mask is None else mask.bool()
        _, values, indices = self.dictionary(x, self._mix(x, mask)[0], mask, self.scale, self.backend)
        return values, indices

    @torch.no_grad()
    def normalize_features(self) -> None:
        """Scale each feature's decoder to unit length. Call it after each optimizer step."""
        if self.dictionary is not None:
            self.dictionary.normalize()

    def _as_sample(self, sample: Tensor) -> Tensor:
        self._check_unsharded("the layer's weight", self.enc_weight)
        if "_sharded" in vars(self):
            raise TypeError(
                "the layer's weights must be its own, got copies that FSDP has gathered and will discard. "
                "Call `initialize` and `revive` before sharding."
            )
        _checks.floats("sample", sample)
        _checks.shape("sample", sample, (*sample.shape[:-1], self.dim), "[..., D]")
        sample = sample.reshape(-1, self.dim).to(self.centre)
        initialization.check_sample(sample, self.n_charts)
        return sample

    @torch.no_grad()
    def initialize(self, sample: Tensor, *, seed: int = 0, cover: Cover | None = None) -> None:
        """Set the frame from a sample, and place the gate and the charts on it. This replaces the weights.

        A custom gate is left as it is, and each chart goes where that gate sends rows. The tracker is reset.
        If DDP holds the layer, every rank must call this. They all get one layer, from their samples joined.

        Args:
            sample: [..., D], at least `n_charts` rows of the layer's input.
            seed: for k-means, and for the features.
            cover: a built-in gate's centres, temperature and offsets, in the data's units. It skips k-means.

        Example:
            >>> layer = AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1)
            >>> layer.initialize(torch.randn(500, 3))
        """
        sample = self._as_sample(sample)
        sample, (seed, cover), group = rendezvous.agree(self, "initialize", sample, (seed, cover))
        relu = self.decoder_activation == "relu"
        state = initialization.place(sample, self.gate, self.n_charts, self.chart_dim, relu, seed, cover)
        for name, value in state.items():
            getattr(self, name).copy_(value)
        if self.dictionary is not None:
            self.dictionary.reset_parameters(torch.Generator().manual_seed(seed))
        rendezvous.follow_first_rank(self, group)
        self._note_new_frame()
        self._reset_statistics()

    @torch.no_grad()
    def revive(self, sample: Tensor, *, optimizer: torch.optim.Optimizer | None = None, seed: int = 0) -> int:
        """Move the dead charts and features to where the error on a sample is largest.

        One is dead if training has not used it for long enough, and the sample does not use it either. Under
        a custom gate only features move. If DDP holds the layer, every rank must call this.

        Args:
            sample: [..., D], the layer's current input: at least 8 rows for each chart, and for each
                `n_features / feature_k`.
            optimizer: the one that trains the layer. In it, what moves loses its momentum, and takes the
                others' mean step size. By default it is looked for, which takes a little longer.
            seed: for drawing the rows to move to.

        Returns:
            How many charts and features moved.

        Example:
            >>> if step % 100 == 0:
            ...     layer.revive(recent_inputs, optimizer=optimizer)
        """
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or None, got {type(optimizer).__name__}"
            )
        sample = self._as_sample(sample)
        self._check_precision(self.enc_weight.dtype)
        sample, seed, group = rendezvous.agree(self, "revive", sample, seed)
        revival.check_sample_size(self, sample)
        count = revival.revive_on_sample(self, sample, optimizer, seed, group)
        rendezvous.follow_first_rank(self, group)
        return count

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
        layer = checkpoint.load(cls, hub.locate(folder_or_hub_id, hub_options), gate, backend)
        return layer.to(device=device, dtype=dtype).eval()
