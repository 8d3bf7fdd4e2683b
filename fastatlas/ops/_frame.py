"""A layer's `Frame`: handing it to the kernels, and applying it in plain PyTorch where they don't run.

Autograd is never given a buffer to keep, only copies: DDP overwrites buffers at the next forward pass, which
may come before our backward pass.
"""

import torch
from torch import Tensor

from fastatlas import _checks
from fastatlas._torch import at_least_float32, autocast_dtype, without_autocast
from fastatlas_kernels.interface import Frame


def check(frame: Frame, x: Tensor, n_charts: int, chart_dim: int) -> None:
    _, shift, scale, row_origin, code_origin, _ = frame
    dim = x.shape[-1]
    _checks.buffers(
        x,
        shift=(shift, (dim,)),
        scale=(scale, ()),
        row_origin=(row_origin, (n_charts, dim)),
        code_origin=(code_origin, (n_charts, chart_dim)),
    )


def for_kernels(frame: Frame, x: Tensor, n_charts: int, chart_dim: int) -> Frame:
    """The frame with its shapes checked, its floats in float32 and its mask flat."""
    check(frame, x, n_charts, chart_dim)
    mask, shift, scale, row_origin, code_origin, dtype = frame
    mask = None if mask is None else mask.reshape(-1)
    return Frame(mask, shift.float(), scale.float(), row_origin.float(), code_origin.float(), dtype)


def without_origins(frame: Frame, x: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The mask, the shift and the scale, as `for_kernels` gives them."""
    _checks.buffers(x, shift=(frame.shift, (x.shape[-1],)), scale=(frame.scale, ()))
    mask = None if frame.mask is None else frame.mask.reshape(-1)
    return mask, frame.shift.float(), frame.scale.float()


def enter(x: Tensor, origin: Tensor, scale: Tensor, mask: Tensor | None = None) -> Tensor:
    """(x - origin) / scale in at least float32, and zeros for the masked rows."""
    rows = at_least_float32(x) - origin
    if mask is not None:
        rows = torch.where(mask[..., None], rows, 0)
    return rows * scale.reciprocal()


def in_data_units(rows: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """rows * scale + shift, in the dtype of the rows."""
    return torch.addcmul(shift, at_least_float32(rows), scale.clone()).to(rows.dtype)


def leave(mixture: Tensor, x: Tensor, frame: Frame | None) -> Tensor:
    """x_hat: the mixture in the data's units, with the masked rows of x passed through."""
    if frame is None:
        return mixture
    x_hat = in_data_units(mixture, frame.shift, frame.scale)
    return x_hat if frame.mask is None else torch.where(frame.mask[..., None], x_hat, x.to(x_hat.dtype))


def fold(weight: Tensor, bias: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """The weight [m, out, in] in autocast's dtype, and a bias that also subtracts `origin` [m, in]."""
    weight = weight.to(autocast_dtype(weight))
    with without_autocast(weight.device):
        offset = torch.bmm(origin.to(weight.dtype, copy=True).unsqueeze(1), weight.mT).squeeze(1)
    return weight, (at_least_float32(bias) - offset).to(weight.dtype)
