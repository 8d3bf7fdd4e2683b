"""The atlas autoencoder: building it, calling it, and placing it on data. `__init__.py` maps its parts."""

from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import exporting, transforming
from fastatlas.geometry import Cover
from fastatlas.layer import curved, formats, initialization, rendezvous, revival
from fastatlas.layer.dictionary import Dictionary, check_sizes
from fastatlas.layer.gates import BUILT_IN
from fastatlas.layer.loss import AtlasOutput, NonNegativeOutput
from fastatlas.layer.mixing import GatedCharts
from fastatlas.layer.pretrained import PretrainedMixin
from fastatlas.layer.tracker import OverlapTracker, check_momentum
from fastatlas.ops.backends import BACKENDS


class AtlasAutoencoder(GatedCharts, PretrainedMixin):
    """m small autoencoders (charts), mixed by a softmax gate. Maps [..., dim] to [..., dim].

    Args:
        dim: D, the width of a row.
        n_charts: m.
        chart_dim: d, the width of a chart's coordinates.
        hidden_dim: make the charts curved, by a hidden layer of this width in each decoder.
        gate: "distance" (trainable centres), "linear", or a module from [..., D] to logits [..., m].
        decoder_activation: "relu" or "identity".
        top_k: keep only each row's k largest weights, renormalised, and pay for only those charts.
        n_features: add this many features, to reconstruct what the charts' mix leaves of a row.
        feature_k: how many of them a row uses. Given together with `n_features`.
        track_overlap: keep `self.overlap`, an `OverlapTracker` that is fed in training mode.
        overlap_momentum: the share of that tracker's W that is replaced by every 256 rows, or every 4 * m
            rows if that is more. None forgets nothing.
        backend: "auto", "triton", "cpu" or "reference".
        device, dtype: as for `nn.Linear`.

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
        hidden_dim: int | None = None,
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
        super().__init__(dim, n_charts, chart_dim, hidden_dim, decoder_activation, device, dtype)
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
        """F, the number of features. None if the layer has none."""
        return None if self.dictionary is None else len(self.dictionary.enc_bias)

    @property
    def feature_k(self) -> int | None:
        """How many features a row uses. None if the layer has none."""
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

    def extra_repr(self) -> str:
        # The gate, the dictionary and the tracker show themselves.
        shown = [name for name in (*formats.FIELDS[formats.LATEST], "backend") if name in vars(self)]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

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

        Example:
            >>> layer, x = AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.randn(100, 3)
            >>> layer.initialize(x)
            >>> layer(x, return_details=True).alpha.shape
            torch.Size([100, 8])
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

        # The result's type tells `atlas_loss` whether it must refuse to train on negative values.
        kind = NonNegativeOutput if self._may_be_identity and self._cannot_learn_negatives() else AtlasOutput
        return kind(x_hat, details.alpha, details.chart_error, details.entropy, details.mask, details.charts)

    def _cannot_learn_negatives(self) -> bool:
        """Whether this call may be trained on, through ReLU decoders in the identity frame."""
        if self.decoder_activation != "relu" or not torch.is_grad_enabled() or transforming() or exporting():
            return False
        # A compiled loss refuses in its forward pass, where only the mode tells training from scoring.
        return (self.training or not torch.compiler.is_compiling()) and self._trains_in_identity_frame()

    def features(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Find the features that each row uses. This feeds no tracker.

        Args:
            x: [..., D].
            mask: [...], true for the rows that count.

        Returns:
            The features' values and their int64 indices, both [..., feature_k], with the largest value first.
            A row that uses fewer features has values of 0 in the remaining places. A masked row uses none.

        Example:
            >>> layer = AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2, n_features=64, feature_k=3)
            >>> values, indices = layer.features(torch.rand(100, 16))
            >>> indices.shape
            torch.Size([100, 3])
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
        """Check a sample for `initialize` or `revive`. Returns its rows [N, D], in the frame's dtype."""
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

        A custom gate is left as it is, and each chart goes where that gate sends rows. Curved charts start
        flat. The tracker is reset.

        If DDP holds the layer, every rank must call this. They all get one layer, from their samples joined.

        Args:
            sample: [..., D], at least `n_charts` rows of the layer's input.
            seed: for k-means, the hidden layers and the features.
            cover: a built-in gate's centres, temperature and offsets, in the data's units. It skips k-means.

        Example:
            >>> layer = AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1)
            >>> layer.initialize(torch.randn(500, 3))
        """
        sample = self._as_sample(sample)
        sample, (seed, cover), group = rendezvous.agree(self, "initialize", sample, (seed, cover))
        relu = self.decoder_activation == "relu"
        state = initialization.place(sample, self.gate, self.n_charts, self.chart_dim, relu, seed, cover)
        if self.hidden_dim is not None:
            state = curved.starting_flat(state, self.hidden_dim, torch.Generator().manual_seed(seed))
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
            >>> layer, x = AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.randn(500, 3)
            >>> layer.initialize(x)
            >>> optimizer = torch.optim.Adam(layer.parameters())
            >>> layer.revive(x, optimizer=optimizer)  # in a training loop, call it every 100 steps or so
            0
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
