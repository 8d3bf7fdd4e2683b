"""The mix, given codes: decode and recombine, for callers that have their own encoders."""

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._torch import autocast_dtype
from fastatlas.ops import _frame, _plain_mix, dispatch
from fastatlas.ops._library import as_rows
from fastatlas.ops._mix import MIX
from fastatlas_kernels.interface import Frame, MixCall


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
    n_charts, dim, code_dim = dec_weight.shape
    typed_like = dec_weight if x is None else dispatch.more_demanding(dec_weight, x)
    typed_like = dispatch.more_demanding(typed_like, codes)
    chosen = dispatch.choose(backend, typed_like, n_charts, code_dim, dim, routed=charts is not None)
    if chosen == "reference":
        return _plain_mix.from_codes(
            codes, alpha, charts, dec_weight, dec_bias, activation, x=x, with_error=with_error, frame=frame
        )

    if frame is None:
        dtype = weight_dtype = autocast_dtype(dec_weight)
        mask = shift = scale = None
    else:
        dtype, weight_dtype = frame.dtype, dec_weight.dtype
        assert x is not None
        mask, shift, scale = _frame.without_origins(frame, x)
    # The operator takes an empty tensor for each argument that it does not read.
    unused = dec_weight.new_empty(0, dtype=weight_dtype)
    rows = as_rows(x) if x is not None and (with_error or mask is not None) else unused
    call = MixCall(
        backend=chosen,
        x=rows,
        alpha=as_rows(alpha).float(),
        charts=None if charts is None else as_rows(charts).long(),
        enc_weight=unused,
        enc_bias=unused,
        dec_weight=dec_weight.to(weight_dtype),
        dec_bias=dec_bias.to(weight_dtype),
        relu=activation == "relu",
        with_error=with_error,
        save=torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in (codes, alpha, dec_weight, dec_bias, rows)),
        dtype=dtype,
        mask=mask,
        shift=shift,
        scale=scale,
        given_codes=codes.reshape(-1, *codes.shape[-2:]).to(dtype),
    )
    x_hat, error = MIX(call)[:2]
    leading = alpha.shape[:-1]
    return x_hat.view(*leading, dim), error.view(leading) if with_error else None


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
    """Decode each chart's code, and mix the outputs. This is `atlas_mix` for encoders of your own.

    Chart i decodes its code as `y_i = relu(dec_weight[i] @ code_i + dec_bias[i])`. The result is
    `x_hat = sum_i alpha_i y_i`. The kernels never hold the m outputs at once.

    Args:
        codes: what each chart's decoder reads, `[..., m, d]`, or `[..., k, d]` with `charts`. They may have
            any sign and any float dtype. They are rounded to the dtype of the weights.
        alpha: each row's non-negative weights on the charts, `[..., m]`, or `[..., k]` with `charts`.
        dec_weight: the decoders' weights, `[m, D, d]`.
        dec_bias: the decoders' biases, `[m, D]`, in the dtype of the weights.
        charts: the indices of each row's k charts, `[..., k]`, as in `routed_mix`. None uses all m.
        x: the rows that the charts should reconstruct, `[..., D]`, in any float dtype. Give them to get the
            chart error, `sum_i alpha_i |y_i - x|^2`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        The pair (x_hat, chart_error). x_hat is `[..., D]`, in the dtype of the weights or of autocast.
            The chart error is `[...]`, in at least float32. It is None if x was not given.

    Example:
        >>> x, alpha = torch.randn(100, 32), torch.rand(100, 8).softmax(-1)
        >>> codes = torch.randn(100, 8, 6)  # m = 8, d = 6
        >>> decoders = torch.randn(8, 32, 6), torch.zeros(8, 32)
        >>> x_hat, chart_error = fastatlas.ops.decode_mix(codes, alpha, *decoders, x=x)
        >>> x_hat.shape, chart_error.shape
        (torch.Size([100, 32]), torch.Size([100]))
    """
    return mix_codes(
        codes, alpha, charts, dec_weight, dec_bias, decoder_activation, backend, x=x, with_error=x is not None
    )
