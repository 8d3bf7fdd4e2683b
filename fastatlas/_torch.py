"""What PyTorch is doing around the current call, and which dtype a computation runs in.

Much of this needs private names of torch, so look here first when a new version of torch breaks something.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, overrides
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype}
_CPU_MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
# The functions and methods that the TF32 setting reaches, without their underscores.
_MATRIX_PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv"}
_MATRIX_PRODUCTS |= {"linear", "bilinear", "einsum", "tensordot", "inner", "cdist"}

any_requires_grad = torch._C._any_requires_grad  # takes any arguments, and looks at the tensors among them
below_autograd = torch._C._AutoDispatchBelowAutograd  # a context in which operators skip their derivative
assert_async = torch._assert_async  # checks a tensor's value without waiting for its device
register_namedtuple = _pytree._register_namedtuple


# Modes


def constant_when_compiled(function: _Function) -> _Function:
    """Mark `function` so that `torch.compile` runs it once, in tracing, and keeps the result.

    This is `torch.compiler.assume_constant_result`, without importing the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def backward_pass_id() -> int:
    """A number for the backward pass that this thread is running, or -1 outside any."""
    return torch._C._current_graph_task_id()


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as when activation checkpointing repeats it."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def exporting() -> bool:
    """`torch.compiler.is_exporting()`, which torch 2.11 folds to True in every compiled graph."""
    return torch.compiler._is_exporting_flag


def transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is on."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def traced(arguments: Iterable[object]) -> bool:
    """Whether a compiler, tracer, transform, mode or subclass stands between us and the tensors' values."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or not _PLAIN.issuperset(map(type, arguments))
    )


def intercepted(arguments: Iterable[object]) -> bool:
    """Whether the call is `traced`, or a profiler or a function mode needs to see an operator."""
    return bool(
        traced(arguments)
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def is_sharded(tensor: object) -> bool:
    """Whether this is a DTensor, told without importing its package."""
    return hasattr(tensor, "to_local")


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode for the block; afterwards each submodule is back in its own mode."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


# Devices


@constant_when_compiled
def has_float64(device: torch.device) -> bool:
    """Whether `device` can hold float64. Apple's MPS cannot, and nor can some other accelerators."""
    if device.type in ("cpu", "cuda", "meta", "mps"):
        return device.type != "mps"
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work for `device` is done: on it if it can be, and otherwise on the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def to_float64(tensor: Tensor) -> Tensor:
    """`tensor.double()`, on its `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


def median(values: Tensor, dim: int) -> Tensor:
    """`values.median(dim).values`, by way of the CPU, since in deterministic mode CUDA refuses it."""
    return values.cpu().median(dim).values.to(values.device)


# Precision


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which `nn.Linear` would read this tensor: autocast's, when that is on and applies."""
    # `device.type` builds a string, which is slow beside one token's arithmetic.
    device = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


@constant_when_compiled
def _matmuls_round() -> bool:
    """Whether torch may round a float32 matmul's operands, to TF32 or bfloat16."""
    settings = torch.backends.cuda.matmul.fp32_precision, _CPU_MATMUL.fp32_precision
    return not {"none", "ieee"}.issuperset(settings)


def exact_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias` to all the digits of their dtype, whatever autocast and TF32 are set to."""
    with without_autocast(rows.device):
        if rows.dtype != torch.float32 or not _matmuls_round() or not has_float64(rows.device):
            return torch.nn.functional.linear(rows, weight, bias)
        wide_bias = None if bias is None else bias.double()
        return torch.nn.functional.linear(rows.double(), weight.double(), wide_bias).float()


class _MatmulsInFloat64(TorchFunctionMode):
    """Computes each float32 matrix product in float64, which no setting rounds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name.strip("_") not in _MATRIX_PRODUCTS:
            return function(*args, **kwargs)
        tensors = [value for value in _pytree.tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if not all(tensor.dtype == torch.float32 and has_float64(tensor.device) for tensor in tensors):
            return function(*args, **kwargs)

        wide_args, wide_kwargs = _pytree.tree_map_only(Tensor, Tensor.double, (args, kwargs))
        result = function(*wide_args, **wide_kwargs)
        is_in_place = name.endswith("_") and not name.startswith("_")
        target = args[0] if is_in_place else kwargs.get("out")
        return result.float() if target is None else target.resize_as_(result.float()).copy_(result)


def _is_without_tf32() -> bool:
    return isinstance(overrides._get_current_function_mode(), _MatmulsInFloat64)


def without_tf32() -> contextlib.AbstractContextManager[object]:
    """For work on distances, which are small differences of products, and decide which chart a row is in.

    In the block, torch's float32 matmuls keep all their digits. Its TF32 setting is never touched: that is
    shared by all threads, and writing back the value that was read can stop it from following its parent.
    """
    if _matmuls_round() and not _is_without_tf32():
        return _MatmulsInFloat64()
    return contextlib.nullcontext()


def _own_tf32_setting() -> str:
    """That of CUDA's matmuls, or "none" if they inherit it. torch only tells the value that is in force."""
    if torch.backends.cuda.matmul.fp32_precision == "none":
        return "none"
    parents: tuple[Any, ...] = (torch.backends, torch.backends.cudnn)  # from the top
    with contextlib.ExitStack() as restore:
        for parent in parents:
            restore.callback(setattr, parent, "fp32_precision", parent.fp32_precision)
            parent.fp32_precision = "none"
        return str(torch.backends.cuda.matmul.fp32_precision)


@contextlib.contextmanager
def keeping_tf32_inherited() -> Iterator[None]:
    """Around `torch.compile`, which writes an inherited TF32 setting back as the matmuls' own."""
    is_inherited = _own_tf32_setting() == "none"
    try:
        yield
    finally:
        if is_inherited:
            torch.backends.cuda.matmul.fp32_precision = "none"


def with_callers_precision() -> contextlib.AbstractContextManager[object]:
    """Turns `without_tf32` off for the block, in which the user's own code runs."""
    return overrides._pop_mode_temporarily() if _is_without_tf32() else contextlib.nullcontext()
