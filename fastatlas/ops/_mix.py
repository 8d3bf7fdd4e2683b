"""The mix (encode, decode and recombine): its backward pass, its operators, and its public functions."""

from collections.abc import Collection

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._torch import autocast_dtype, without_autocast
from fastatlas.ops import _frame, _plain_mix, backends, dispatch
from fastatlas.ops._library import Operator, as_rows
from fastatlas_kernels.interface import (
    Frame,
    MixBackwardCall,
    MixCall,
    MixGradients,
    MixOutputs,
    Weights,
    mix_gradients,
)


def _fake_forward(call: MixCall) -> MixOutputs:
    return backends.load(call.backend).mix_outputs(call)


def _backward(call: MixBackwardCall) -> MixGradients:
    kernels = backends.load(call.forward.backend)
    with without_autocast(call.grad_x_hat.device):  # the Triton backend also calls torch.mm
        if call.forward.given_codes is None or not call.need_grad_x:
            return _without_none(kernels.mix_backward(call))
        grads = kernels.mix_backward(call._replace(need_grad_x=False))
        return grads._replace(x=_direct_gradient(call))


def _without_none(grads: MixGradients) -> MixGradients:
    """An operator returns an empty tensor in place of None."""
    return grads._replace(given_codes=grads.alpha.new_empty(0)) if grads.given_codes is None else grads


def _direct_gradient(call: MixBackwardCall) -> Tensor:
    """x's gradient when the codes were given. Then x enters only the chart error and the masked rows."""
    x, mask, scale = call.forward.x, call.forward.mask, call.forward.scale
    if call.grad_error is None:
        grad_x = torch.zeros_like(x)
    else:
        factor = -2 * (call.grad_error if scale is None else call.grad_error * scale)
        grad_x = (call.residual * factor[:, None]).to(x.dtype)
    return grad_x if mask is None else torch.where(mask[:, None], grad_x, call.grad_x_hat.to(x.dtype))


def _gradients(
    call: MixCall, saved: tuple[Tensor, ...], grads: tuple[Tensor | None, ...], needed: Collection[str]
) -> dict[str, Tensor]:
    if not call.save:  # a graph that was traced for inference is being trained
        call = call._replace(save=True)
        saved = MIX.dispatch(call)[2:]
    codes, residual, plan = saved
    grad_x_hat, grad_error = grads[:2]
    if grad_x_hat is None:
        grad_x_hat = call.alpha.new_zeros((call.alpha.shape[0], call.dec_bias.shape[1]), dtype=call.dtype)
    backward = MixBackwardCall(
        forward=call,
        codes=codes,
        residual=residual,
        plan=plan,
        grad_x_hat=grad_x_hat,
        grad_error=grad_error if call.with_error else None,
        need_grad_x="x" in needed,
    )
    return dict(zip(MixGradients._fields, _MIX_BACKWARD.dispatch(backward), strict=True))


MIX = Operator(
    "mix",
    MixCall,
    returns="(Tensor x_hat, Tensor error, Tensor codes, Tensor residual, Tensor plan)",
    run="mix_forward",
    fake=_fake_forward,
    gradients=_gradients,
    saved_outputs=slice(2, None),  # codes, residual and plan
    non_differentiable=lambda call: (2, 3, 4) if call.with_error else (1, 2, 3, 4),
    buffers=("shift", "scale", "row_origin", "code_origin"),
)
_MIX_BACKWARD = Operator(
    "mix_backward",
    MixBackwardCall,
    returns="(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_backward,
    fake=lambda call: _without_none(mix_gradients(call)),
)


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    enc_weight, enc_bias, dec_weight, dec_bias = weights
    if dtype == enc_weight.dtype == enc_bias.dtype == dec_weight.dtype == dec_bias.dtype:
        return weights
    return Weights(enc_weight.to(dtype), enc_bias.to(dtype), dec_weight.to(dtype), dec_bias.to(dtype))


