"""The mix in plain PyTorch, with or without a layer's frame, for the calls that the kernels don't take."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastatlas import reference
from fastatlas._blocks import in_blocks
from fastatlas._torch import at_least_float32, autocast_dtype, transforming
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


def _two_matmuls(rows: Tensor, alpha: Tensor, weights: Weights, shift: Tensor | None) -> Tensor:
    """shift + sum_i alpha_i bd_i + sum_i Wd_i (alpha_i xi_i), where the last sum is one matmul."""
    enc_weight, enc_bias, dec_weight, dec_bias = weights
    encoders = enc_weight.flatten(0, 1)  # [m d, D]
    decoders = dec_weight.transpose(0, 1).flatten(1).to(autocast_dtype(dec_weight))  # [D, m d]
    may_overwrite = not (torch.is_grad_enabled() or transforming())

    def formula(rows: Tensor, alpha: Tensor, encoders: Tensor) -> tuple[Tensor]:
        codes = linear(rows, encoders, enc_bias.flatten()).relu_().unflatten(1, enc_bias.shape)  # [N, m, d]
        alpha = alpha.to(codes.dtype)
        biases = linear(alpha, dec_bias.T, shift)
        if may_overwrite:
            return (biases.addmm_(codes.mul_(alpha[:, :, None]).flatten(1), decoders.T),)
        return (biases.addmm((codes * alpha[:, :, None]).flatten(1), decoders.T),)

    # Training keeps all the codes, as the kernels do. Inference need not, which matters if they dwarf x.
    n_codes, dim = encoders.shape
    if may_overwrite and n_codes > 2 * dim:
        (mixture,) = in_blocks(formula, [as_rows(rows), as_rows(alpha)], [encoders], held_per_row=n_codes)
    else:
        (mixture,) = formula(as_rows(rows), as_rows(alpha), encoders)
    shaped: Tensor = mixture.view(rows.shape)
    return shaped


def by_two_matmuls(x: Tensor, alpha: Tensor, weights: Weights, frame: Frame | None) -> Tensor:
    """x_hat of a dense mix with no ReLU after the decoders. The second matmul then also sums over charts."""
    if frame is not None:
        _frame.check(frame, x, *weights.enc_bias.shape)
    if frame is None or frame.dtype == torch.float16:  # which lacks the range for codes in the data's units
        rows, weights = _enter_dense(x, weights, frame)
        return _frame.leave(_two_matmuls(rows, alpha, weights, None), x, frame)

    # Each pass over the rows costs a good part of a 16-bit matmul, so the frame goes into the biases where it
    # can. Since scale * relu(z) = relu(scale * z), the codes can stay in the data's units.
    mask, shift, scale, row_origin, code_origin, dtype = frame
    scale = scale.clone()  # autograd keeps no buffer: see `_frame`
    # The rows are still centred. Far from zero, the products would otherwise cancel against the biases.
    centre = shift.to(x.dtype)
    rows = (x - centre).to(dtype)
    if mask is not None:
        rows = torch.where(mask[..., None], rows, 0)
    row_origin = scale * row_origin + (shift - centre)
    enc_bias, dec_bias = (scale * at_least_float32(bias) for bias in (weights.enc_bias, weights.dec_bias))
    # A layer's alpha sums to 1, so the decoders' biases can carry what rounding takes from the shift.
    rounded_shift = shift.to(dtype)
    dec_bias = dec_bias + (shift - rounded_shift)
    encoders = _frame.fold(weights.enc_weight, enc_bias, row_origin)
    decoders = _frame.fold(weights.dec_weight, dec_bias, scale * code_origin)

    x_hat = _two_matmuls(rows, alpha, Weights(*encoders, *decoders), rounded_shift)
    return x_hat if mask is None else torch.where(mask[..., None], x_hat, x.to(dtype))


def _leave(
    mixture: Tensor, error: Tensor | None, x: Tensor, frame: Frame | None
) -> tuple[Tensor, Tensor | None]:
    """x_hat and the chart error in the data's units."""
    if error is not None and frame is not None:
        error = error * frame.scale.square()
    return _frame.leave(mixture, x, frame), error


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
    if charts is None or frame is None:
        rows, weights = _enter_dense(x, weights, frame)
        mixture, error = reference._mix(rows, alpha, charts, weights, activation, with_error=with_error)
    else:
        rows = _frame.enter(x, frame.shift, frame.scale, frame.mask)
        origins = frame.row_origin, frame.code_origin
        mixture, error = reference._mix(
            rows, alpha, charts, weights, activation, with_error=with_error, origins=origins
        )
    return _leave(mixture, error, x, frame)


def from_codes(
    codes: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    dec_weight: Tensor,
    dec_bias: Tensor,
    activation: str,
    *,
    x: Tensor | None,
    with_error: bool,
    frame: Frame | None,
) -> tuple[Tensor, Tensor | None]:
    """`by_reference`, given the codes."""
    rows = x if with_error else None
    if frame is not None and rows is not None:
        rows = _frame.enter(rows, frame.shift, frame.scale, frame.mask)
    if frame is not None and frame.mask is not None:
        codes = torch.where(frame.mask[..., None, None], codes, 0)
    mixture, error = reference.decode_mix(
        codes, alpha, dec_weight, dec_bias, charts=charts, x=rows, decoder_activation=activation
    )
    return (mixture, None) if x is None else _leave(mixture, error, x, frame)
