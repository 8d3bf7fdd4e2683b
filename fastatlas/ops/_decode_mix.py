"""The mix, given codes: decode and recombine, for callers that have their own encoders."""

import torch
from torch import Tensor

from fastatlas import _checks, reference
from fastatlas.ops import _frame, backends
from fastatlas_kernels.interface import Frame


def mix_codes(
    codes: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    dec_weight: Tensor,
    dec_bias: Tensor,
    activation: str,
    backend: str,
    *,
    x: Tensor | None,
    with_error: bool,
    frame: Frame | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Every form of the op. Returns x_hat, and the chart error if it is asked for.

    The error and a frame both need x. The decoders read the codes as they are: a frame's origins are unused.
    """
    _checks.decode_mix(codes, alpha, charts, dec_weight, dec_bias, x, activation)
    _checks.one_of("backend", backend, backends.BACKENDS)
    if frame is not None and frame.mask is not None:
        codes = torch.where(frame.mask[..., None, None], codes, 0)
    y = reference._decode(codes, charts, dec_weight, dec_bias, activation)
    mixture = reference._recombine(alpha, y)
    if x is None:
        return mixture, None
    if frame is None:
        return mixture, reference._chart_error(x, alpha, y) if with_error else None
    rows = _frame.enter(x, frame.shift, frame.scale, frame.mask)
    error = reference._chart_error(rows, alpha, y) * frame.scale.square() if with_error else None
    return _frame.leave(mixture, x, frame), error


def decode_mix(
    codes: Tensor,
    alpha: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    charts: Tensor | None = None,
    x: Tensor | None = None,
    decoder_activation: str = "relu",
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Decode each chart's codes, and mix the outputs. This is `atlas_mix` for encoders of your own.

    x_hat = sum_i alpha_i y_i, where y_i = relu(Wd_i codes_i + bd_i). The kernels never hold the m outputs at
    once.

    Args:
        codes: what each chart's decoder reads, [..., m, h], or [..., k, h] with `charts`. They may have any
            sign and any float dtype.
        alpha: each row's non-negative weights on the charts, [..., m], or [..., k] with `charts`.
        dec_weight: Wd, [m, D, h].
        dec_bias: bd, [m, D], in the weight's dtype.
        charts: the indices of each row's k charts, [..., k], as in `routed_mix`. None uses all m.
        x: the rows that the charts should reconstruct, [..., D]. Give them to get the chart error.
        decoder_activation, backend: as in `atlas_mix`.

    Returns:
        x_hat [..., D], in the weight's dtype or autocast's. Then the chart error sum_i alpha_i |y_i - x|^2 as
        [...], in at least float32, or None if x was not given.

    Example:
        >>> codes, alpha = torch.randn(100, 8, 6), torch.rand(100, 8).softmax(-1)  # m = 8, h = 6
        >>> dec_weight, dec_bias = torch.randn(8, 32, 6), torch.zeros(8, 32)  # D = 32
        >>> x_hat, chart_error = ops.decode_mix(codes, alpha, dec_weight, dec_bias, x=torch.randn(100, 32))
        >>> x_hat.shape, chart_error.shape
        (torch.Size([100, 32]), torch.Size([100]))
    """
    return mix_codes(
        codes, alpha, charts, dec_weight, dec_bias, decoder_activation, backend, x=x, with_error=x is not None
    )
