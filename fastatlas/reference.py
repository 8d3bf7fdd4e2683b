"""The method in plain PyTorch, written as its formulas: any device, any float dtype, any derivative.

A row x has width D. There are m charts, each with codes of width d. Chart i has an encoder (We_i, be_i) and a
decoder (Wd_i, bd_i). Each function has a fused twin of the same name in `fastatlas.ops`.

The formulas make the large tensors that the kernels avoid, such as every chart's output `[..., m, D]`. So
each goes through `in_blocks`, which gives the formula's own result, but computes it for a few rows at a time.
"""

from typing import Any

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._blocks import in_blocks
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
    """Weigh the charts for each row, `alpha = softmax(x @ weight.T + bias)`.

    Args:
        x: the rows, `[..., D]`.
        weight: a row of weights for each chart, `[m, D]`.
        bias: a bias for each chart, `[m]`, or None.
        top_k: if given, take the softmax over only each row's k largest logits.

    Returns:
        alpha `[..., m]`, and None. With `top_k`, alpha `[..., k]` and the indices `[..., k]` of its charts.

    Example:
        >>> fastatlas.reference.gate(torch.tensor([[1.0, 1.0]]), torch.eye(2), None)
        (tensor([[0.5000, 0.5000]]), None)
    """
    _checks.gate(x, weight, bias, top_k)
    dtype = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)

    def formula(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        logits = exact_linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        charts = None
        if top_k is not None:
            logits, charts = _largest(logits, top_k)
        return _trimmed(logits).softmax(-1), charts

    return in_blocks(formula, [x], [weight, bias], held_per_row=weight.shape[0])


def _encode(
    x: Tensor, charts: Tensor | None, enc_weight: Tensor, enc_bias: Tensor, origin: Tensor | None = None
) -> Tensor:
    """xi_i = relu(We_i x + be_i) for every chart, [..., m, d], or for each row's `charts`, [..., k, d]."""
    if charts is not None:
        return torch.relu(affine_by_chart(x[..., None, :], charts, enc_weight, enc_bias, origin))
    codes = torch.einsum("...D,mdD->...md", x, enc_weight)
    return torch.relu(codes + enc_bias.to(codes.dtype))


def _decode(
    codes: Tensor,
    charts: Tensor | None,
    dec_weight: Tensor,
    dec_bias: Tensor,
    activation: str,
    origin: Tensor | None = None,
) -> Tensor:
    """y_i = relu(Wd_i xi_i + bd_i) for every chart, [..., m, D], or for each row's `charts`, [..., k, D]."""
    if charts is None:
        y = torch.einsum("...md,mDd->...mD", codes.to(autocast_dtype(dec_weight)), dec_weight)
        y = y + dec_bias.to(y.dtype)
    else:
        y = affine_by_chart(codes, charts, dec_weight, dec_bias, origin)
    return torch.relu(y) if activation == "relu" else y


def _recombine(alpha: Tensor, y: Tensor) -> Tensor:
    """x_hat = sum_i alpha_i y_i."""
    return (alpha[..., None] * y).sum(-2).to(y.dtype)


def _chart_error(x: Tensor, alpha: Tensor, y: Tensor) -> Tensor:
    """sum_i alpha_i |y_i - x|^2."""
    squared = (at_least_float32(y) - x[..., None, :]).square().sum(-1)
    return (alpha.to(squared.dtype) * squared).sum(-1)


def _mix(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    activation: str,
    *,
    with_error: bool,
    origins: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> tuple[Tensor, Any]:
    """x_hat, and the chart error or None. A routed layer gives the row and code `origins` of its `Frame`."""
    row_origin, code_origin = origins

    def formula(x: Tensor, alpha: Tensor, charts: Tensor | None, *weights: Tensor) -> tuple[Tensor, Any]:
        enc_weight, enc_bias, dec_weight, dec_bias = weights
        codes = _encode(x, charts, enc_weight, enc_bias, row_origin)
        y = _decode(codes, charts, dec_weight, dec_bias, activation, code_origin)
        return _recombine(alpha, y), _chart_error(x, alpha, y) if with_error else None

    widest = max(weights.dec_weight.shape[1:])  # of D and d
    return in_blocks(formula, [x, alpha, charts], weights, held_per_row=alpha.shape[-1] * widest)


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
    """Pass each row through every chart, and mix the outputs.

    `x_hat = sum_i alpha_i y_i`, where `y_i = relu(Wd_i relu(We_i x + be_i) + bd_i)`.

    Args:
        x: the rows, `[..., D]`.
        alpha: each row's weights on the charts, `[..., m]`.
        enc_weight: We, `[m, d, D]`.
        enc_bias: be, `[m, d]`.
        dec_weight: Wd, `[m, D, d]`.
        dec_bias: bd, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.

    Returns:
        x_hat, `[..., D]`.

    Example:
        >>> encoders = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]]), torch.zeros(2, 1)  # chart i keeps column i
        >>> decoders = encoders[0].mT, torch.zeros(2, 2)
        >>> x, alpha = torch.tensor([[2.0, 4.0]]), torch.tensor([[0.5, 0.5]])
        >>> fastatlas.reference.atlas_mix(x, alpha, *encoders, *decoders)
        tensor([[1., 2.]])
    """
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.mix(x, alpha, None, weights, decoder_activation)
    return _mix(x, alpha, None, weights, decoder_activation, with_error=False)[0]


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
    """Run `atlas_mix`, and also find each row's chart error, `sum_i alpha_i |y_i - x|^2`.

    Args:
        x: the rows, `[..., D]`.
        alpha: each row's weights on the charts, `[..., m]`.
        enc_weight: We, `[m, d, D]`.
        enc_bias: be, `[m, d]`.
        dec_weight: Wd, `[m, D, d]`.
        dec_bias: bd, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.

    Returns:
        x_hat `[..., D]`, and the chart error `[...]` in at least float32.

    Example:
        >>> encoders = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]]), torch.zeros(2, 1)  # chart i keeps column i
        >>> decoders = encoders[0].mT, torch.zeros(2, 2)
        >>> x, alpha = torch.tensor([[2.0, 4.0]]), torch.tensor([[0.5, 0.5]])
        >>> fastatlas.reference.atlas_mix_with_error(x, alpha, *encoders, *decoders)
        (tensor([[1., 2.]]), tensor([10.]))
    """
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.mix(x, alpha, None, weights, decoder_activation)
    return _mix(x, alpha, None, weights, decoder_activation, with_error=True)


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
    """Run `atlas_mix` with weights on only k charts of each row, and zero on the others.

    Args:
        x: the rows, `[..., D]`.
        alpha: each row's weights on its k charts, `[..., k]`.
        charts: the indices of those charts, `[..., k]`.
        enc_weight: We, `[m, d, D]`.
        enc_bias: be, `[m, d]`.
        dec_weight: Wd, `[m, D, d]`.
        dec_bias: bd, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.

    Returns:
        x_hat, `[..., D]`.

    Example:
        >>> encoders = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]]), torch.zeros(2, 1)  # chart i keeps column i
        >>> decoders = encoders[0].mT, torch.zeros(2, 2)
        >>> x, alpha, charts = torch.tensor([[2.0, 4.0]]), torch.ones(1, 1), torch.tensor([[1]])
        >>> fastatlas.reference.routed_mix(x, alpha, charts, *encoders, *decoders)
        tensor([[0., 4.]])
    """
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.tensor("charts", charts)
    _checks.mix(x, alpha, charts, weights, decoder_activation)
    return _mix(x, alpha, charts, weights, decoder_activation, with_error=False)[0]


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
    """Run `routed_mix`, and also find each row's chart error, `sum_i alpha_i |y_i - x|^2`.

    Args:
        x: the rows, `[..., D]`.
        alpha: each row's weights on its k charts, `[..., k]`.
        charts: the indices of those charts, `[..., k]`.
        enc_weight: We, `[m, d, D]`.
        enc_bias: be, `[m, d]`.
        dec_weight: Wd, `[m, D, d]`.
        dec_bias: bd, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.

    Returns:
        x_hat `[..., D]`, and the chart error `[...]` in at least float32.

    Example:
        >>> encoders = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]]), torch.zeros(2, 1)  # chart i keeps column i
        >>> decoders = encoders[0].mT, torch.zeros(2, 2)
        >>> x, alpha, charts = torch.tensor([[2.0, 4.0]]), torch.ones(1, 1), torch.tensor([[1]])
        >>> fastatlas.reference.routed_mix_with_error(x, alpha, charts, *encoders, *decoders)
        (tensor([[0., 4.]]), tensor([4.]))
    """
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    _checks.tensor("charts", charts)
    _checks.mix(x, alpha, charts, weights, decoder_activation)
    return _mix(x, alpha, charts, weights, decoder_activation, with_error=True)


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
    """Decode given codes and mix them, `x_hat = sum_i alpha_i y_i` with `y_i = relu(Wd_i code_i + bd_i)`.

    Args:
        codes: each chart's code, `[..., m, d]`, or `[..., k, d]` with `charts`.
        alpha: each row's weights on the charts, `[..., m]`, or `[..., k]` with `charts`.
        dec_weight: Wd, `[m, D, d]`.
        dec_bias: bd, `[m, D]`.
        charts: the indices of each row's k charts, `[..., k]`. None uses all m.
        x: the rows, `[..., D]`. Give them to get the chart error, `sum_i alpha_i |y_i - x|^2`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.

    Returns:
        x_hat `[..., D]`, and the chart error `[...]`. The error is None if x was not given.

    Example:
        >>> decoders = torch.eye(2)[..., None], torch.zeros(2, 2)  # chart i writes column i
        >>> codes, alpha = torch.tensor([[[2.0], [4.0]]]), torch.tensor([[0.5, 0.5]])
        >>> fastatlas.reference.decode_mix(codes, alpha, *decoders)
        (tensor([[1., 2.]]), None)
    """
    _checks.decode_mix(codes, alpha, charts, dec_weight, dec_bias, x, decoder_activation)

    def formula(
        alpha: Tensor, codes: Tensor, charts: Tensor | None, x: Tensor | None, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        y = _decode(codes, charts, weight, bias, decoder_activation)
        return _recombine(alpha, y), None if x is None else _chart_error(x, alpha, y)

    held_per_row = alpha.shape[-1] * dec_weight.shape[1]
    return in_blocks(formula, [alpha, codes, charts, x], [dec_weight, dec_bias], held_per_row)


def top_features(
    x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor, *, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Rebuild each row from k of F features.

    `y = sum_j v_j Wd_j`, over the k largest values `v_j = relu(We_j x + be_j)`.

    Args:
        x: the rows, `[..., D]`.
        enc_weight: We, `[F, D]`.
        enc_bias: be, `[F]`.
        dec_weight: Wd, `[F, D]`.
        top_k: k, the number of features that a row uses.

    Returns:
        y `[..., D]`, the values `[..., k]` with the largest first, and the features' indices `[..., k]`.

    Example:
        >>> x, directions = torch.tensor([[3.0, 1.0, 2.0]]), torch.eye(3)
        >>> fastatlas.reference.top_features(x, directions, torch.zeros(3), directions, top_k=2)
        (tensor([[3., 0., 2.]]), tensor([[3., 2.]]), tensor([[0, 2]]))
    """
    _checks.features(x, enc_weight, enc_bias, dec_weight, top_k)
    dtype = torch.promote_types(torch.promote_types(x.dtype, enc_weight.dtype), torch.float32)

    def formula(x: Tensor, enc_weight: Tensor, enc_bias: Tensor, dec_weight: Tensor) -> tuple[Tensor, ...]:
        values, indices = _largest(exact_linear(x.to(dtype), enc_weight, enc_bias), top_k)
        values = values.relu()
        directions = torch.nn.functional.embedding(indices, dec_weight)  # [..., k, D]
        return (values[..., None] * directions).sum(-2), values, indices

    n_features, dim = enc_weight.shape
    weights = [enc_weight.to(dtype), enc_bias.to(dtype), dec_weight.to(dtype)]
    return in_blocks(formula, [x], weights, held_per_row=max(n_features, top_k * dim))


def _overlap_sum(alpha: Tensor) -> Tensor:
    """sum over rows of min(alpha_i, alpha_j), for alpha [N, m]. A block holds a few charts i."""

    def formula(some_charts: Tensor, all_charts: Tensor) -> tuple[Tensor]:
        return (torch.minimum(some_charts[:, None, :], all_charts).sum(-1),)

    by_chart = alpha.T.contiguous()  # [m, N]
    (total,) = in_blocks(formula, [by_chart], [by_chart], held_per_row=alpha.numel())
    symmetric: Tensor = (total + total.T) / 2  # whatever the order in which a device adds
    return symmetric


def overlap(alpha: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """Measure how much each pair of charts overlaps, `W[i, j] = mean over rows of min(alpha_i, alpha_j)`.

    Args:
        alpha: each row's weights on the charts, `[..., m]`.
        mask: `[...]`, true for the rows that count. W is zero if none does.

    Returns:
        The overlap matrix W, `[m, m]`.

    Example:
        >>> fastatlas.reference.overlap(torch.tensor([[1.0, 0.0], [0.5, 0.5]])).tolist()
        [[0.75, 0.25], [0.25, 0.25]]
    """
    _checks.weighted_rows(alpha, mask)
    alpha = at_least_float32(alpha).reshape(-1, alpha.shape[-1])
    counts = torch.ones_like(alpha[:, 0], dtype=torch.bool) if mask is None else mask.bool().reshape(-1)
    alpha = torch.where(counts[:, None], alpha, 0)
    return _overlap_sum(alpha) / counts.sum().clamp(min=1)
