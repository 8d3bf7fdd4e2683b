"""The mix of the charts, in the best plain PyTorch that we can write. A faster peer is welcome.

Each peer takes a `MixCall`, and returns x_hat and the chart error or None. All of them encode with one matmul
where they can. They unbind rather than index, since the backward pass of an index fills a whole zero tensor.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class PlainWeights(NamedTuple):
    """The weights of m charts. Only curved charts have a hidden layer, of width h."""

    enc_weight: Tensor  # [m, d, D]
    enc_bias: Tensor  # [m, d]
    dec_weight: Tensor  # [m, D, d + h]
    dec_bias: Tensor  # [m, D]
    hidden_weight: Tensor | None = None  # [m, h, d]
    hidden_bias: Tensor | None = None  # [m, h]

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


class MixCall(NamedTuple):
    x: Tensor  # [N, D]
    alpha: Tensor  # [N, m], or [N, k] with `charts`
    charts: Tensor | None  # [N, k]
    weights: PlainWeights
    relu: bool  # whether the decoders end in a ReLU
    with_error: bool


Mixed = tuple[Tensor, Tensor | None]
MixPeer = Callable[[MixCall], Mixed]


def chunk_elements(like: Tensor) -> int:
    """How large a chunk's intermediate tensor is: it should stay in cache, yet fill a GPU."""
    return 1 << 21 if like.is_cpu else 1 << 24


def _activate(y: Tensor, relu: bool) -> Tensor:
    return y.relu_() if relu else y


