"""Checks on compiled kernels. They need no GPU, but a process without the interpreter.

test_compiled.py runs a sample. For every tile of every table, which is about a thousand kernels:

    python -m tests.triton_kernels.compiled everything [TARGET ...]
"""

import collections
import contextlib
import itertools
import re
import sys
from dataclasses import replace

import torch
import triton

from benchmarks.gpu import checks, sweep
from benchmarks.gpu.cases import SHAPES, Case, make_inputs, step
from benchmarks.gpu.compiler import TARGETS, compile_layer_step, compile_overlap, compile_step, pretend
from fastatlas_kernels.interface import (
    MAX_CHART_DIM,
    MAX_CHARTS,
    MAX_DIM,
    MAX_FEATURES,
    MAX_ROUTED_CHARTS,
    FeaturesBackwardCall,
    FeaturesCall,
)
from fastatlas_kernels.triton import config, features_backward, features_forward

DOT_KERNELS = {
    "forward",
    "encode",
    "decode",
    "expand",
    "backward_codes",
    "backward_decoder",
    "backward_once",
    "routed_weights",
}


def assert_launchable(arch, launches):
    for launch in launches:
        assert launch.metadata.shared <= TARGETS[arch], launch
        assert 0 < launch.grid[0] < 2**31 and min(launch.grid) > 0 and max(launch.grid[1:]) < 2**16, launch
        assert "tt.atomic" not in launch.artifact("ttir").read_text(), launch.name
        assert not launch.races(), f"{launch.name} {launch.tile} races on {launch.races()}"


def inefficiencies(arch, launch):
    """What costs speed but varies with the compiler's version, and so is reported and fails nothing."""
    code = launch.code()
    if code.spilled:
        yield f"spills {code.spilled} bytes"
    if launch.name.startswith("backward") and code.serialised:
        yield "awaits each wgmma before the next"
    if launch.name in DOT_KERNELS and code.matrix:
        # Hopper's wgmma needs 64 rows and four warps; the transposed kernels' rows are their columns.
        height = (
            launch.tile.cols if launch.name in ("backward_decoder", "routed_weights") else launch.tile.rows
        )
        wgmma = arch == "sm_90" and height >= 64 and launch.tile.warps >= 4
        if code.matrix != (best := "MFMA" if arch == "gfx942" else "HGMMA" if wgmma else "HMMA"):
            yield f"uses {code.matrix} and not {best}"


def assert_clean(arch, launches, half):
    assert_launchable(arch, launches)
    for launch in launches:
        for inefficiency in inefficiencies(arch, launch):
            print(f"Triton {triton.__version__}, {arch}: {launch.name} {inefficiency}", flush=True)
        wants_them = launch.name in DOT_KERNELS and (half or launch.tile.split)
        assert not wants_them or launch.code().matrix, f"{launch.name} has no tensor cores"
        if launch.name == "forward":
            # The codes are stored, then comes the barrier, and only then are they loaded.
            steps = re.findall(
                r"tt\.store|tt\.load|g(?:pu)?\.barrier|ttg\.barrier", launch.artifact("ttir").read_text()
            )
            assert re.match(r"(tt.load )+tt.store \S+barrier tt.load", " ".join(steps)), steps


def shapes(arch, *names):
    """Each name is a shape. "+error" makes it a step in training: masked, and under autocast."""
    for name in names:
        if name == "overlap":
            launches = compile_overlap(arch, 16384, 128)
        else:
            trains = name.endswith("+error")
            case = replace(SHAPES[name.removesuffix("+error")], with_error=trains)
            launches = compile_layer_step(arch, case, trains, torch.float32 if trains else None)
        assert launches
        assert_clean(arch, launches, "float32" not in name)


