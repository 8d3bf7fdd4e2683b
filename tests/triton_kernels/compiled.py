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
from benchmarks.gpu.compiler import (
    COMPILED_SHAPES,
    TARGETS,
    compile_layer_step,
    compile_overlap,
    compile_step,
    pretend,
)
from fastatlas_kernels.interface import (
    MAX_CHART_DIM,
    MAX_CHARTS,
    MAX_DIM,
    MAX_FEATURES,
    MAX_ROUTED_CHARTS,
    FeaturesBackwardCall,
    FeaturesCall,
    GateCall,
)
from fastatlas_kernels.triton import config, features_backward, features_forward, gate_forward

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


CARDS_WITH_NO_SPILL = ("sm_86", "sm_100", "sm_120")


def assert_launchable(arch, launches):
    for launch in launches:
        assert launch.metadata.shared <= TARGETS[arch], launch
        assert 0 < launch.grid[0] < 2**31 and min(launch.grid) > 0 and max(launch.grid[1:]) < 2**16, launch
        assert "tt.atomic" not in launch.artifact("ttir").read_text(), launch.name
        assert not arch.startswith("sm_") or "tcgen05" not in launch.artifact("ptx").read_text(), launch.name
        assert not launch.races(), f"{launch.name} {launch.tile} races on {launch.races()}"


def inefficiencies(arch, launch, code):
    """What costs speed but varies with the compiler's version, and so is only reported."""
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


def assert_clean(arch, launches, tensor_cores):
    assert_launchable(arch, launches)
    for launch in {launch.metadata.hash: launch for launch in launches}.values():
        code = launch.code()
        for inefficiency in inefficiencies(arch, launch, code):
            print(f"Triton {triton.__version__}, {arch}: {launch.name} {inefficiency}", flush=True)
        assert not (code.spilled and arch in CARDS_WITH_NO_SPILL), (
            f"{launch.name} spills {code.spilled} bytes"
        )
        assert code.matrix or not (tensor_cores and launch.name in DOT_KERNELS), (
            f"{launch.name} has no tensor cores"
        )
        if launch.name == "forward":
            # The codes are stored, then comes the barrier, and only then are they loaded.
            steps = re.findall(
                r"tt\.store|tt\.load|g(?:pu)?\.barrier|ttg\.barrier", launch.artifact("ttir").read_text()
            )
            assert re.match(r"(tt.load )+tt.store \S+barrier tt.load", " ".join(steps)), steps


def uses_tensor_cores(arch, case):
    """Whether the mix should. In float32 only sm_80 and sm_90 gain from them, and only for a large d."""
    if case.dtype == "float32":
        return arch in ("sm_80", "sm_90") and case.chart_dim > 16
    return arch != config.TURING


def shapes(arch, *names):
    """Each name is "overlap" or one of COMPILED_SHAPES, which may have these endings.

    "+error" makes it a step in training: masked, and under autocast. "+curved" gives the mix its codes.
    """
    for name in names:
        if name == "overlap":
            assert_clean(arch, compile_overlap(arch, 16384, 128), tensor_cores=False)
            continue
        shape, *endings = name.split("+")
        trains = "error" in endings
        case = replace(COMPILED_SHAPES[shape], with_error=trains)
        parameters = torch.float32 if trains else None
        launches = compile_layer_step(arch, case, trains, parameters, curved="curved" in endings)
        assert launches
        assert_clean(arch, launches, uses_tensor_cores(arch, case))


def gate_loops(arch):
    """Print the instructions in the loop that multiplies 16 elements of x for each thread by 64 weights."""
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.empty(16384, 768, dtype=dtype, device="meta")
        weight, centre = x.new_empty(4096, 768), x.new_empty(768, dtype=torch.float32)
        one = centre.new_ones(())
        gate = GateCall("triton", x, weight, temperature=one, centre=centre, scale=one, top_k=8)
        with pretend(arch) as launches:
            gate_forward(gate._replace(weight=weight[:64], top_k=None))
            gate_forward(gate)
            features_forward(FeaturesCall("triton", x.float(), weight, x.new_empty(4096), weight, top_k=32))
        products = [launch for launch in launches if launch.name in ("gate", "select")]
        for use, launch in zip(("dense gate", "routed gate", "features"), products, strict=True):
            tile, loop = launch.tile, launch.code().loop
            assert (tile.rows * tile.depth // (32 * tile.warps), tile.units) == (16, 64), tile
            matrix = [line for line in loop if line.startswith("HGMMA")]
            assert matrix and all("BF16" in line for line in matrix), matrix
            print(f"{use}, {dtype}: {len(loop)}")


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
        (9, 2047, MAX_FEATURES, torch.float16),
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
        assert_clean(arch, launches, tensor_cores=True)


def everything(*targets):
    for arch in targets or TARGETS:
        features(arch)
        shapes(
            arch,
            "overlap",
            *(name + ending for name in COMPILED_SHAPES for ending in ("", "+error", "+curved")),
        )
        for variant in itertools.product(("bfloat16", "float32", "tf32"), (16, 64, 128), (False, True)):
            limits(arch, *variant)
            print(arch, *variant, "fits", flush=True)
        torch.backends.cuda.matmul.fp32_precision = "ieee"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
