"""Every choice of backend and of path. `RULES`, at the end of this file, lists them with their reasons.

The choice among a backend's own kernels is that backend's: `choose_kernel` in `cpu/mix.py`, and
`dense_forward` and `dense_backward` in `triton/dense.py`.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import (
    any_requires_grad,
    autocast_dtype,
    constant_when_compiled,
    intercepted,
    transforming,
)
from fastatlas.ops import backends
from fastatlas_kernels import interface
from fastatlas_kernels.cpu.extension import default_isa

ADVICE = ' Use backend="reference".'
_warned: set[str] = set()


class Rule(NamedTuple):
    """One row of the table."""

    when: str
    runs: str
    why: str
    test: Callable[..., Any]  # the function that decides whether the row applies
    warns: bool = False  # whether "auto" warns, because the caller could not have seen it coming


# Obstacles. Each takes a backend, the rows and a broken size limit (or None). It returns why that backend
# cannot run the call, or None.


def _device_obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "cpu":
        return None if device.type == "cpu" else f"it needs CPU tensors, got tensors on {device}"
    if device.type != "cuda":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            return None
        return f"it needs GPU tensors (or TRITON_INTERPRET=1), got tensors on {device}"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "it needs compute capability 8.0 or newer"
    return None


def _wrong_device(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return None if backend == "cpu" and rows.is_cpu else _device_obstacle(backend, rows.device)


def _wrong_dtype(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return (
        None if rows.dtype in interface.DTYPES else f"it takes float32, float16 or bfloat16, got {rows.dtype}"
    )


def _in_a_transform(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return "it has no rules for torch.func transforms or forward-mode derivatives" if transforming() else None


def _interpreted_bfloat16(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    if backend != "triton" or os.environ.get("TRITON_INTERPRET") != "1" or backends.MISSING[backend]:
        return None
    if torch.bfloat16 in (rows.dtype, autocast_dtype(rows)) and not backends.interpreter_has_bfloat16():
        return "Triton's interpreter computes bfloat16 wrongly"
    return None


def _past_a_limit(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return too_large


def _not_installed(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return backends.MISSING[backend]


# The choice of backend


def choose(
    backend: str, rows: Tensor, n_charts: int, chart_dim: int = 1, dim: int = 1, *, routed: bool = False
) -> str:
    """Resolve "auto" for the device and the dtype of `rows`. A named backend is returned, or raises."""
    most_charts = interface.MAX_ROUTED_CHARTS if routed else interface.MAX_CHARTS
    too_large = None
    if dim > interface.MAX_DIM or n_charts > most_charts or chart_dim > interface.MAX_CHART_DIM:
        too_large = (
            f"it takes up to D = {interface.MAX_DIM}, m = {most_charts} and "
            f"d = {interface.MAX_CHART_DIM}, got D = {dim}, m = {n_charts} and d = {chart_dim}"
        )
    if routed:
        return _choose(backend, rows, too_large, "[N, m] logits and [N, k, D] outputs", n_charts + dim)
    return _choose(backend, rows, too_large, "[N, m, D] outputs", n_charts * dim)


def choose_for_features(backend: str, rows: Tensor, weight: Tensor) -> str:
    """`choose`, for the features whose encoders are `weight` [F, D]."""
    n_features, dim = weight.shape
    too_large = None
    if (
        dim > interface.MAX_DIM
        or n_features > interface.MAX_FEATURES
        or n_features * dim > interface.MAX_FEATURE_WEIGHTS
    ):
        too_large = (
            f"it takes up to D = {interface.MAX_DIM} and F = {interface.MAX_FEATURES} with F D below 2^31, "
            f"got D = {dim} and F = {n_features}"
        )
    return _choose(backend, more_demanding(rows, weight), too_large, "[N, F] values", n_features)


def more_demanding(rows: Tensor, weight: Tensor) -> Tensor:
    """Of two tensors that need not share a dtype, the one whose dtype may rule a backend out."""
    return weight if rows.dtype != torch.float64 and weight.dtype in (torch.float64, torch.bfloat16) else rows


def _choose(backend: str, rows: Tensor, too_large: str | None, held: str, floats_per_row: int) -> str:
    """`held` names what the reference would hold in memory, for the warning."""
    _checks.one_of("backend", backend, backends.BACKENDS)
    if backend == "reference":
        return backend
    kernels = backend
    if backend == "auto":
        kernels = "triton" if rows.is_cuda else "cpu"
    for rule in _OBSTACLES:
        obstacle = rule.test(kernels, rows, too_large)
        if obstacle is None:
            continue
        if backend != "auto":
            raise RuntimeError(f'backend="{backend}" cannot run this call: {obstacle}.{ADVICE}')
        if rule.warns:
            megabytes = 4 * floats_per_row / 1e3
            cost = f"That holds {held} in memory, at least {megabytes:,.1f} MB for each 1,000 rows."
            _warn_once(kernels, obstacle, cost)
        return "reference"
    return kernels


@constant_when_compiled
def _warn_once(backend: str, obstacle: str, cost: str) -> None:
    if obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f'fastatlas is using its slow reference backend in place of "{backend}": {obstacle}. {cost}',
            stacklevel=6,
        )


# The choice of path


def use_two_matmuls(backend: str, chosen: str, x: Tensor, chart_dim: int, *, framed: bool) -> bool:
    """For a dense mix with identity decoders and no chart error. `chosen` is what `choose` returned."""
    if backend != "auto":
        return False
    if chosen == "reference":
        return True
    if framed:
        return False
    if chosen == "triton":
        return True
    # The C++ kernels fold the sum over charts too, and lose only to large float32 matmuls.
    if torch.compiler.is_compiling() or autocast_dtype(x) != torch.float32:  # a graph must serve every N
        return False
    dim = x.shape[-1]
    return chart_dim >= 8 and dim >= 512 and x.numel() >= 512 * dim


def must_call_gate(gate: nn.Module, built_in: tuple[type, ...]) -> bool:
    """Whether a gate may do more than its parameters say."""
    return bool(
        type(gate) not in built_in
        or gate._forward_pre_hooks
        or gate._forward_hooks
        or gate._backward_pre_hooks
        or gate._backward_hooks
        or "forward" in gate.__dict__
    )


def use_one_call(call: interface.LayerCall, backend: str) -> bool:
    """For a layer of which only x_hat is wanted."""
    x, gate, top_k, weights, _, frame = call
    if torch.compiler.is_compiling() or not x.is_cpu or intercepted((x, *gate, *weights, *frame)):
        return False
    if torch.is_grad_enabled() and any_requires_grad(x, gate.weight, gate.bias, *weights):
        return False
    if weights.enc_weight.ndim != 3:  # the ops say what is wrong
        return False
    n_charts, chart_dim, dim = weights.enc_weight.shape
    return choose(backend, x, n_charts, chart_dim, dim, routed=top_k is not None) == "cpu"


# The table

_REFERENCE = "the reference"
# In order. Under "auto" the first that applies selects the reference. A named backend raises instead.
_OBSTACLES = (
    Rule(
        when="the device is neither a CPU, nor a GPU of compute capability 8.0 or newer",
        runs=_REFERENCE,
        why="there are no kernels for it",
        test=_wrong_device,
    ),
    Rule(
        when="the dtype is float64",
        runs=_REFERENCE,
        why="the kernels compute in float32",
        test=_wrong_dtype,
    ),
    Rule(
        when="a `torch.func` transform or forward-mode differentiation is on",
        runs=_REFERENCE,
        why="the kernels have only a backward pass",
        test=_in_a_transform,
    ),
    Rule(
        when="Triton's interpreter is on, and the dtype is bfloat16",
        runs=_REFERENCE,
        why="the interpreter computes it wrongly",
        test=_interpreted_bfloat16,
    ),
    Rule(
        when=f"D is over {interface.MAX_DIM:,}, d over {interface.MAX_CHART_DIM}, m over "
        f"{interface.MAX_CHARTS:,} ({interface.MAX_ROUTED_CHARTS:,} when routed), F over "
        f"{interface.MAX_FEATURES:,}, or F times D over {interface.MAX_FEATURE_WEIGHTS:,}",
        runs=f"{_REFERENCE}, with one warning",
        why="the kernels' working memory and offsets are sized for these limits",
        test=_past_a_limit,
        warns=True,
    ),
    Rule(
        when="the device's kernels are not installed",
        runs=f"{_REFERENCE}, with one warning",
        why="they need a compiler, and on a GPU also Triton",
        test=_not_installed,
        warns=True,
    ),
)
RULES = (
    *_OBSTACLES,
    Rule(
        when="none of the above applies",
        runs="the Triton kernels on a GPU, and the C++ kernels on a CPU",
        why="they never hold the outputs of all charts",
        test=choose,
    ),
    Rule(
        when='a dense mix under "auto" has identity decoders and no chart error',
        runs="two plain matmuls in place of the reference. Outside a layer they also replace the Triton "
        "kernels, and the C++ kernels for large float32 calls",
        why="with no ReLU, the sum over charts folds into the second matmul",
        test=use_two_matmuls,
    ),
    Rule(
        when="a layer's gate is custom, or is a built-in one that was subclassed or has a hook",
        runs="the gate as a module, and then the mix as usual",
        why="the gate's kernels would skip that code",
        test=must_call_gate,
    ),
    Rule(
        when="a layer on the C++ kernels needs no gradient, details or tracker, and is not being traced",
        runs="the gate and the mix in one C++ call",
        why="for one token, two ops' checks and allocations take as long as the arithmetic",
        test=use_one_call,
    ),
    Rule(
        when="a compiler, tracer, profiler, torch mode or tensor subclass is involved",
        runs="the same kernels, by way of `torch.ops.fastatlas`",
        why="those need to see an operator; other calls skip PyTorch's dispatcher, which is slow",
        test=intercepted,
    ),
)


def explain() -> dict[str, dict[str, str]]:
    """For people: each backend's state here, what "auto" takes on each device, and the table."""
    devices = {"cpu": "cpu", "cuda": "triton"} if torch.cuda.is_available() else {"cpu": "cpu"}
    obstacles: dict[str, str | None] = {"triton": backends.MISSING["triton"] or "PyTorch sees no GPU"}
    choices = {}
    for device, backend in devices.items():
        obstacle = backends.MISSING[backend] or _device_obstacle(backend, torch.device(device))
        obstacles[backend] = obstacle
        fastest = f"{backend}, the fastest for float32, float16 and bfloat16"
        choices[device] = f"reference, because {obstacle}" if obstacle else fastest
    ready = {
        "triton": "available: fused GPU kernels",
        "cpu": f"available: C++ {default_isa()} kernels on {torch.get_num_threads()} thread(s)",
    }
    states = {name: f"unavailable: {why}" if why else ready[name] for name, why in obstacles.items()}
    return {
        "backends": states | {"reference": "available: plain PyTorch"},
        "auto": choices,
        "rules": {
            str(number): f"If {rule.when}: {rule.runs}. Reason: {rule.why}."
            for number, rule in enumerate(RULES, 1)
        },
    }
