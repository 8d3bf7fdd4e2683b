"""Launchers of the mix, which choose among three kernels. All compute in float32."""

import torch
from torch import Tensor

from fastatlas_kernels.cpu.extension import call
from fastatlas_kernels.interface import Saved, Weights

_TILE_ROWS = 64  # kTile in product.h
_SMALL_DIM = 4  # kSmallDim in small_dim.h
# Up to here a row at a time beats a tile that is mostly empty. Routed rows spread over the charts.
_FEW_ROWS = 4
_FEW_ROUTED_PAIRS = 512


def _is_small(charts: Tensor | None, chart_dim: int, dim: int) -> bool:
    return charts is None and dim <= _SMALL_DIM and chart_dim <= _SMALL_DIM


def _prepare(
    x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Weights, relu: bool
) -> tuple[str, Weights, tuple[Tensor | int | None, ...]]:
    """The kernel's name, the weights in the dtype in which it reads them, and the fields of MixInputs."""
    n_charts, chart_dim, dim = weights.enc_weight.shape
    n_rows, width = alpha.shape
    n_pairs = n_rows * width
    if n_pairs <= _FEW_ROWS * n_charts and (charts is None or n_pairs <= _FEW_ROUTED_PAIRS):
        kernel = "few_rows"
    else:
        kernel = "small_dim" if _is_small(charts, chart_dim, dim) else "tiled"
    dtype = weights.enc_weight.dtype
    bfloat16 = kernel == "few_rows" and dtype == torch.bfloat16
    if dtype != torch.float32 and not bfloat16:
        weights = Weights(*(weight.float() for weight in weights))
    sizes = n_rows, dim, n_charts, chart_dim, width
    return kernel, weights, (*sizes, int(relu), int(bfloat16), x, alpha, charts, *weights)


def mix_outputs(
    x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Weights, with_error: bool, save: bool
) -> tuple[Tensor, Tensor, Saved]:
    n_charts, chart_dim, dim = weights.enc_weight.shape
    save = save and not _is_small(charts, chart_dim, dim)
    empty = alpha.new_empty
    saved = Saved(
        # Each chart's last tile may be all but empty.
        empty((alpha.numel() + n_charts * _TILE_ROWS) * chart_dim if save else 0),
        empty(x.shape if save and with_error else 0),
        empty(0),  # sorting again in backward costs next to nothing
    )
    return torch.empty_like(x), empty(x.shape[0] if with_error else 0), saved


def mix_forward(
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    relu: bool,
    with_error: bool,
    save: bool,
) -> tuple[Tensor, Tensor, Saved]:
    wide = x.float()
    kernel, weights, inputs = _prepare(wide, alpha, charts, weights, relu)
    x_hat, error, saved = mix_outputs(wide, alpha, charts, weights, with_error, save)
    if save and saved.codes.numel():  # the kernels skip empty parts, and an operator's outputs must repeat
        written = (len(x) - len(x) % _TILE_ROWS) * weights.enc_bias.numel() if charts is None else 0
        (saved.codes[written:] if written else saved.codes).zero_()
    call(f"{kernel}_forward", *inputs, x_hat, error if with_error else None, saved.codes if save else None)
    if save and with_error:
        if kernel == "tiled":
            torch.addcmul(x_hat, alpha.sum(1, keepdim=True), wide, value=-1, out=saved.residual)
        else:
            saved.residual.zero_()
    return x_hat if wide is x else x_hat.to(dtype=x.dtype), error, saved


def mix_backward(
    grad_x_hat: Tensor,
    grad_error: Tensor | None,
    x: Tensor,
    alpha: Tensor,
    charts: Tensor | None,
    weights: Weights,
    saved: Saved,
    relu: bool,
    need_grad_x: bool,
) -> tuple[Tensor, Tensor, Weights]:
    wide = x.float()
    kernel, given, inputs = _prepare(wide, alpha, charts, weights, relu)
    grad_x = torch.empty_like(wide) if need_grad_x else wide.new_empty(0)
    grad_alpha, *grads = map(torch.empty_like, (alpha, *given))
    upstream = grad_x_hat.float(), grad_error
    call(
        f"{kernel}_backward",
        *inputs,
        saved.codes,
        *upstream,
        grad_x if need_grad_x else None,
        grad_alpha,
        *grads,
    )
    if need_grad_x and grad_error is not None and kernel == "tiled":
        grad_x.addcmul_(grad_error[:, None], saved.residual, value=-2)
    if given is not weights:
        grads = [grad.to(dtype=x.dtype) for grad in grads]
    return grad_x if wide is x else grad_x.to(dtype=x.dtype), grad_alpha, Weights(*grads)
