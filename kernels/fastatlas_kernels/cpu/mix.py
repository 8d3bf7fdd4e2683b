"""Launchers of the mix. The kernels compute in float32; 16-bit tensors are widened on the way in."""

import torch
from torch import Tensor

from fastatlas_kernels.cpu.extension import call
from fastatlas_kernels.interface import Saved, Weights

_TILE_ROWS = 64  # kTile in product.h


def _inputs(
    x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Weights, relu: bool
) -> tuple[Tensor | int | None, ...]:
    """The fields of MixInputs."""
    n_charts, chart_dim, dim = weights.enc_weight.shape
    sizes = x.shape[0], dim, n_charts, chart_dim, alpha.shape[1]
    return *sizes, relu, x.float(), alpha, charts, *[weight.float() for weight in weights]


def mix_outputs(
    x: Tensor, alpha: Tensor, charts: Tensor | None, weights: Weights, with_error: bool, save: bool
) -> tuple[Tensor, Tensor, Saved]:
    n_charts, chart_dim, _ = weights.enc_weight.shape
    # Each chart's last tile may be all but empty.
    n_codes = (alpha.numel() + n_charts * _TILE_ROWS) * chart_dim
    saved = Saved(
        codes=alpha.new_empty(n_codes if save else 0),
        residual=alpha.new_empty(x.shape if save and with_error else 0),
        plan=alpha.new_empty(0),  # sorting again in backward costs next to nothing
    )
    return x.new_empty(x.shape), alpha.new_empty(x.shape[0] if with_error else 0), saved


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
    x_hat, error, saved = mix_outputs(wide, alpha, charts, weights, with_error, save)
    outputs = x_hat, error if with_error else None, saved.codes if save else None
    if save:  # the kernels skip the empty part of a tile, and an operator's outputs must repeat
        full_tiles = x.shape[0] // _TILE_ROWS if charts is None else 0
        saved.codes[full_tiles * _TILE_ROWS * weights.enc_bias.numel() :].zero_()
    call("mix_forward", *_inputs(wide, alpha, charts, weights, relu), *outputs)
    if save and with_error:
        torch.addcmul(x_hat, alpha.sum(1, keepdim=True), wide, value=-1, out=saved.residual)
    return x_hat.to(x.dtype), error, saved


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
    grad_x = alpha.new_empty(x.shape if need_grad_x else 0)
    grad_alpha, *grad_weights = (alpha.new_empty(tensor.shape) for tensor in (alpha, *weights))
    call(
        "mix_backward",
        *_inputs(x, alpha, charts, weights, relu),
        saved.codes,
        grad_x_hat.float(),
        grad_error,
        grad_x if need_grad_x else None,
        grad_alpha,
        *grad_weights,
    )
    if need_grad_x and grad_error is not None:
        grad_x.addcmul_(grad_error[:, None], saved.residual, value=-2)
    return grad_x.to(x.dtype), grad_alpha, Weights(*(grad.to(x.dtype) for grad in grad_weights))
