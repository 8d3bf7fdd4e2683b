"""A whole layer in one call of the C++ kernels, when nothing but x_hat is wanted of it."""

import torch
from torch import Tensor

from fastatlas.ops import dispatch
from fastatlas_kernels import cpu
from fastatlas_kernels.interface import DTYPES, LayerCall


def try_in_one_call(call: LayerCall, backend: str) -> Tensor | None:
    """x_hat; or None if the ops must run, to record the call, convert an argument or say what is wrong."""
    if not (dispatch.use_one_call(call, backend) and _is_ready_for_the_kernel(call)):
        return None
    return cpu.layer_forward(call if call.x.is_contiguous() else call._replace(x=call.x.contiguous()))


def _is_ready_for_the_kernel(call: LayerCall) -> bool:
    """Whether each of the layer's tensors has the shape, the dtype and the layout that C++ will assume."""
    x, gate, top_k, weights, _, frame = call
    n_charts, chart_dim, dim = weights.enc_weight.shape
    dtype = weights.enc_weight.dtype  # under autocast, x's may differ
    if dtype not in DTYPES or x.shape[-1] != dim or (top_k is not None and not 0 < top_k <= n_charts):
        return False
    expected = (
        (weights.enc_weight, (n_charts, chart_dim, dim), dtype),
        (weights.enc_bias, (n_charts, chart_dim), dtype),
        (weights.dec_weight, (n_charts, dim, chart_dim), dtype),
        (weights.dec_bias, (n_charts, dim), dtype),
        (gate.weight, (n_charts, dim), dtype),
        (gate.bias, (n_charts,), dtype),
        (gate.temperature, (), torch.float32),
        (gate.centre, (dim,), torch.float32),
        (frame.shift, (dim,), torch.float32),
        (frame.scale, (), torch.float32),
        (frame.row_origin, (n_charts, dim), torch.float32),
        (frame.code_origin, (n_charts, chart_dim), torch.float32),
        (frame.mask, x.shape[:-1], torch.bool),
    )
    for tensor, shape, kind in expected:
        if tensor is not None and not (
            tensor.shape == shape and tensor.dtype is kind and tensor.is_cpu and tensor.is_contiguous()
        ):
            return False
    return True