def limits(arch, dtype, chart_dim=MAX_CHART_DIM, with_error=True):
    """The largest D and m, with few rows, some, and more than 65,535 tiles of them, dense and routed."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    case = Case(0, MAX_DIM, MAX_CHARTS, chart_dim, None, "float32" if dtype == "tf32" else dtype, with_error)
    launches = compile_layer_step(
        arch, replace(case, n_rows=2**23 + 1, n_charts=MAX_ROUTED_CHARTS, top_k=100)
    )
    for n_rows in (16, 100, 2**23 + 1):
        launches += compile_layer_step(arch, replace(case, n_rows=n_rows))
    assert {launch.name for launch in launches} >= DOT_KERNELS - {"forward", "backward_once"}
    assert_launchable(arch, launches + compile_overlap(arch, 2**23 + 1, MAX_CHARTS))


def features(arch):
    """A step of top-k features, at a common size and at the limits."""
    for n_rows, dim, n_features, dtype in (
        (4096, 768, 24576, torch.float32),
        (9, 2047, MAX_FEATURES, torch.bfloat16),
    ):
        x, matrix = (
            torch.empty(n_rows, dim, device="meta"),
            torch.empty(n_features, dim, dtype=dtype, device="meta"),
        )
        call = FeaturesCall("triton", x, matrix, matrix.new_empty(n_features), matrix, top_k=32)
        with pretend(arch) as launches:
            y, values, indices = features_forward(call)
            features_backward(FeaturesBackwardCall(call, values, indices, y, values, need_grad_x=True))
        assert {launch.name for launch in launches} == {
            "select",
            "rank",
            "gate_rows",
            "feature_grad",
            "routed_gate_weight",
        }
        assert_launchable(arch, launches)


def precision(arch):
    """float32 dots reach the tensor cores only when torch allows TF32."""
    for setting, expected in (("highest", ""), ("high", "HMMA")):
        torch.set_float32_matmul_precision(setting)
        launches = compile_step(arch, Case(100, MAX_DIM, MAX_CHARTS, MAX_CHART_DIM, dtype="float32"))
        assert_launchable(arch, launches)
        assert {launch.code().matrix for launch in launches} == {expected}, setting


def recompiles(arch):
    """Count what Triton would compile for fifty values of N. A hook that returns True skips the work."""
    keys = collections.defaultdict(set)
    triton.knobs.runtime.jit_cache_hook = lambda fn, key, **_: keys[fn.name].add(key) or True
    for shape in ("gpt2", "points", "routed"):
        keys.clear()
        for n_rows in [1, 2, 15, 16, 17, 32, 33, 64, *(int(50 * 1.3**power) for power in range(42))]:
            compile_overlap(arch, n_rows, 1 + n_rows % 300)
            compile_layer_step(arch, replace(SHAPES[shape], n_rows=n_rows, with_error=True))
        # A kernel may have a form for few rows, or for a single slice.
        assert all(len(variants) <= 2 for variants in keys.values()), {
            name: len(v) for name, v in keys.items()
        }


def candidates(arch):
    """Every tile that one sweep may try, checked for races."""
    for job in sweep.jobs(rehearse=False):
        tile = config.look_up(arch, job.key(job.kernel))
        job = replace(job, cases=job.cases[:1])
        for candidate in sweep.neighbours(job, tile):
            with contextlib.suppress(triton.OutOfResources):
                with pretend(arch) as launches, config.using_tiles(job.entries(arch, candidate)):
                    job.workload(job.cases[0], "meta")()
                if any(launch.races() for launch in launches):
                    assert not sweep.fits(arch, job, candidate)
                    print(
                        f"{arch}: the sweep drops {job.key(job.kernel)} {candidate}, which races", flush=True
                    )


def switches(arch):
    """The forms that the table may leave off compile, fit and have no race."""
    for entries in checks.SWITCHES.values():
        with pretend(arch) as launches, checks.switched_tiles(SHAPES["gpt2"], entries):
            step(make_inputs(SHAPES["gpt2"], "meta"))
        assert_clean(arch, launches, True)


def everything(*targets):
    for arch in targets or TARGETS:
        features(arch)
        shapes(arch, "overlap", *SHAPES, *(f"{name}+error" for name in SHAPES))
        for variant in itertools.product(("bfloat16", "float32", "tf32"), (16, 64, 128), (False, True)):
            limits(arch, *variant)
            print(arch, *variant, "fits", flush=True)
        torch.backends.cuda.matmul.fp32_precision = "ieee"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
