"""The mix in plain PyTorch, with or without a layer's frame, for the calls that the kernels don't take."""

import torch
from torch import Tensor

from fastatlas import reference
from fastatlas.ops import _frame
from fastatlas.ops._library import as_rows
from fastatlas_kernels.interface import Frame, Weights


def _enter_dense(x: Tensor, weights: Weights, frame: Frame | None) -> tuple[Tensor, Weights]:
    """The rows in the frame, and the weights with the charts' origins folded into their biases."""
    if frame is None:
        return x, weights
    rows = _frame.enter(x, frame.shift, frame.scale, frame.mask).to(frame.dtype)
    enc_weight, enc_bias = _frame.fold(weights.enc_weight, weights.enc_bias, frame.row_origin)
    dec_weight, dec_bias = _frame.fold(weights.dec_weight, weights.dec_bias, frame.code_origin)
    return rows, Weights(enc_weight, enc_bias, dec_weight, dec_bias)


def by_two_matmuls(x: Tensor, alpha: Tensor, weights: Weights, frame: Frame | None) -> Tensor:
    """x_hat of a dense mix with no ReLU after the decoders. The second matmul then also sums over charts."""
    rows, (enc_weight, enc_bias, dec_weight, dec_bias) = _enter_dense(x, weights, frame)
    codes = torch.nn.functional.linear(as_rows(rows), enc_weight.flatten(0, 1), enc_bias.flatten()).relu_()
    alpha = as_rows(alpha).to(codes.dtype)
    codes = codes.unflatten(1, enc_bias.shape) * alpha[:, :, None]  # [N, m, d]
    mixture = torch.addmm(alpha @ dec_bias, codes.flatten(1), dec_weight.mT.flatten(0, 1))
    return _frame.leave(mixture.view(x.shape), x, frame)


def by_reference(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    activation: str,
    *,
    with_error: bool,
    frame: Frame | None,
) -> tuple[Tensor, Tensor | None]:
    """x_hat, and the chart error if it is asked for."""
    if charts is None:
        rows, weights = _enter_dense(x, weights, frame)
        y = reference._chart_outputs(rows, weights, activation)
    elif frame is None:
        rows = x
        y = reference._routed_outputs(rows, charts, weights, activation)
    else:
        rows = _frame.enter(x, frame.shift, frame.scale, frame.mask)
        y = reference._routed_outputs(rows, charts, weights, activation, frame.row_origin, frame.code_origin)

    error = reference._chart_error(rows, alpha, y) if with_error else None
    if error is not None and frame is not None:
        error = error * frame.scale.square()
    return _frame.leave(reference._recombine(alpha, y), x, frame), error
