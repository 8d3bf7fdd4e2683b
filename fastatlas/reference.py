"""The method in plain PyTorch, written as its formulas: any device, any float dtype, any derivative.

Shapes: x [..., D], alpha [..., m], enc_weight [m, d, D], enc_bias [m, d], dec_weight [m, D, d] and
dec_bias [m, D]. These functions hold the [..., m, D] and [..., m, m] tensors that the kernels avoid.
The routed ones hold [..., k, D]. Their twins in `fastatlas.ops` document the arguments, with examples.
"""

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._grouped import affine_by_chart
from fastatlas._torch import at_least_float32, autocast_dtype, exact_linear
from fastatlas_kernels.interface import NEGLIGIBLE_LOGIT, Weights

__all__ = [
    "atlas_mix",
    "atlas_mix_with_error",
    "decode_mix",
    "gate",
    "overlap",
    "routed_mix",
    "routed_mix_with_error",
    "top_features",
]


# Its exponential is 0, but unlike -inf it keeps the entropy's 0 * log 0 and its gradient at 0.
_RULED_OUT_LOGIT = -1e4


def _largest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, with an order for ties: the lower index comes first. NaN ranks as infinity."""
    ranked = logits.detach().nan_to_num(torch.inf, torch.inf, -torch.inf)
    kth_largest = ranked.topk(k).values[..., -1:]
    # Take all that beat the k-th largest, and then those that equal it. In each kind, lower indices first.
    reversed_index = torch.arange(ranked.shape[-1], 0, -1, dtype=torch.int32, device=ranked.device)
    priority = reversed_index * (ranked >= kth_largest) + reversed_index[0] * (ranked > kth_largest)
    charts = priority.topk(k).indices
    order = ranked.gather(-1, charts).argsort(dim=-1, descending=True, stable=True)
    charts = charts.gather(-1, order)
    return logits.gather(-1, charts), charts


def _trimmed(logits: Tensor) -> Tensor:
    """Logits with the same softmax, except that negligible weights become exactly 0."""
    below_best = logits - logits.detach().amax(-1, keepdim=True)
    return torch.threshold(below_best, NEGLIGIBLE_LOGIT, _RULED_OUT_LOGIT)


def gate(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, top_k: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """alpha = softmax(x @ weight.T + bias) and None; or that of the `top_k` largest, and their charts."""
    _checks.gate(x, weight, bias, top_k)
    dtype = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    logits = exact_linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    charts = None
    if top_k is not None:
        logits, charts = _largest(logits, top_k)
    return _trimmed(logits).softmax(-1), charts


def _chart_outputs(x: Tensor, weights: Weights, activation: str) -> Tensor:
    """xi_i = relu(We_i x + be_i), then y_i = relu(Wd_i xi_i + bd_i): [..., m, D]."""
    codes = torch.einsum("...D,mdD->...md", x, weights.enc_weight)
    codes = torch.relu(codes + weights.enc_bias.to(codes.dtype))
    y = torch.einsum("...md,mDd->...mD", codes, weights.dec_weight)
    y = y + weights.dec_bias.to(y.dtype)
    return torch.relu(y) if activation == "relu" else y


def _routed_outputs(
    x: Tensor,
    charts: Tensor,
    weights: Weights,
    activation: str,
    row_origin: Tensor | None = None,
    code_origin: Tensor | None = None,
) -> Tensor:
    """The same for only each row's `charts`: [..., k, D]. The origins are those of a layer's `Frame`."""
    codes = affine_by_chart(x[..., None, :], charts, weights.enc_weight, weights.enc_bias, row_origin)
    y = affine_by_chart(torch.relu(codes), charts, weights.dec_weight, weights.dec_bias, code_origin)
    return torch.relu(y) if activation == "relu" else y


def _decode(
    codes: Tensor, charts: Tensor | None, dec_weight: Tensor, dec_bias: Tensor, activation: str
) -> Tensor:
    """y_i = relu(Wd_i xi_i + bd_i) for every chart, [..., m, D], or for each row's `charts`, [..., k, D]."""
    if charts is None:
        y = torch.einsum("...md,mDd->...mD", codes.to(autocast_dtype(dec_weight)), dec_weight)
        y = y + dec_bias.to(y.dtype)
    else:
        y = affine_by_chart(codes, charts, dec_weight, dec_bias, None)
    return torch.relu(y) if activation == "relu" else y


def _recombine(alpha: Tensor, y: Tensor) -> Tensor:
    """x_hat = sum_i alpha_i y_i."""
    return (alpha[..., None] * y).sum(-2).to(y.dtype)


def _chart_error(x: Tensor, alpha: Tensor, y: Tensor) -> Tensor:
    """sum_i alpha_i |y_i - x|^2."""
    squared = (at_least_float32(y) - x[..., None, :]).square().sum(-1)
    return (alpha.to(squared.dtype) * squared).sum(-1)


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
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.mix(x, alpha, None, weights, decoder_activation)
    return _recombine(alpha, _chart_outputs(x, weights, decoder_activation))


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
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.mix(x, alpha, None, weights, decoder_activation)
    y = _chart_outputs(x, weights, decoder_activation)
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
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.tensor("charts", charts)
    _checks.mix(x, alpha, charts, weights, decoder_activation)
    return _recombine(alpha, _routed_outputs(x, charts, weights, decoder_activation))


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
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.tensor("charts", charts)
    _checks.mix(x, alpha, charts, weights, decoder_activation)
    y = _routed_outputs(x, charts, weights, decoder_activation)
    return _recombine(alpha, y), _chart_error(x, alpha, y)


def decode_mix(
    codes: Tensor,
    alpha: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    charts: Tensor | None = None,
    x: Tensor | None = None,
    decoder_activation: str = "relu",
) -> tuple[Tensor, Tensor | None]:
    """Decode each chart's codes and mix the results by alpha. With x, also each row's chart error."""
    _checks.decode_mix(codes, alpha, charts, dec_weight, dec_bias, x, decoder_activation)
    y = _decode(codes, charts, dec_weight, dec_bias, decoder_activation)
    return _recombine(alpha, y), None if x is None else _chart_error(x, alpha, y)


def top_features(
    x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor, *, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The `top_k` largest v_j = relu(We_j . x + be_j): sum_j v_j Wd_j, those v_j, and their indices j."""
    _checks.features(x, enc_weight, enc_bias, dec_weight, top_k)
    dtype = torch.promote_types(torch.promote_types(x.dtype, enc_weight.dtype), torch.float32)
    values, indices = _largest(exact_linear(x.to(dtype), enc_weight.to(dtype), enc_bias.to(dtype)), top_k)
    values = values.relu()
    directions = torch.nn.functional.embedding(indices, dec_weight.to(dtype))
    return (values[..., None] * directions).sum(-2), values, indices


def overlap(alpha: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """w_ij = the mean of min(alpha_i, alpha_j) over the rows that count, and 0 if none does."""
    _checks.weighted_rows(alpha, mask)
    alpha = at_least_float32(alpha).reshape(-1, alpha.shape[-1])
    counts = torch.ones_like(alpha[:, 0], dtype=torch.bool) if mask is None else mask.bool().reshape(-1)
    alpha = torch.where(counts[:, None], alpha, 0)
    return torch.minimum(alpha[:, :, None], alpha[:, None, :]).sum(0) / counts.sum().clamp(min=1)
