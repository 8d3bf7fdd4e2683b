"""Compile what the real launchers would launch, for GPUs that are not there, and read the machine code.

A fake driver lets the launchers run on meta tensors. Use it in a process without TRITON_INTERPRET.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from benchmarks.gpu.cases import SHAPES, Case, framed_step, make_inputs, overlap_step, step
from benchmarks.gpu.machine_code import AmdCode, NvidiaCode
from benchmarks.gpu.races import find_races
from fastatlas_kernels.triton.config import TURING, Tile

# The bytes of shared memory that one program may use.
TARGETS = {
    "sm_75": 65_536,
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_89": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx942": 65_536,
}
# The benchmark shapes, and others that take tiles of their own.
COMPILED_SHAPES = SHAPES | {
    "gpt2-float32": Case(16384, 768, 32, 16, dtype="float32"),
    "deepest": Case(8192, 2048, 16, 128),
    "deepest-float32": Case(8192, 2048, 16, 128, dtype="float32"),
}
_PER_ELEMENT = ("forward", "decode", "backward_codes", "backward_decoder", "backward_once", "routed_weights")


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    tile: Tile | None
    metadata: Any

    @property
    def name(self) -> str:
        return str(self.metadata.name).removesuffix("_kernel")

    def artifact(self, suffix: str) -> Path:
        return Path(get_cache_manager(self.metadata.hash).get_file(f"{self.metadata.name}.{suffix}"))

    def code(self) -> NvidiaCode | AmdCode:
        if self.metadata.target.backend == "cuda":
            return NvidiaCode(self.artifact("cubin"))
        return AmdCode(self.artifact("amdgcn"))

    def races(self) -> list[str]:
        return find_races(self.artifact("ttgir").read_text(), self.metadata.num_stages)

    def per_element(self, code: NvidiaCode | AmdCode) -> float | None:
        """Instructions in the inner loop for each element of [N, m, D] that a thread covers."""
        if self.name not in _PER_ELEMENT or self.tile is None or not code.loop:
            return None
        threads = 32 * self.tile.warps
        return len(code.loop) * threads / (self.tile.rows * self.tile.cols * self.tile.charts)


class FakeDriver:
    """As much of a Triton driver as compiling and launching ask for. A launch is only noted."""

    def __init__(self, arch: str) -> None:
        nvidia = arch.startswith("sm_")
        self.target = GPUTarget("cuda", int(arch[3:]), 32) if nvidia else GPUTarget("hip", arch, 64)
        self.shared = TARGETS.get(arch, TARGETS["sm_89" if nvidia else "gfx942"])
        self.utils = self
        self.launches: list[Launch] = []

    def get_current_device(self) -> int:
        return id(self)  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.shared}

    def load_binary(self, *binary: object) -> tuple[None, int, int, int, int]:
        return None, 0, 0, 0, 1024  # no module to unload, a function, registers, spills, most threads

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        tile = next((value for value in source.constants.values() if isinstance(value, Tile)), None)
        return lambda x, y, z, *arguments: self.launches.append(Launch((x, y, z), tile, metadata))

    @contextlib.contextmanager
    def active(self) -> Iterator[list[Launch]]:
        self.launches = []
        triton.runtime.driver.set_active(self)
        try:
            yield self.launches
        finally:
            triton.runtime.driver.set_active(None)


_driver = functools.cache(FakeDriver)


def pretend(arch: str) -> contextlib.AbstractContextManager[list[Launch]]:
    """Collect the launches made inside. One that needs too much shared memory raises, as on the GPU."""
    return _driver(arch).active()


def on_card(arch: str, case: Case) -> Case:
    """The case as that card would run it: Turing has no bfloat16."""
    return replace(case, dtype="float16") if arch == TURING and case.dtype == "bfloat16" else case


def compile_step(arch: str, case: Case) -> list[Launch]:
    with pretend(arch) as launches:
        step(make_inputs(on_card(arch, case), "meta"))
    return launches


def compile_layer_step(
    arch: str, case: Case, masked: bool = False, parameters: torch.dtype | None = None, curved: bool = False
) -> list[Launch]:
    with pretend(arch) as launches:
        framed_step(make_inputs(on_card(arch, case), "meta"), masked, parameters, curved)
    return launches


def compile_overlap(arch: str, n_rows: int, n_charts: int) -> list[Launch]:
    with pretend(arch) as launches:
        overlap_step(
            torch.empty(n_rows, n_charts, device="meta"), torch.empty(n_charts, n_charts, device="meta")
        )
    return launches


def _row(launch: Launch) -> str:
    code = launch.code()
    per_element = launch.per_element(code)
    cells = (
        launch.name,
        code.registers,
        code.spilled,
        launch.metadata.shared,
        code.matrix,
        f"{per_element:.1f}" if per_element else "",
    )
    return " | ".join(map(str, cells))


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Print what the compiler makes of each kernel. Needs no GPU."
    )
    parser.add_argument("--arch", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    shapes = [*COMPILED_SHAPES, "overlap"]
    parser.add_argument("--shape", nargs="+", choices=shapes, default=shapes)
    arguments = parser.parse_args()
    print(f"Triton {triton.__version__}\n")
    print(
        "| Target | Shape | Kernel | Registers | Spilled bytes | Shared bytes | Tensor cores | Per element |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for arch in arguments.arch:
        for shape in arguments.shape:
            if shape == "overlap":
                steps = {shape: compile_overlap(arch, 16384, 128)}
            else:
                plain = COMPILED_SHAPES[shape]
                cases = {shape: plain, f"{shape} + error": replace(plain, with_error=True)}
                steps = {label: compile_layer_step(arch, case) for label, case in cases.items()}
            for label, launches in steps.items():
                for launch in {launch.metadata.hash: launch for launch in launches}.values():
                    print(f"| {arch} | {label} | {_row(launch)} |", flush=True)


if __name__ == "__main__":
    main()
