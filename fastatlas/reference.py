"""The method in plain PyTorch, written as its formulas: any device, any float dtype, any derivative.

Shapes: x [..., D], alpha [..., m], enc_weight [m, d, D], enc_bias [m, d], dec_weight [m, D, d] and
dec_bias [m, D]. These functions hold the [..., m, D] and [..., m, m] tensors that the kernels avoid.
"""

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._precision import at_least_float32

__all__ = [
    "atlas_mix",
    "atlas_mix_with_error",
    "overlap",
    "routed_mix",
    "routed_mix_with_error",
]


def _chart_outputs(
    x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor, dec_bias: Tensor, activation: str
) -> Tensor:
    """xi_i = relu(We_i x + be_i), then y_i = relu(Wd_i xi_i + bd_i): [..., m, D]."""
    codes = torch.einsum("...D,mdD->...md", x, enc_weight)
    codes = torch.relu(codes + enc_bias.to(codes.dtype))
    y = torch.einsum("...md,mDd->...mD", codes, dec_weight)
    y = y + dec_bias.to(y.dtype)
    return torch.relu(y) if activation == "relu" else y


def _recombine(alpha: Tensor, y: Tensor) -> Tensor:
    """x_hat = sum_i alpha_i y_i."""
    return (alpha[..., None] * y).sum(-2).to(y.dtype)


def _chart_error(x: Tensor, alpha: Tensor, y: Tensor) -> Tensor:
    """sum_i alpha_i |y_i - x|^2."""
    squared = (at_least_float32(y) - x[..., None, :]).square().sum(-1)
    return (alpha.to(squared.dtype) * squared).sum(-1)


def _spread(alpha: Tensor, charts: Tensor, n_charts: int) -> Tensor:
    """The dense weights [..., m] that are `alpha` at `charts` and zero elsewhere."""
    return alpha.new_zeros((*alpha.shape[:-1], n_charts)).scatter_add(-1, charts.long(), alpha)


def atlas_mix(
    x: Tensor,
    alpha: Tensor,
    enc_weight: Tensor,
    enc_bias: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    decoder_activation: str = "relu",
) -> Tensor:
    """Pass x through every chart and mix the results by alpha."""
    weights = enc_weight, enc_bias, dec_weight, dec_bias
    _checks.mix(x, alpha, None, weights, decoder_activation)
    return _recombine(alpha, _chart_outputs(x, *weights, decoder_activation))


def atlas_mix_with_error(
    x: Tensor,
    alpha: Tensor,
    enc_weight: Tensor,
    enc_bias: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    decoder_activation: str = "relu",
) -> tuple[Tensor, Tensor]:
    """`atlas_mix`, and each row's chart error in at least float32."""
    weights = enc_weight, enc_bias, dec_weight, dec_bias
    _checks.mix(x, alpha, None, weights, decoder_activation)
    y = _chart_outputs(x, *weights, decoder_activation)
    return _recombine(alpha, y), _chart_error(x, alpha, y)


def routed_mix(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor,
    enc_weight: Tensor,
    enc_bias: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    decoder_activation: str = "relu",
) -> Tensor:
    """`atlas_mix` with weight alpha [..., k] on the charts [..., k] and zero on the others."""
    weights = enc_weight, enc_bias, dec_weight, dec_bias
    _checks.tensor("charts", charts)
    _checks.mix(x, alpha, charts, weights, decoder_activation)
    dense = _spread(alpha, charts, enc_weight.shape[0])
    return atlas_mix(x, dense, *weights, decoder_activation=decoder_activation)


def routed_mix_with_error(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor,
    enc_weight: Tensor,
    enc_bias: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    decoder_activation: str = "relu",
) -> tuple[Tensor, Tensor]:
    """`routed_mix`, and each row's chart error in at least float32."""
    weights = enc_weight, enc_bias, dec_weight, dec_bias
    _checks.tensor("charts", charts)
    _checks.mix(x, alpha, charts, weights, decoder_activation)
    dense = _spread(alpha, charts, enc_weight.shape[0])
    return atlas_mix_with_error(x, dense, *weights, decoder_activation=decoder_activation)


def overlap(alpha: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """w_ij = the mean of min(alpha_i, alpha_j) over the rows that count, and 0 if none does."""
    _checks.weighted_rows(alpha, mask)
    alpha = at_least_float32(alpha).reshape(-1, alpha.shape[-1])
    counts = torch.ones_like(alpha[:, 0], dtype=torch.bool) if mask is None else mask.bool().reshape(-1)
    alpha = torch.where(counts[:, None], alpha, 0)
    return torch.minimum(alpha[:, :, None], alpha[:, None, :]).sum(0) / counts.sum().clamp(min=1)
