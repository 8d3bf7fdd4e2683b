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
    """A layer of m small autoencoders (charts), mixed by a softmax gate. It maps `[..., D]` to `[..., D]`.

    The gate gives a row x a weight alpha_i on each chart. Chart i encodes x as d coordinates, and decodes
    those as y_i. The layer returns `x_hat = sum_i alpha_i y_i`.

    Call `initialize` on a sample of the data before you train the layer to reconstruct it, or let `train` do
    so. That sets the layer's *frame*: the charts then work on `(x - shift) / scale`, which their ReLU
    decoders can reach. Until then, a ReLU decoder cannot give a negative value. The output and the losses are
    always in the data's units.

    The gate runs in at least float32, under autocast and in a 16-bit model too. If the data lies in pieces so
    far apart that 16 bits would blur one of them, a cast leaves the weights in float32 as well. The layer
    then still takes and returns 16-bit rows.

    Args:
        dim: D, the width of a row.
        n_charts: m, the number of charts.
        chart_dim: d, the number of coordinates that a chart gives a row.
        hidden_dim: by default a chart is flat, like a piece of a plane. A width h gives each decoder a hidden
            layer of h units, so that its chart can curve. The kernels need d + h to be at most 128.
        gate: how rows are assigned to charts. "distance" has the logits `-|x - c_i|^2 / temperature`, with
            trainable centres c_i. "linear" has affine logits. Or give your own module from `[..., D]` to
            logits `[..., m]`. It sees the rows centred and scaled.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.
        top_k: if given, a row uses only the k charts with the largest weights, scaled to add up to 1. The
            other charts are not computed. With k = 1, the gate gets no gradient.
        n_features: if given, add a top-k sparse autoencoder with this many features, F. It reconstructs
            what the charts leave of a row.
        feature_k: how many features a row uses. Give it together with `n_features`.
        track_overlap: whether to keep the charts' overlap matrix, from which `read_topology` reads the data's
            shape. Each call in training mode adds to it. It uses at least 4 charts of each row, even with a
            smaller `top_k`.
        overlap_momentum: how fast that matrix forgets old rows, as `momentum` in `OverlapTracker`. At 0.05 it
            remembers about 5,000 rows, or 80 for each chart if that is more. None forgets nothing, so the
            overlaps of an untrained gate stay in it.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.
        device: the parameters' device, as for `nn.Linear`.
        dtype: the parameters' dtype, as for `nn.Linear`.

    Attributes:
        enc_weight: the encoders' weights, `[m, d, D]`.
        enc_bias: the encoders' biases, `[m, d]`.
        dec_weight: the decoders' weights, `[m, D, d]`, or `[m, D, d + h]` with `hidden_dim`.
        dec_bias: the decoders' biases, `[m, D]`.
        hidden_weight: only with `hidden_dim`, the hidden layers' weights, `[m, h, d]`.
        hidden_bias: only with `hidden_dim`, the hidden layers' biases, `[m, h]`.
        shift: the frame's origin, `[D]`.
        scale: the frame's unit, a scalar. It is the root mean square distance of the data from their mean.
        gate: the gate's module. A forward hook on it sees the logits of all charts, `[..., m]`.
        overlap: the `OverlapTracker`, or None without `track_overlap`.
        dictionary: the features' module, or None without features. It has `enc_weight` `[F, D]`, `enc_bias`
            `[F]` and `dec_weight` `[F, D]`.

    Example:
        >>> x = torch.randn(1000, 48)
        >>> layer = fastatlas.AtlasAutoencoder(dim=48, n_charts=16, chart_dim=4)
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
        """The number of features that the layer has.

        Returns:
            That number, or None for a layer without features.

        Example:
            >>> fastatlas.AtlasAutoencoder(16, n_charts=4, chart_dim=2, n_features=64, feature_k=3).n_features
            64
        """
        return None if self.dictionary is None else len(self.dictionary.enc_bias)

    @property
    def feature_k(self) -> int | None:
        """The number of features that each row uses.

        Returns:
            That number, or None for a layer without features.

        Example:
            >>> fastatlas.AtlasAutoencoder(16, n_charts=4, chart_dim=2, n_features=64, feature_k=3).feature_k
            3
        """
        return None if self.dictionary is None else self.dictionary.top_k

    def reset_parameters(self) -> None:
        """Draw new random weights, undo `initialize`, and empty the tracker.

        For a layer that was built on the meta device, call this after `to_empty`.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1, device="meta")
            >>> layer.to_empty(device="cpu").reset_parameters()
            >>> layer(torch.rand(100, 3)).shape
            torch.Size([100, 3])
        """
        self._reset_charts()
        for module in self.gate.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        if self.dictionary is not None:
            self.dictionary.reset_parameters()
        self._reset_statistics()

    def _is_untouched(self) -> bool:
        """Whether the weights that `initialize` would replace are still random. This waits for the device."""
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
        """Reconstruct rows. In training mode, this also adds them to the layer's tracker, if it has one.

        The backward pass reads x, so write `x = x + layer(x)` and not `x += layer(x)`. Second derivatives
        need `backend="reference"`.

        Args:
            x: the rows, `[..., D]`. They have the layer's dtype, unless autocast is on.
            mask: `[...]`, bool or 0/1, true for the rows that count. The others are returned unchanged.
                Nothing in them, not even NaN, reaches the loss, the tracker or a parameter's gradient.
            return_details: whether to return the `AtlasOutput` that `atlas_loss` takes.
            features: if False, a layer that has features gives the charts' mix alone.

        Returns:
            The reconstruction x_hat `[..., D]`, in the dtype that `nn.Linear` would return. With
                `return_details`, an `AtlasOutput` that holds it.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.randn(4, 25, 3)
            >>> layer.initialize(x)
            >>> mask = torch.arange(25).expand(4, 25) < 20  # the last five tokens are padding
            >>> x_hat = layer(x, mask)
            >>> torch.equal(x_hat[~mask], x[~mask])
            True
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
        """Find the features that each row uses. This does not add the rows to the tracker.

        Args:
            x: the rows, `[..., D]`.
            mask: `[...]`, true for the rows that count.

        Returns:
            The pair (values, indices), both `[..., feature_k]`. The values are in units of `layer.scale`,
                with the largest first. A value of 0 marks an unused place, as in every masked row. The
                indices are int64.

        Raises:
            ValueError: if the layer has no features.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(16, n_charts=4, chart_dim=2, n_features=64, feature_k=3)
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
        """Scale each feature's decoder direction to unit length. A layer without features stays as it is.

        In your own training loop, call this after each optimizer step. Without it, features learn much less.

        Example:
            >>> layer = fastatlas.AtlasAutoencoder(16, n_charts=4, chart_dim=2, n_features=64, feature_k=3)
            >>> layer.normalize_features()
            >>> torch.allclose(layer.dictionary.dec_weight.norm(dim=1), torch.ones(64))
            True
        """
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
        """Fit the layer's starting weights to a sample of its input. This replaces the weights that it has.

        It sets the frame, places the gate by k-means, and fits each chart by PCA of the rows near it. It
        draws the features at random, and empties the tracker. Curved charts start flat. A custom gate stays
        as it is, and each chart goes where that gate sends rows.

        Rows that lie very far from the rest, such as a language model's first tokens, do not decide the
        frame. Those that form a cluster get charts of their own, and scattered ones get none.

        Under DDP, call this on every rank together. All ranks get the same layer, from their samples joined.
        Under FSDP, call it before sharding.

        Args:
            sample: at least `n_charts` rows, `[..., D]`.
            seed: the seed for k-means, the hidden layers and the features.
            cover: a `Cover` with your own centres for a built-in gate, in the data's units. It takes the
                place of k-means.

        Raises:
            ValueError: if the sample has too few rows, holds NaN or infinity, or has rows that are all equal.
            RuntimeError: under DDP, if the other ranks do not call it within 20 seconds. Nothing changes.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=2), torch.randn(500, 3)
            >>> layer.initialize(x)
            >>> bool((layer(x) - x).var() < 0.5 * x.var())  # it already explains most of the variance
            True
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
        """Move the charts and features that are no longer used to where the error on a sample is largest.

        When a layer's input moves during training, charts lose their rows, and with them their gradient.
        `train` revives them by itself. In your own loop, call this every 100 steps or so.

        A chart or feature moves only if it is *dead* by both of these tests:

        - Training has not used it for half of the run so far, or for 1,000,000 rows if that is less. A chart
          waits at least `16 * n_charts` rows. A feature waits at least 50,000 rows, and at least
          `256 * n_features / feature_k`. A row uses a chart if it gives it a weight above 0.1.
        - The sample does not use it. Such a chart is no row's main chart, and has under 5% of the mean
          chart's weight.

        Training means any call in training mode with gradients on. Nothing waits in a layer that has trained
        on at most twice the sample's rows since `initialize`. A state dict does not hold the counts, so in a
        loaded layer they start again. Its charts then wait 50,000 rows too, unless half of them are unused.

        A chart that moves loses its overlaps in the tracker. Under a custom gate, only features move. Under
        DDP, call this on every rank together. A layer that FSDP has sharded is refused.

        Args:
            sample: rows of the layer's current input, `[..., D]`. Give at least `8 * n_charts` rows, and at
                least `8 * n_features / feature_k`.
            optimizer: the optimizer that trains the layer. The weights that move lose their momentum in it,
                and take the others' mean step size. By default the process is searched for it, which takes
                a little longer.
            seed: the seed for drawing the rows to move to.

        Returns:
            How many charts and features moved.

        Raises:
            ValueError: if the sample has too few rows, or holds NaN or infinity.
            RuntimeError: under DDP, if the other ranks do not call it within 20 seconds. Nothing changes.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1), torch.randn(500, 3)
            >>> layer.initialize(x)
            >>> optimizer = torch.optim.Adam(layer.parameters())
            >>> layer.revive(x, optimizer=optimizer)
            0
            >>> layer.revive(x + 10, optimizer=optimizer) > 0  # the input has left most charts behind
            True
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
