"""Features: a sparse code for the residual, which is a row minus the charts' mix."""

import torch
from torch import Tensor, nn

from fastatlas import _checks, ops
from fastatlas._torch import at_least_float32
from fastatlas.layer.untouched import RandomlyInitialized

# A new feature's encoder, as a multiple of its unit decoder. At 1, a row's k features would overshoot it.
ENCODER_GAIN = 0.5


def check_sizes(n_features: int | None, feature_k: int | None) -> None:
    if (n_features is None) != (feature_k is None):
        raise ValueError(
            f"n_features and feature_k must be given together, got {n_features!r} and {feature_k!r}"
        )
    if n_features is not None:
        _checks.positive_int("n_features", n_features)
        _checks.top_k(feature_k, n_features, "feature_k", "n_features")


class Dictionary(RandomlyInitialized):
    """F features, each a row of `enc_weight` and of `dec_weight` [F, D]. They work in the frame's units."""

    def __init__(
        self,
        dim: int,
        n_features: int,
        top_k: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.top_k = int(top_k)
        self.enc_weight = nn.Parameter(torch.empty(n_features, dim, device=device, dtype=dtype))
        self.enc_bias = nn.Parameter(torch.empty(n_features, device=device, dtype=dtype))
        self.dec_weight = nn.Parameter(torch.empty(n_features, dim, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Random directions of unit length. A CPU `generator` gives the same ones on every device."""
        decoder = self.dec_weight
        if decoder.is_meta:  # its arithmetic would import torch's compiler, on every save and load
            return
        drawn = decoder if generator is None else torch.empty_like(decoder, device="cpu")
        decoder.copy_(nn.init.normal_(drawn, generator=generator))
        self.normalize()
        self.enc_weight.copy_(decoder).mul_(ENCODER_GAIN)
        self.enc_bias.zero_()
        self._mark_as_random()

    def normalize(self) -> None:
        decoder = self.dec_weight
        decoder.div_(decoder.norm(dim=1, keepdim=True).clamp(min=torch.finfo(decoder.dtype).tiny))

    def extra_repr(self) -> str:
        return f"n_features={len(self.enc_bias)}, feature_k={self.top_k}"

    def forward(
        self, x: Tensor, mixed: Tensor, mask: Tensor | None, scale: Tensor, backend: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`mixed` plus the features of x - mixed, and their values and indices. A masked row has none."""
        scale = scale.clone()  # DDP may overwrite a buffer before backward
        base = at_least_float32(mixed)
        excess = base - x  # negated below, together with the scaling, which spares backward a pass
        if mask is not None:
            excess = torch.where(mask[..., None], excess, 0)
        rows, values, indices = ops.top_features(
            excess.mul_(-scale.reciprocal()),
            self.enc_weight,
            self.enc_bias,
            self.dec_weight,
            top_k=self.top_k,
            backend=backend,
        )
        x_hat = torch.addcmul(base, rows, scale).to(mixed.dtype)
        if mask is not None:
            x_hat = torch.where(mask[..., None], x_hat, mixed)
            values = torch.where(mask[..., None], values, 0)
        return x_hat, values, indices
