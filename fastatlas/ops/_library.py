"""The kernels as `torch.library` operators: implementation, fake tensors, autograd and autocast.

These use `Library` directly: `custom_op` and `register_autograd` cost several times more than a small kernel.
Tensors are made contiguous inside each operator, so a compiler may hand it any strides.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastatlas._modes import intercepted
from fastatlas._precision import autocast_dtype, without_autocast
from fastatlas.ops.backends import load
from fastatlas_kernels.interface import Saved, Weights

_library = torch.library.Library("fastatlas", "FRAGMENT")
_INPUTS = (
    "Tensor x, Tensor alpha, Tensor? charts, "
    "Tensor enc_weight, Tensor enc_bias, Tensor dec_weight, Tensor dec_bias"
)


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.fastatlas, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def _differentiable(
    operator: Any, gradients: Callable[..., Any], keep: Callable[..., None] = lambda *_: None
) -> Callable[..., Any]:
    """Register the operator's derivative, and return the quickest way to call the operator."""

    def compute(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = compute(*inputs)
        keep(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(operator.name(), (torch.autograd.Function,), methods)

    def record(*inputs: Any) -> Any:
        needed = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        return function.apply(*inputs) if needed else compute(*inputs)

    def call(*inputs: Any) -> Any:
        # With nothing ahead of autograd, the dispatcher would only hand the call back to Python.
        if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
            return operator(*inputs)
        return record(*inputs)

    _library.impl(operator, record, "Autograd")
    return call


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _mix(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, relu, with_error, save, backend = arguments
    x, alpha, charts, *weights = _contiguous(*tensors)
    x_hat, error, saved = load(backend).mix_forward(
        x, alpha, charts, Weights(*weights), relu, with_error, save
    )
    return x_hat, error, *saved


def _mix_fake(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, _, with_error, save, backend = arguments
    x, alpha, charts, *weights = _contiguous(*tensors)
    x_hat, error, saved = load(backend).mix_outputs(x, alpha, charts, Weights(*weights), with_error, save)
    return x_hat, error, *saved


def _mix_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, relu, need_grad_x, backend = arguments
    grad_x_hat, grad_error, x, alpha, charts, *rest = _contiguous(*tensors)
    weights, saved = Weights(*rest[:4]), Saved(*rest[4:])
    with without_autocast(x.device):
        grad_x, grad_alpha, grad_weights = load(backend).mix_backward(
            grad_x_hat, grad_error, x, alpha, charts, weights, saved, relu, need_grad_x
        )
    return grad_x, grad_alpha, *grad_weights


def _mix_backward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    _, _, x, alpha, _, *weights, _, _, _, _, need_grad_x, _ = arguments
    return x.new_empty(x.shape if need_grad_x else 0), *(t.new_empty(t.shape) for t in (alpha, *weights))


_MIX = _define(
    f"mix({_INPUTS}, bool relu, bool with_error, bool save, str backend)"
    " -> (Tensor x_hat, Tensor error, Tensor codes, Tensor residual, Tensor plan)",
    _mix,
    _mix_fake,
)
_MIX_BACKWARD = _define(
    f"mix_backward(Tensor grad_x_hat, Tensor? grad_error, {_INPUTS}, Tensor codes, Tensor residual,"
    " Tensor plan, bool relu, bool need_grad_x, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _mix_backward,
    _mix_backward_fake,
)
_OVERLAP_SUM = _define(
    "overlap_sum(Tensor alpha, str backend) -> Tensor",
    lambda alpha, backend: load(backend).overlap_forward(alpha.contiguous()),
    lambda alpha, backend: alpha.new_empty((alpha.shape[1], alpha.shape[1]), dtype=torch.float64),
)
_OVERLAP_SUM_BACKWARD = _define(
    "overlap_sum_backward(Tensor grad, Tensor alpha, str backend) -> Tensor",
    lambda grad, alpha, backend: load(backend).overlap_backward(*_contiguous(grad, alpha)),
    lambda grad, alpha, backend: alpha.new_empty(alpha.shape),
)


def _mix_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.relu, ctx.with_error, ctx.save, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2 if ctx.with_error else 1 :])
    ctx.set_materialize_grads(False)


def _mix_gradients(ctx: Any, grad_x_hat: Tensor | None, grad_error: Tensor | None, *_: None) -> Any:
    tensors = ctx.saved_tensors
    inputs, saved = tensors[:7], tensors[7:]
    if not ctx.save:  # a graph that was traced for inference is being trained
        saved = _recorded_mix(*inputs, ctx.relu, ctx.with_error, True, ctx.backend)[2:]
    if grad_x_hat is None:
        grad_x_hat = torch.zeros_like(inputs[0])
    need_grad_x = ctx.needs_input_grad[0]
    grad_x, grad_alpha, *grad_weights = mix_backward(
        grad_x_hat,
        grad_error if ctx.with_error else None,
        *inputs,
        *saved,
        ctx.relu,
        need_grad_x,
        ctx.backend,
    )
    return grad_x if need_grad_x else None, grad_alpha, None, *grad_weights, None, None, None, None


def _overlap_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    alpha, ctx.backend = inputs
    ctx.save_for_backward(alpha)


def _overlap_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return overlap_sum_backward(grad.float(), *ctx.saved_tensors, ctx.backend), None


def _no_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise RuntimeError('The fused kernels have no second derivatives. Use backend="reference".')


def _mix_under_autocast(x: Tensor, alpha: Tensor, charts: Tensor | None, *rest: Any) -> Any:
    """Rows and weights are cast as for `nn.Linear`; alpha stays float32."""
    x, *weights = (tensor.to(autocast_dtype(tensor)) for tensor in (x, *rest[:4]))
    with without_autocast(x.device):
        return _MIX(x, alpha, charts, *weights, *rest[4:])


_recorded_mix = _differentiable(_MIX, _mix_gradients, _mix_context)
mix_backward = _differentiable(_MIX_BACKWARD, _no_second_derivative)
overlap_sum = _differentiable(_OVERLAP_SUM, _overlap_gradients, _overlap_context)
overlap_sum_backward = _differentiable(_OVERLAP_SUM_BACKWARD, _no_second_derivative)
_library.impl("mix", _mix_under_autocast, "AutocastCPU")
_library.impl("mix", _mix_under_autocast, "AutocastCUDA")


def mix(tensors: tuple[Tensor | None, ...], relu: bool, with_error: bool, backend: str) -> tuple[Tensor, ...]:
    """The operator or, in plain inference, its implementation: dispatching costs more than a row does."""
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    run = _recorded_mix if save or intercepted(tensors) else _mix
    return run(*tensors, relu, with_error, save, backend)
