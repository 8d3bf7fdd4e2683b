"""Shapes, inputs for them, and the kernels' errors against float64."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastatlas import reference
from fastatlas_kernels import triton as kernels
from fastatlas_kernels.interface import (
    GateBackwardCall,
    GateCall,
    MixBackwardCall,
    MixCall,
    MixGradients,
    MixOutputs,
    OverlapBackwardCall,
    OverlapCall,
    Weights,
)


@dataclass(frozen=True)
class Case:
    n_rows: int
    dim: int
    n_charts: int
    chart_dim: int
    top_k: int | None = None
    dtype: str = "bfloat16"
    with_error: bool = False
    relu: bool = True


SHAPES = {
    "gpt2": Case(16384, 768, 32, 16),
    "llama": Case(16384, 4096, 64, 16),
    "deep": Case(8192, 2048, 16, 64),
    "deep-float32": Case(8192, 2048, 16, 64, dtype="float32"),
    "points": Case(65536, 3, 32, 2, dtype="float32"),
    "decode": Case(16, 4096, 64, 16),
    "routed": Case(4096, 768, 1024, 16, top_k=8),
}
DTYPES = ("float32", "float16", "bfloat16")
_CHUNK_ELEMENTS = 1 << 25
RESULTS = ("x_hat", "error", "grad_x", "grad_alpha", *(f"grad_{name}" for name in Weights._fields))


class Inputs(NamedTuple):
    x: Tensor
    alpha: Tensor
    charts: Tensor | None
    weights: Weights
    grad_x_hat: Tensor
    grad_error: Tensor | None
    relu: bool


def make_inputs(case: Case, device: str, seed: int = 0) -> Inputs:
    """Random inputs. Rows and weights lie on a grid, so rounding moves nothing across a ReLU's corner."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    dtype = getattr(torch, case.dtype)
    n_rows, dim, n_charts, chart_dim = case.n_rows, case.dim, case.n_charts, case.chart_dim
    width = case.top_k or n_charts

    def grid(fan_in: int, *shape: int) -> Tensor:
        steps = torch.randint(-1, 2, shape, generator=generator, device=device, dtype=dtype)
        return steps.mul_(2.0 ** -(fan_in.bit_length() // 2))

    def normal(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    return Inputs(
        x=grid(1, n_rows, dim),
        alpha=torch.rand(n_rows, width, generator=generator, device=device).mul_(3 / width),
        charts=torch.randint(n_charts, (n_rows, width), generator=generator, device=device)
        if case.top_k
        else None,
        weights=Weights(
            grid(dim, n_charts, chart_dim, dim),
            grid(dim, n_charts, chart_dim),
            grid(chart_dim, n_charts, dim, chart_dim),
            grid(chart_dim, n_charts, dim),
        ),
        grad_x_hat=normal(dtype, n_rows, dim),
        grad_error=normal(torch.float32, n_rows) if case.with_error else None,
        relu=case.relu,
    )


def mix_call(inputs: Inputs, save: bool = True) -> MixCall:
    return MixCall(
        backend="triton",
        x=inputs.x,
        alpha=inputs.alpha,
        charts=inputs.charts,
        relu=inputs.relu,
        with_error=inputs.grad_error is not None,
        save=save,
        dtype=inputs.x.dtype,
        **inputs.weights._asdict(),
    )


def forward(inputs: Inputs, save: bool = True) -> MixOutputs:
    return kernels.mix_forward(mix_call(inputs, save))


def backward(inputs: Inputs, outputs: MixOutputs, call: MixCall | None = None) -> MixGradients:
    """The gradients through `call`, which by default is the one that `forward` made."""
    call = call or mix_call(inputs)
    return kernels.mix_backward(
        MixBackwardCall(
            forward=call,
            codes=outputs.codes,
            residual=outputs.residual,
            plan=outputs.plan,
            grad_x_hat=inputs.grad_x_hat,
            grad_error=inputs.grad_error,
            need_grad_x=call.given_codes is None,
        )
    )


def gradients(inputs: Inputs, outputs: MixOutputs) -> list[Tensor]:
    """Those of x, alpha and the weights."""
    return [grad for grad in backward(inputs, outputs) if grad is not None]


def step(inputs: Inputs) -> dict[str, Tensor]:
    """The kernels' outputs and gradients."""
    outputs = forward(inputs)
    return dict(zip(RESULTS, (outputs.x_hat, outputs.error, *gradients(inputs, outputs)), strict=True))


def framed_step(
    inputs: Inputs, masked: bool, parameters: torch.dtype | None = None, curved: bool = False
) -> None:
    """The launches of a layer's step. `parameters` is the dtype of x and the weights, as under autocast.

    A `curved` layer makes its own codes, and gives them to the mix.
    """
    dtype = parameters or inputs.x.dtype
    x, weights = inputs.x.to(dtype), Weights._make(weight.to(dtype) for weight in inputs.weights)
    n_charts, chart_dim, dim = weights.enc_weight.shape
    ones = inputs.alpha.new_ones
    mask = torch.arange(len(x), device=x.device) % 3 != 1 if masked else None
    gate_call = GateCall(
        backend="triton",
        x=x,
        weight=weights.dec_bias,
        temperature=ones(()),
        mask=mask,
        centre=ones(dim),
        scale=ones(()),
        top_k=None if inputs.charts is None else inputs.alpha.shape[1],
        with_entropy=inputs.grad_error is not None,
    )
    routing = kernels.gate_forward(gate_call)
    call = mix_call(inputs)._replace(
        x=x,
        alpha=routing.alpha,
        charts=None if inputs.charts is None else routing.charts,
        mask=mask,
        shift=ones(dim),
        scale=ones(()),
        row_origin=ones(n_charts, dim),
        code_origin=ones(n_charts, chart_dim),
        **weights._asdict(),
    )
    if curved:
        codes, unused = ones((*routing.alpha.shape, chart_dim), dtype=call.dtype), x.new_empty(0)
        call = call._replace(
            given_codes=codes, enc_weight=unused, enc_bias=unused, row_origin=None, code_origin=None
        )
    grads = backward(inputs, kernels.mix_forward(call), call)
    kernels.gate_backward(
        GateBackwardCall(gate_call, call.alpha, call.charts, grads.alpha, inputs.grad_error, need_grad_x=True)
    )


def reference_step(inputs: Inputs, dtype: torch.dtype) -> dict[str, Tensor]:
    """The same from `fastatlas.reference` in `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    x, *weights = (tensor.detach().to(dtype).requires_grad_() for tensor in (inputs.x, *inputs.weights))
    alpha = inputs.alpha.detach().to(wide).requires_grad_()
    routing = (alpha,) if inputs.charts is None else (alpha, inputs.charts)
    mix = reference.atlas_mix_with_error if inputs.charts is None else reference.routed_mix_with_error
    x_hat, error = mix(x, *routing, *weights, decoder_activation="relu" if inputs.relu else "identity")
    outputs, upstream = [x_hat], [inputs.grad_x_hat.to(dtype)]
    if inputs.grad_error is None:
        error = error[:0]
    else:
        outputs.append(error)
        upstream.append(inputs.grad_error.to(wide))
    grads = torch.autograd.grad(outputs, (x, alpha, *weights), upstream)
    return dict(zip(RESULTS, (x_hat.detach(), error.detach(), *grads), strict=True))


def overlap_step(alpha: Tensor, grad: Tensor) -> dict[str, Tensor]:
    call = OverlapCall("triton", alpha)
    return {
        "overlap": kernels.overlap_forward(call),
        "grad_alpha": kernels.overlap_backward(OverlapBackwardCall(call, grad)),
    }


def reference_overlap_step(alpha: Tensor, grad: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    alpha = alpha.detach().to(dtype).requires_grad_()
    total = reference.overlap(alpha) * len(alpha)
    return {"overlap": total.detach(), "grad_alpha": torch.autograd.grad(total, alpha, grad.to(dtype))[0]}


def relative_error(value: Tensor, truth: Tensor) -> float:
    return float((value.double() - truth).norm() / truth.double().norm().clamp(min=1e-300))


def judge(
    ours: dict[str, float], plain: dict[str, float], dtype: torch.dtype, longest_sum: int
) -> dict[str, float]:
    """Assert that each relative error is at most twice plain PyTorch's, and return ours.

    Where PyTorch happens to be exact, its error counts as one rounding to `dtype` after a float32 sum.
    """
    floor = (torch.finfo(dtype).eps + math.sqrt(longest_sum) * torch.finfo(torch.float32).eps) / 2
    for name, error in ours.items():
        limit = 2 * max(plain[name], floor)
        assert error <= limit, f"{name}: relative error {error:.3g} is over {limit:.3g}"
    return ours


def check_mix(inputs: Inputs, ours: dict[str, Tensor] | None = None) -> dict[str, float]:
    """All rows against float64, a chunk at a time, so that the reference's [N, m, D] need not fit."""
    ours, dtype = ours or step(inputs), inputs.x.dtype
    n_rows, dim = inputs.x.shape
    size = max(1, _CHUNK_ELEMENTS // (inputs.alpha.shape[1] * max(dim, inputs.weights.enc_bias.shape[1])))
    squares = {name: torch.zeros(3, dtype=torch.float64) for name in RESULTS}  # two errors, and the truth
    totals: dict[str, Any] = dict.fromkeys(RESULTS[4:], 0)

    def add(name: str, value: Tensor, plain: Tensor, truth: Tensor) -> None:
        squares[name] += torch.stack([t.square().sum() for t in (value - truth, plain - truth, truth)]).cpu()

    for first in range(0, max(n_rows, 1), size):
        rows = slice(first, first + size)
        chunk = Inputs(*(given[rows] if isinstance(given, Tensor) else given for given in inputs))
        plain, truth = reference_step(chunk, dtype), reference_step(chunk, torch.float64)
        for name in RESULTS[:4]:
            add(name, ours[name][rows], plain[name], truth[name])
        for name in totals:
            totals[name] += torch.stack([plain[name].double(), truth[name]])
    for name, total in totals.items():
        add(name, ours[name], *total)
    errors = [
        {name: float(s[i] / s[2].clamp(min=1e-300)) ** 0.5 for name, s in squares.items()} for i in (0, 1)
    ]
    return judge(*errors, dtype, max(n_rows, dim, inputs.alpha.shape[1]))


def check_overlap(alpha: Tensor, grad: Tensor) -> dict[str, float]:
    ours = overlap_step(alpha, grad)
    assert torch.equal(ours["overlap"], ours["overlap"].T), "the overlap is not symmetric"
    plain, truth = (reference_overlap_step(alpha, grad, dtype) for dtype in (torch.float32, torch.float64))
    errors = [{name: relative_error(found[name], truth[name]) for name in truth} for found in (ours, plain)]
    return judge(*errors, torch.float32, max(alpha.shape))
