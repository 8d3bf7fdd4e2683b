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
from fastatlas_kernels.cpu import processor
from fastatlas_kernels.cpu.extension import default_isa, has_amx
from fastatlas_kernels.cpu.mix import suits_amx

ADVICE = ' Use backend="reference".'
_warned: set[str] = set()

# From these sizes on, identity decoders run as two matmuls on a GPU or on bfloat16 units. Below them, the
# steps around the matmuls are estimated to cost more than the matmuls save.
LEAST_MATMUL_SIDE = 128  # of N, D and m d
LEAST_CPU_MATMUL = 1 << 27  # N D m d: about a millisecond in the C++ kernels
LEAST_GPU_MATMUL = 1 << 34  # N D m d: as long as it takes to launch those steps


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
    return None


def _card_obstacle(device: torch.device, uses_bfloat16: bool) -> str | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (7, 5):
        return f"it needs compute capability 7.5 or newer, and this GPU has {major}.{minor}"
    if major < 8 and uses_bfloat16:
        return f"a GPU of compute capability {major}.{minor} has no bfloat16, so use float16 or float32"
    return None


def _wrong_device(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return None if backend == "cpu" and rows.is_cpu else _device_obstacle(backend, rows.device)


def _wrong_dtype(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return (
        None if rows.dtype in interface.DTYPES else f"it takes float32, float16 or bfloat16, got {rows.dtype}"
    )


def _in_a_transform(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return "it has no rules for torch.func transforms or forward-mode derivatives" if transforming() else None


def _old_card(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    if not rows.is_cuda:
        return None
    return _card_obstacle(rows.device, torch.bfloat16 in (rows.dtype, autocast_dtype(rows)))


def _interpreted_bfloat16(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    if backend != "triton" or os.environ.get("TRITON_INTERPRET") != "1" or backends.MISSING[backend]:
        return None
    if torch.bfloat16 in (rows.dtype, autocast_dtype(rows)) and not backends.interpreter_has_bfloat16():
        return "Triton's interpreter computes bfloat16 wrongly"
    return None


def _past_a_limit(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return too_large


def _not_installed(backend: str, rows: Tensor, too_large: str | None) -> str | None:
    return backends.why_missing(backend)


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
    """The backend for a call. `held` names what the reference would write to memory, for the warning."""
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
            cost = (
                f"That writes {held} to memory, at least {megabytes:,.1f} MB for each 1,000 rows. "
                "It holds one block of rows at a time, or all of them under torch.compile."
            )
            _warn_once(rule.when, kernels, obstacle, cost)
        return "reference"
    return kernels


@constant_when_compiled
def _warn_once(rule: str, backend: str, obstacle: str, cost: str) -> None:
    """Once for each rule, and not for each size: `fit` tries many numbers of charts."""
    if rule not in _warned:
        _warned.add(rule)
        warnings.warn(
            f'fastatlas is using its slow reference backend in place of "{backend}": {obstacle}. {cost}',
            stacklevel=6,
        )


# The choice of path


def use_two_matmuls(
    backend: str,
    chosen: str,
    x: Tensor,
    enc_weight: Tensor,
    frame: interface.Frame | None,
    *,
    needs_grad: bool,
) -> bool:
    """Whether two plain matmuls should compute a dense mix that has identity decoders and no chart error.

    `chosen` is what `choose` returned.
    """
    if backend != "auto":
        return False
    if chosen == "reference" or (chosen == "triton" and frame is None):
        return True
    n_charts, chart_dim, dim = enc_weight.shape
    n_rows, dtype = x.numel() // dim, autocast_dtype(x) if frame is None else frame.dtype

    if chosen == "triton":
        # float16 needs more passes over the rows to apply the frame, and those use up the gain.
        is_faster, least_work = dtype != torch.float16, LEAST_GPU_MATMUL
    elif dtype == torch.bfloat16:
        # With AMX, the C++ kernels have the two matmuls themselves, but not their backward pass.
        is_faster = _has_bfloat16_units() and (needs_grad or not _has_amx())
        least_work = LEAST_CPU_MATMUL
    else:
        # In float32 the C++ kernels are about as fast as a matmul, and they apply a frame for free.
        is_plain_float32 = frame is None and dtype == torch.float32 and not torch.compiler.is_compiling()
        return is_plain_float32 and chart_dim >= 8 and dim >= 512 and n_rows >= 512

    if not is_faster or min(dim, n_charts * chart_dim) < LEAST_MATMUL_SIDE:
        return False
    return not _surely_below(n_rows, max(LEAST_MATMUL_SIDE, least_work // enc_weight.numel()))


def _surely_below(size: int, limit: int) -> bool:
    """`size < limit`, but False in a compiled graph that serves many sizes, and that is not to be split."""
    if not torch.compiler.is_compiling():
        return size < limit
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(size < limit)


@constant_when_compiled
def _has_bfloat16_units() -> bool:
    return processor.has_bfloat16_units()


@constant_when_compiled
def _has_amx() -> bool:
    return has_amx()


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
    """Whether one C++ call can compute the whole layer, when only x_hat is wanted."""
    x, gate, top_k, weights, relu, frame = call
    if torch.compiler.is_compiling() or not x.is_cpu or intercepted((x, *gate, *weights, *frame)):
        return False
    if torch.is_grad_enabled() and any_requires_grad(x, gate.weight, gate.bias, *weights):
        return False
    if weights.enc_weight.ndim != 3:  # the ops say what is wrong
        return False
    n_charts, chart_dim, dim = weights.enc_weight.shape
    if choose(backend, x, n_charts, chart_dim, dim, routed=top_k is not None) != "cpu":
        return False
    if relu or top_k is not None:
        return True
    return not use_two_matmuls(backend, "cpu", x, weights.enc_weight, frame, needs_grad=False)


# The table

_REFERENCE = "the reference"
# In order. Under "auto" the first that applies selects the reference. A named backend raises instead.
_OBSTACLES = (
    Rule(
        when="the device is neither a CPU nor a GPU",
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
        when="the GPU's compute capability is below 7.5, or is 7.5 (a T4) and the dtype is bfloat16",
        runs=f"{_REFERENCE}, with one warning",
        why="the kernels are not compiled for older cards, and bfloat16 needs 8.0",
        test=_old_card,
        warns=True,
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
        when="the device's kernels are not installed, or do not load",
        runs=f"{_REFERENCE}, with one warning",
        why="they need a compiler, and on a GPU also Triton and Python's headers",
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
        runs="two plain matmuls in place of the reference. They also replace the kernels for large calls on "
        "a GPU (but for a float16 layer), and for large bfloat16 calls on a processor with bfloat16 units. "
        "Outside a layer, they do so for every call on a GPU, and for large float32 calls on a CPU",
        why="with no ReLU, the sum over charts folds into the second matmul. The chart error needs each "
        "chart's own output, so it stays with the kernels",
        test=use_two_matmuls,
    ),
    Rule(
        when="such a mix is in bfloat16 and needs no gradient, on the C++ kernels and a processor with AMX",
        runs="the two matmuls in one C++ kernel",
        why="it applies the frame, the ReLU and the weights while the matmuls run",
        test=suits_amx,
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
        obstacle = (
            backends.why_missing(backend)
            or _device_obstacle(backend, torch.device(device))
            or _card_obstacle(torch.device(device), uses_bfloat16=False)
        )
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