def mix(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    activation: str,
    backend: str,
    *,
    with_error: bool = False,
    frame: Frame | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Every form of the op. Returns x_hat, and the chart error if it is asked for."""
    _checks.mix(x, alpha, charts, weights, activation)
    n_charts, chart_dim, dim = weights.enc_weight.shape
    chosen = dispatch.choose(backend, x, n_charts, chart_dim, dim, routed=charts is not None)
    is_linear = activation == "identity" and charts is None and not with_error
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, alpha, *weights))
    if is_linear and dispatch.use_two_matmuls(
        backend, chosen, x, weights.enc_weight, frame, needs_grad=needs_grad
    ):
        return _plain_mix.by_two_matmuls(x, alpha, weights, frame), None
    if chosen == "reference":
        return _plain_mix.by_reference(
            x, alpha, charts, weights, activation, with_error=with_error, frame=frame
        )

    rows = as_rows(x)
    if frame is None:
        # Autocast casts the rows and the weights, as for `nn.Linear`.
        dtype = autocast_dtype(x)
        rows = rows if rows.dtype == dtype else rows.to(dtype)
        weights = _cast(weights, dtype)
        mask = shift = scale = row_origin = code_origin = None
    else:
        # The kernels cast, after they have subtracted the shift. They need only that the weights agree.
        weights = _cast(weights, weights.enc_weight.dtype)
        mask, shift, scale, row_origin, code_origin, dtype = _frame.for_kernels(frame, x, n_charts, chart_dim)
    call = MixCall(
        backend=chosen,
        x=rows,
        alpha=as_rows(alpha).float(),
        charts=None if charts is None else as_rows(charts).long(),
        enc_weight=weights.enc_weight,
        enc_bias=weights.enc_bias,
        dec_weight=weights.dec_weight,
        dec_bias=weights.dec_bias,
        relu=activation == "relu",
        with_error=with_error,
        save=needs_grad,
        dtype=dtype,
        mask=mask,
        shift=shift,
        scale=scale,
        row_origin=row_origin,
        code_origin=code_origin,
    )
    x_hat, error = MIX(call)[:2]
    if x.ndim != 2:
        return x_hat.view_as(x), error.view(x.shape[:-1]) if with_error else None
    return x_hat, error if with_error else None


def atlas_mix(
    x: Tensor,
    alpha: Tensor,
    enc_weight: Tensor,
    enc_bias: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    decoder_activation: str = "relu",
    backend: str = "auto",
) -> Tensor:
    """Pass each row through m small autoencoders (charts), and mix their outputs.

    Chart i encodes a row as `code_i = relu(enc_weight[i] @ x + enc_bias[i])`. It decodes that as
    `y_i = relu(dec_weight[i] @ code_i + dec_bias[i])`. The result is `x_hat = sum_i alpha_i y_i`.

    The kernels never hold the m outputs at once. Autocast casts x and the weights, but not alpha.

    Args:
        x: the rows, `[..., D]`. The kernels take float32, float16 and bfloat16.
        alpha: each row's weights on the m charts, `[..., m]`. They are non-negative, have any float dtype,
            and need not add up to 1.
        enc_weight: the encoders' weights, `[m, d, D]`. All weights and biases have x's dtype, unless autocast
            is on.
        enc_bias: the encoders' biases, `[m, d]`.
        dec_weight: the decoders' weights, `[m, D, d]`.
        dec_bias: the decoders' biases, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        x_hat `[..., D]`, in the dtype that `nn.Linear` would return.

    Example:
        >>> x, alpha = torch.randn(100, 32), torch.rand(100, 8).softmax(-1)
        >>> encoders = torch.randn(8, 4, 32), torch.zeros(8, 4)  # m = 8, d = 4
        >>> decoders = torch.randn(8, 32, 4), torch.zeros(8, 32)
        >>> fastatlas.ops.atlas_mix(x, alpha, *encoders, *decoders).shape
        torch.Size([100, 32])
    """
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    return mix(x, alpha, None, weights, decoder_activation, backend)[0]


def atlas_mix_with_error(
    x: Tensor,
    alpha: Tensor,
    enc_weight: Tensor,
    enc_bias: Tensor,
    dec_weight: Tensor,
    dec_bias: Tensor,
    *,
    decoder_activation: str = "relu",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run `atlas_mix`, and also measure how well the charts reconstruct each row on their own.

    A row's chart error is `sum_i alpha_i |y_i - x|^2`, where y_i is chart i's output.

    Args:
        x: the rows, `[..., D]`. The kernels take float32, float16 and bfloat16.
        alpha: each row's weights on the m charts, `[..., m]`. They are non-negative, have any float dtype,
            and need not add up to 1.
        enc_weight: the encoders' weights, `[m, d, D]`. All weights and biases have x's dtype, unless autocast
            is on.
        enc_bias: the encoders' biases, `[m, d]`.
        dec_weight: the decoders' weights, `[m, D, d]`.
        dec_bias: the decoders' biases, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        The pair (x_hat, chart_error). x_hat is `[..., D]`, in the dtype that `nn.Linear` would return.
            The chart error is `[...]`, in at least float32.

    Example:
        >>> x, alpha = torch.randn(100, 32), torch.rand(100, 8).softmax(-1)
        >>> encoders = torch.randn(8, 4, 32), torch.zeros(8, 4)  # m = 8, d = 4
        >>> decoders = torch.randn(8, 32, 4), torch.zeros(8, 32)
        >>> x_hat, chart_error = fastatlas.ops.atlas_mix_with_error(x, alpha, *encoders, *decoders)
        >>> x_hat.shape, chart_error.shape
        (torch.Size([100, 32]), torch.Size([100]))
    """
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    x_hat, error = mix(x, alpha, None, weights, decoder_activation, backend, with_error=True)
    assert error is not None
    return x_hat, error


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
    backend: str = "auto",
) -> Tensor:
    """Run `atlas_mix` on only k of the m charts for each row, at the cost of k charts.

    Args:
        x: the rows, `[..., D]`. The kernels take float32, float16 and bfloat16.
        alpha: each row's weights on its k charts, `[..., k]`. They are non-negative, have any float dtype,
            and need not add up to 1.
        charts: the indices of those charts, `[..., k]`, in int64 or int32. A chart that a row names twice
            gets both weights. An index outside 0 to m - 1 raises in the C++ kernels. In the Triton kernels
            it makes its row NaN, since a check would wait for the GPU.
        enc_weight: the encoders' weights, `[m, d, D]`. All weights and biases have x's dtype, unless autocast
            is on.
        enc_bias: the encoders' biases, `[m, d]`.
        dec_weight: the decoders' weights, `[m, D, d]`.
        dec_bias: the decoders' biases, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        x_hat `[..., D]`, in the dtype that `nn.Linear` would return.

    Example:
        >>> x = torch.randn(100, 32)
        >>> alpha, charts = fastatlas.ops.gate(x, torch.randn(8, 32), None, top_k=2)
        >>> encoders = torch.randn(8, 4, 32), torch.zeros(8, 4)  # m = 8, d = 4
        >>> decoders = torch.randn(8, 32, 4), torch.zeros(8, 32)
        >>> fastatlas.ops.routed_mix(x, alpha, charts, *encoders, *decoders).shape
        torch.Size([100, 32])
    """
    _checks.tensor("charts", charts)
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    return mix(x, alpha, charts, weights, decoder_activation, backend)[0]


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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run `routed_mix`, and also measure how well each row's charts reconstruct it on their own.

    A row's chart error is `sum_i alpha_i |y_i - x|^2`, where y_i is chart i's output.

    Args:
        x: the rows, `[..., D]`. The kernels take float32, float16 and bfloat16.
        alpha: each row's weights on its k charts, `[..., k]`. They are non-negative, have any float dtype,
            and need not add up to 1.
        charts: the indices of those charts, `[..., k]`, in int64 or int32. A chart that a row names twice
            gets both weights. An index outside 0 to m - 1 raises in the C++ kernels. In the Triton kernels
            it makes its row NaN, since a check would wait for the GPU.
        enc_weight: the encoders' weights, `[m, d, D]`. All weights and biases have x's dtype, unless autocast
            is on.
        enc_bias: the encoders' biases, `[m, d]`.
        dec_weight: the decoders' weights, `[m, D, d]`.
        dec_bias: the decoders' biases, `[m, D]`.
        decoder_activation: "relu", or "identity" to leave out the decoders' ReLU.
        backend: "triton", "cpu" or "reference" runs that backend or raises. "auto" chooses one that can run.

    Returns:
        The pair (x_hat, chart_error). x_hat is `[..., D]`, in the dtype that `nn.Linear` would return.
            The chart error is `[...]`, in at least float32.

    Example:
        >>> x = torch.randn(100, 32)
        >>> alpha, charts = fastatlas.ops.gate(x, torch.randn(8, 32), None, top_k=2)
        >>> encoders = torch.randn(8, 4, 32), torch.zeros(8, 4)  # m = 8, d = 4
        >>> decoders = torch.randn(8, 32, 4), torch.zeros(8, 32)
        >>> x_hat, chart_error = fastatlas.ops.routed_mix_with_error(x, alpha, charts, *encoders, *decoders)
        >>> x_hat.shape, chart_error.shape
        (torch.Size([100, 32]), torch.Size([100]))
    """
    _checks.tensor("charts", charts)
    weights = Weights(enc_weight, enc_bias, dec_weight, dec_bias)
    x_hat, error = mix(x, alpha, charts, weights, decoder_activation, backend, with_error=True)
    assert error is not None
    return x_hat, error
