"""Holds the compiled kernels to float64 with no GPU, by running whole layers in `emulator.py`.

python -m benchmarks.gpu.emulated [NAME ...] [--arch sm_80]
"""

import argparse
import contextlib
import copy
import importlib
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

import fastatlas
from benchmarks.gpu import checks
from benchmarks.gpu.cases import Case, check_mix, judge, make_inputs, relative_error
from benchmarks.gpu.compiler import TARGETS
from benchmarks.gpu.emulator import emulate
from benchmarks.gpu.layer_checks import leave_the_corners
from fastatlas_kernels import triton as kernels


def _random_layer(case: Case, options: dict[str, Any]) -> tuple[fastatlas.AtlasAutoencoder, Tensor]:
    """A float32 layer with a frame and origins, and rows for it."""
    torch.manual_seed(0)
    layer = fastatlas.AtlasAutoencoder(
        case.dim, case.n_charts, case.chart_dim, top_k=case.top_k, backend="reference", **options
    )
    with torch.no_grad():
        layer.gate.centres.copy_(torch.nn.functional.normalize(layer.gate.centres))
        layer.gate.temperature.fill_(case.dim**-0.5)
        layer.scale.fill_(case.dim**0.5)
        layer.centre.uniform_()
        layer.shift.copy_(layer.centre - 1)
        layer.row_origin.uniform_(0, case.dim**-0.5)
        layer.code_origin.uniform_()
    return layer, torch.randn(case.n_rows, case.dim) + layer.centre


def _results(layer: fastatlas.AtlasAutoencoder, x: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """A training step's outputs and gradients."""
    inputs = {"x": x.clone().requires_grad_(), **dict(layer.named_parameters())}
    output = layer(inputs["x"], mask, return_details=True)
    outputs = {name: getattr(output, name)[mask] for name in ("x_hat", "chart_error", "entropy")}
    # These upstream gradients are the same in every dtype, and keep the three terms of a like size.
    generator = torch.Generator().manual_seed(0)
    grad_x_hat = torch.randint(-8, 9, outputs["x_hat"].shape, generator=generator) / 8
    loss = (
        (outputs["x_hat"] * grad_x_hat).sum() + outputs["chart_error"].sum() / 16 + outputs["entropy"].sum()
    )
    grads = torch.autograd.grad(loss, list(inputs.values()))
    found = outputs | {f"{name}.grad": grad for name, grad in zip(inputs, grads, strict=True)}
    return {name: value.detach() for name, value in found.items()}


def check_layer(case: Case, autocast: bool = False, **options: Any) -> dict[str, float]:
    """A layer's step, with NaN in its masked rows. `options` go to the layer."""
    dtype = getattr(torch, case.dtype)
    layer, x = _random_layer(case, options)
    if not autocast:
        layer, x = layer.to(dtype), x.to(dtype)
    if dtype != torch.float32:
        leave_the_corners(layer, x)
    mask = torch.arange(case.n_rows) % 5 != 1
    x[~mask] = torch.nan
    exact = _results(copy.deepcopy(layer).double(), x.double(), mask)
    errors = {}
    for backend in ("triton", "reference"):
        layer.backend = backend
        with torch.autocast("cpu", dtype) if autocast else contextlib.nullcontext():
            found = _results(layer, x, mask)
        errors[backend] = {name: relative_error(found[name], exact[name]) for name in exact}
    return judge(errors["triton"], errors["reference"], dtype, max(case.n_rows, case.dim))


def check_ops(case: Case, **changed_tiles: dict[str, object]) -> dict[str, float]:
    """The mix with no frame, on inputs whose ReLUs differ from row to row and cannot flip by rounding."""
    with checks.switched_tiles(case, changed_tiles):
        return check_mix(make_inputs(case, "cpu"))


# Each check's card, and the check. The shapes fit no tile, and give most loops more than one turn.
CHECKS: dict[str, tuple[str, Callable[[], dict[str, float]]]] = {
    "dense": ("sm_90", partial(check_layer, Case(150, 208, 7, 16))),
    "one-launch": ("sm_90", partial(check_ops, Case(140, 272, 9, 16), forward={"programs": 1})),
    "one-token": ("sm_90", partial(check_layer, Case(1, 1040, 6, 16, dtype="float16"))),
    "routed": ("sm_90", partial(check_layer, Case(70, 144, 9, 16, top_k=3), autocast=True)),
    "points": ("sm_90", partial(check_layer, Case(101, 3, 20, 2, dtype="float32"))),
    "features": (
        "sm_90",
        partial(check_layer, Case(140, 80, 3, 4, dtype="float16"), n_features=100, feature_k=5),
    ),
    "curved": ("sm_90", partial(check_layer, Case(70, 80, 5, 3, dtype="float32"), hidden_dim=16)),
    "curved-routed": (
        "sm_90",
        partial(check_layer, Case(40, 48, 6, 3, top_k=2, dtype="float32"), hidden_dim=16),
    ),
    "deep-float32": ("sm_90", partial(check_ops, Case(70, 80, 3, 104, dtype="float32", with_error=True))),
    "overlap": ("sm_90", partial(checks.overlap_parity, 70, 37, "cpu")),
    "default-tiles": ("sm_100", partial(check_ops, Case(100, 144, 5, 12, with_error=True))),
    "turing-float16": ("sm_75", partial(check_layer, Case(70, 40, 5, 12, dtype="float16"))),
    "turing-float32": (
        "sm_75",
        partial(check_layer, Case(40, 40, 6, 4, top_k=2, dtype="float32"), n_features=100, feature_k=5),
    ),
}


def all_kernels() -> set[str]:
    """The package's kernels: its Triton functions that no other one calls."""
    names = [module.name for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    names.remove(f"{kernels.__name__}.probe")  # it tests the interpreter, and is never compiled
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    functions = {member.fn for member in members if isinstance(member, triton.JITFunction)}
    called = {name for function in functions for name in function.__code__.co_names}
    return {function.__name__ for function in functions} - called


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the compiled kernels on the CPU, against float64.")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--arch", choices=[arch for arch in TARGETS if arch.startswith("sm_")])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CHECKS):
        parser.error(f"no check is named {', '.join(sorted(unknown))}; there are {', '.join(CHECKS)}")

    torch.use_deterministic_algorithms(True)  # which also fills `torch.empty` with NaN
    left = all_kernels()
    for name in arguments.names or CHECKS:
        usual_arch, check = CHECKS[name]
        arch = arguments.arch or usual_arch
        with emulate(arch) as launches:
            errors = check()
        ran = " ".join(dict.fromkeys(launch.name for launch in launches))
        print(f"{name}, {arch}: largest relative error {max(errors.values()):.1e}, from {ran}", flush=True)
        left -= {launch.metadata.name for launch in launches}
    if left and not arguments.names:
        raise SystemExit(f"No check ran {', '.join(sorted(left))}. Add one to CHECKS in {__file__}.")


if __name__ == "__main__":
    main()
