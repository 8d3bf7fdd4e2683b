"""The structs of `csrc/arguments.h`, field for field. That file gives the shapes and the meanings.

C++ reads a tensor or a function as its address, None as a null pointer, and a nested tuple as a nested
or a base struct.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas_kernels.interface import Weights

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # the enum `Type`
DENSE, GROUPED, SMALL_DIM, IDENTITY_ON_AMX = range(4)  # the enum `MixKernel`
UNSCREENED, INT16, BFLOAT16 = range(3)  # the enum `ScreenKind`


class FramedRows(NamedTuple):
    n_rows: int
    dim: int
    row_type: int
    x: Tensor
    mask: Tensor | None
    origin: Tensor | None
    scale: Tensor | None


def framed_rows(x: Tensor, mask: Tensor | None, origin: Tensor | None, scale: Tensor | None) -> FramedRows:
    """For x [..., D]."""
    dim = x.shape[-1]
    return FramedRows(x.numel() // dim, dim, TYPES[x.dtype], x, mask, origin, scale)


class MixInputs(NamedTuple):
    rows: FramedRows
    kernel: int
    n_charts: int
    chart_dim: int
    n_weights: int
    relu: bool
    weight_type: int
    out_type: int
    alpha: Tensor | None
    charts: Tensor | None
    weights: Weights
    row_origin: Tensor | None
    code_origin: Tensor | None
    given_codes: Tensor | None = None


class MixForward(NamedTuple):
    inputs: MixInputs
    x_hat: Tensor
    error: Tensor | None = None
    codes: Tensor | None = None
    residual: Tensor | None = None


class MixBackward(NamedTuple):
    inputs: MixInputs
    codes: Tensor
    residual: Tensor
    grad_x_hat: Tensor
    grad_error: Tensor | None
    grad_x: Tensor | None
    grad_alpha: Tensor
    grads: Weights
    grad_given_codes: Tensor | None


class GateInputs(NamedTuple):
    rows: FramedRows
    n_charts: int
    top_k: int
    weight_type: int
    weight: Tensor
    bias: Tensor | None
    temperature: Tensor | None
    alpha: Tensor | None
    charts: Tensor | None


class ScreenInputs(NamedTuple):
    kind: int
    n_rows: int = 0
    has_vnni: bool = False
    rows: Tensor | None = None
    weights: Tensor | None = None
    products: Tensor | None = None
    multiply: Callable[[int], None] | None = None


NO_SCREEN = ScreenInputs(UNSCREENED)


class GateForward(NamedTuple):
    inputs: GateInputs
    screen: ScreenInputs
    entropy: Tensor | None = None
    n_tracked: int = 0
    tracked_alpha: Tensor | None = None
    tracked_charts: Tensor | None = None


class GateBackward(NamedTuple):
    inputs: GateInputs
    grad_alpha: Tensor
    grad_entropy: Tensor | None
    grad_x: Tensor | None
    grad_weight: Tensor
    grad_bias: Tensor


class FeaturesForward(NamedTuple):
    encoder: GateForward
    dec_weight: Tensor
    y: Tensor


class FeaturesBackward(NamedTuple):
    encoder: GateInputs
    dec_weight: Tensor
    grad_y: Tensor
    grad_values: Tensor | None
    grad_x: Tensor | None
    grad_enc_weight: Tensor
    grad_enc_bias: Tensor
    grad_dec_weight: Tensor


class LayerForward(NamedTuple):
    gate: GateForward
    mix: MixForward


class OverlapForward(NamedTuple):
    n_rows: int
    n_charts: int
    alpha: Tensor
    total: Tensor


class OverlapBackward(NamedTuple):
    n_rows: int
    n_charts: int
    alpha: Tensor
    grad_total: Tensor
    grad_alpha: Tensor


class MultiplyAddLoop(NamedTuple):
    n_steps: int
    flop: Tensor