def _squared_distance(y: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    miss = y - x
    return (miss * miss).sum(dim, dtype=torch.float32)


# Dense


def _encode(x: Tensor, weights: PlainWeights) -> Tensor:
    """What each decoder reads of each row: [N, m, d + h]."""
    flat = functional.linear(x, weights.enc_weight.flatten(0, 1), weights.enc_bias.flatten()).relu_()
    codes: Tensor = flat.unflatten(1, weights.enc_bias.shape)
    if weights.hidden_weight is None or weights.hidden_bias is None:
        return codes
    by_chart = codes.transpose(0, 1)
    hidden = torch.baddbmm(weights.hidden_bias[:, None], by_chart, weights.hidden_weight.mT).relu_()
    return torch.cat([by_chart, hidden], 2).transpose(0, 1)


def looped(call: MixCall) -> Mixed:
    """One chart at a time."""
    x, alpha, _, weights, relu, with_error = call
    x_hat, errors = torch.zeros_like(x), []
    shares = alpha.to(x.dtype).T.contiguous()[:, :, None]
    by_chart = zip(_encode(x, weights).unbind(1), shares, weights.dec_weight, weights.dec_bias, strict=True)
    for codes, share, weight, bias in by_chart:
        y = _activate(functional.linear(codes, weight, bias), relu)
        x_hat.addcmul_(share, y)
        if with_error:
            errors.append(_squared_distance(y, x))
    return x_hat, (torch.stack(errors, 1) * alpha).sum(1) if with_error else None


def _decode_all(codes: Tensor, weights: PlainWeights, relu: bool) -> Tensor:
    """Every chart's output: [m, N, D]."""
    y = torch.baddbmm(weights.dec_bias[:, None], codes.transpose(0, 1), weights.dec_weight.mT)
    return _activate(y, relu)


def _recombine(x: Tensor, alpha: Tensor, y: Tensor, with_error: bool) -> Mixed:
    if torch.compiler.is_compiling():  # a compiler fuses this form with the ReLU
        x_hat = (alpha.T[:, :, None] * y).sum(0).to(x.dtype)
    else:
        x_hat = torch.bmm(alpha.to(x.dtype)[:, None], y.transpose(0, 1))[:, 0]
    return x_hat, (_squared_distance(y, x).T * alpha).sum(1) if with_error else None


def batched(call: MixCall) -> Mixed:
    """All charts in one batched matmul."""
    x, alpha, _, weights, relu, with_error = call
    return _recombine(x, alpha, _decode_all(_encode(x, weights), weights, relu), with_error)


def chunked(call: MixCall) -> Mixed:
    """`batched`, on a few rows at a time."""
    x, alpha, _, weights, relu, with_error = call
    size = max(32, chunk_elements(x) // weights.dec_bias.numel())
    chunks = zip(x.split(size), alpha.split(size), _encode(x, weights).split(size), strict=True)
    parts = [
        _recombine(rows, shares, _decode_all(codes, weights, relu), with_error)
        for rows, shares, codes in chunks
    ]
    errors = [error for _, error in parts if error is not None]
    return torch.cat([x_hat for x_hat, _ in parts]), torch.cat(errors) if with_error else None


def rows_last(call: MixCall) -> Mixed:
    """`batched` on [m, D, N], which vectorises when D is small."""
    x, alpha, _, weights, relu, with_error = call
    x, alpha = x.T.contiguous(), alpha.T.contiguous()
    codes = torch.addmm(weights.enc_bias.view(-1, 1), weights.enc_weight.flatten(0, 1), x).relu_()
    codes = codes.unflatten(0, weights.enc_bias.shape)
    if weights.hidden_weight is not None and weights.hidden_bias is not None:
        hidden = torch.baddbmm(weights.hidden_bias[:, :, None], weights.hidden_weight, codes).relu_()
        codes = torch.cat([codes, hidden], 1)
    y = _activate(torch.baddbmm(weights.dec_bias[:, :, None], weights.dec_weight, codes), relu)
    x_hat = (alpha.to(x.dtype)[:, None] * y).sum(0).T.contiguous()
    return x_hat, (_squared_distance(y, x, 1) * alpha).sum(0) if with_error else None


def two_matmuls(call: MixCall) -> Mixed:
    """With identity decoders, the second matmul also sums over the charts."""
    x, alpha, _, weights, relu, with_error = call
    assert not relu
    decoder, bias = weights.dec_weight, weights.dec_bias
    shares, codes = alpha.to(x.dtype), _encode(x, weights)
    weighted = codes * shares[:, :, None]
    x_hat = torch.addmm(shares @ bias, weighted.flatten(1), decoder.mT.flatten(0, 1))
    if not with_error:
        return x_hat, None

    # The chart error is sum_i alpha_i |y_i|^2 - 2 x_hat . x + |x|^2 sum_i alpha_i, and |y_i|^2 comes from
    # the decoder's Gram matrix. That is quick, though inexact in a row that fits closely.
    inner = torch.baddbmm(2 * bias[:, None] @ decoder, codes.transpose(0, 1), decoder.mT @ decoder)
    squares = (inner.transpose(0, 1) * weighted).sum((1, 2), dtype=torch.float32)
    squares = squares + alpha @ bias.square().sum(1, dtype=torch.float32)
    rest = x * (x * shares.sum(1, keepdim=True) - 2 * x_hat)
    return x_hat, squares + rest.sum(1, dtype=torch.float32)


# Routed


def _sort_by_chart(call: MixCall) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each (row, chart) pair's chart, row and weight, in the charts' order; and each chart's count."""
    assert call.charts is not None
    by_chart, order = call.charts.flatten().sort(stable=True)
    counts = by_chart.bincount(minlength=len(call.weights.enc_bias))
    return by_chart, order // call.charts.shape[1], call.alpha.flatten()[order], counts


def _scatter(x: Tensor, rows: Tensor, shares: Tensor, y: Tensor, squared: Tensor | None) -> Mixed:
    x_hat = torch.zeros_like(x).index_add_(0, rows, shares.to(x.dtype)[:, None] * y)
    return x_hat, None if squared is None else shares.new_zeros(len(x)).index_add_(0, rows, shares * squared)


def _through_charts(
    rows: Tensor, weights: PlainWeights, relu: bool, affine: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Encode and decode. `affine(rows, weight, bias)` gives each row its own chart's map."""
    codes = affine(rows, weights.enc_weight, weights.enc_bias).relu_()
    if weights.hidden_weight is not None and weights.hidden_bias is not None:
        codes = torch.cat([codes, affine(codes, weights.hidden_weight, weights.hidden_bias).relu_()], -1)
    return _activate(affine(codes, weights.dec_weight, weights.dec_bias), relu)


def sorted_loop(call: MixCall) -> Mixed:
    """One chart at a time, on the rows that chose it."""
    x, _, _, weights, relu, with_error = call
    _, rows, shares, counts = _sort_by_chart(call)
    outputs, errors = [], []
    for part, *chart in zip(x.index_select(0, rows).split(counts.tolist()), *weights.tensors(), strict=True):
        outputs.append(_through_charts(part, PlainWeights(*chart), relu, functional.linear))
        if with_error:
            errors.append(_squared_distance(outputs[-1], part))
    return _scatter(x, rows, shares, torch.cat(outputs), torch.cat(errors) if with_error else None)


def _grouped_mm(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    size = 512  # torch's CUDA kernel takes under 1,024 groups
    if not rows.is_cuda or len(weight) < 2 * size:
        return functional.grouped_mm(rows, weight.mT, offs=ends)
    starts = [0, *ends[size - 1 : -1 : size].tolist()]
    parts = rows.split([end - start for start, end in pairwise([*starts, len(rows)])])
    blocks = zip(parts, weight.split(size), ends.split(size), starts, strict=True)
    return torch.cat([functional.grouped_mm(a, b.mT, offs=offs - start) for a, b, offs, start in blocks])


def grouped_matmul(call: MixCall) -> Mixed:
    """`sorted_loop`, with the loop inside torch's grouped matmul."""
    x, _, _, weights, relu, with_error = call
    by_chart, rows, shares, counts = _sort_by_chart(call)
    ends, sorted_rows = counts.cumsum(0).int(), x.index_select(0, rows)

    def affine(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _grouped_mm(inputs, weight, ends).add_(bias.index_select(0, by_chart))

    y = _through_charts(sorted_rows, weights, relu, affine)
    return _scatter(x, rows, shares, y, _squared_distance(y, sorted_rows) if with_error else None)


def gathered(call: MixCall) -> Mixed:
    """Each row takes its charts' weights: a copy, unless a compiler fuses it into the sums."""
    x, alpha, charts, weights, relu, with_error = call
    assert charts is not None

    def affine(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        weight = functional.embedding(charts, weight.flatten(1)).view(*charts.shape, *weight.shape[1:])
        bias = functional.embedding(charts, bias)
        if torch.compiler.is_compiling():
            return (weight * inputs[:, :, None]).sum(-1) + bias
        return (inputs[:, :, None] @ weight.mT)[:, :, 0] + bias

    y = _through_charts(x[:, None], weights, relu, affine)
    return _recombine(x, alpha, y.transpose(0, 1), with_error)
