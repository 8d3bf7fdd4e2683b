"""What a kernel is compiled for: a `Problem` (`P` in the kernels) and a `Tile` (`T`).

Neither holds the number of rows, so a new N compiles nothing. They are named tuples because Triton writes a
kernel's constants as JSON whenever a program has set one of its compile hooks.

Tiles come from `tiles.json`: a default table and each architecture's exceptions. A key is a kernel's name
and then, optionally, "half" or "float", the class of d, and "error"; the longest key that matches wins.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
TABLE_PATH = Path(__file__).with_name("tiles.json")
MIN_DOT = 16  # the shortest side that tl.dot takes
# Up to here a forward pass only streams the weights, and wants narrow tiles to spread them over the GPU.
FEW_ROWS = 32
# Turing cards, such as the T4. Triton leaves their tensor cores unused, so a dot is float32 multiply-adds.
TURING = "sm_75"
# Cards with `tcgen05` matrix instructions, such as the B200. Triton's code for those has raced, in 3.6 and in
# 3.7 (triton-lang/triton#9871 and #10590). So we ask for sm_89's instructions, which these cards also have.
TCGEN05_CARDS = ("sm_10", "sm_11")  # the starts of their names
# For these cards ptxas spills while registers are still free, unless it is told how many it may use.
BLACKWELL_CARDS = (*TCGEN05_CARDS, "sm_12")


class Problem(NamedTuple):
    """The sizes and the options of a call."""

    dim: int  # D
    n_charts: int  # m
    chart_dim: int  # d
    padded_chart_dim: int  # d as the side of a dot
    width: int  # alpha's columns: m, or k when routed
    routed: bool
    relu: bool
    with_error: bool
    half: bool  # float16 or bfloat16
    precision: str  # of float32 dots
    given_codes: bool = False  # the caller made the codes: no encoders, and no ReLU before the decoders


class Tile(NamedTuple):
    """How a kernel divides its work among programs, and how it is compiled."""

    rows: int = 1
    cols: int = 1  # columns of D; in the overlap kernels, charts
    units: int = 1  # encoder outputs
    depth: int = 1  # what one step of the reduction covers
    charts: int = 1  # charts that share one load of the rows
    warps: int = 4
    stages: int = 3
    bias_by_dot: bool = False  # the tensor cores add the decoder's bias, and sum its gradient
    split: bool = False  # a float32 dot is three TF32 products of its operands' halves
    chosen: bool = False  # whether to run this kernel in place of the ones that it fuses
    programs: int = 1  # the grid that fills the GPU: work is split further only to reach it

    @property
    def options(self) -> dict[str, object]:
        """The compiler's options. Every launch must pass them."""
        options: dict[str, object] = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": True,
        }
        arch = architecture()
        if arch.startswith(TCGEN05_CARDS):
            options["arch"] = "sm89"
        if arch.startswith(BLACKWELL_CARDS):
            options["maxnreg"] = min(255, 2048 // self.warps)  # a program has 2,048 for each of 32 lanes
        return options


def cdiv(total: int, step: int) -> int:
    return -(-total // step)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dot_side(size: int) -> int:
    return max(MIN_DOT, power_of_two(size))


def slice_rows(n_rows: int, programs_per_slice: int, tile: Tile, step: int) -> int:
    """How many rows, a multiple of `step`, one program sums.

    Rows are sliced only until the grid is full, so the slices' partial sums take bounded memory for any N.
    """
    n_slices = max(1, tile.programs // programs_per_slice)
    return cdiv(n_rows, n_slices * step) * step


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


@functools.cache
def _architecture(device: int) -> str:
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def architecture() -> str:
    return "default" if INTERPRETED else _architecture(triton.runtime.driver.active.get_current_device())


def has_nvidia_tensor_cores() -> bool:
    """Whether the current device is an NVIDIA card whose dots take TF32 and bfloat16."""
    return architecture().startswith("sm_") and architecture() != TURING


def dot_precision(dtype: torch.dtype) -> str:
    """TF32 only where torch's own float32 matmul would use it."""
    if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "ieee"
    return "tf32" if has_nvidia_tensor_cores() or architecture() == "gfx942" else "ieee"


def _float_tiles_for_every_dtype(entries: dict[str, Any]) -> dict[str, Any]:
    """Without tensor cores, a float16 dot takes as many registers as a float32 one."""
    floats = {key: fields for key, fields in entries.items() if " half" not in key}
    return floats | {key.replace(" float", " half"): fields for key, fields in floats.items()}


def read_table(path: Path, arch: str) -> dict[str, Tile]:
    """The default tiles fit sm_89. Every AMD card starts from gfx942's, and every Blackwell from sm_100's."""
    tables = json.loads(path.read_text(encoding="utf-8"))
    entries = tables["default"]
    if arch.startswith("gfx"):
        entries |= tables["gfx942"]
    if arch.startswith(BLACKWELL_CARDS):
        entries |= tables["sm_100"]
    if arch == TURING:
        entries = _float_tiles_for_every_dtype(entries)
    entries |= tables.get(arch, {})
    return {key: Tile(**fields) for key, fields in entries.items()}


@functools.cache
def table(arch: str) -> dict[str, Tile]:
    return read_table(TABLE_PATH, arch)


def full_key(kernel: str, half: bool, chart_dim: int, with_error: bool) -> str:
    size = next(size for size in (16, 64, 128) if chart_dim <= size)
    return f"{kernel} {'half' if half else 'float'} d{size}" + " error" * with_error


def look_up(arch: str, key: str) -> Tile:
    while key not in table(arch):
        key = key[: key.rindex(" ")]
    return table(arch)[key]


@functools.lru_cache(maxsize=4096)
def _fitted(arch: str, kernel: str, problem: Problem) -> Tile:
    tile = look_up(arch, full_key(kernel, problem.half, problem.chart_dim, problem.with_error))
    return tile._replace(
        cols=min(tile.cols, dot_side(problem.dim)),
        depth=min(tile.depth, dot_side(problem.dim)),
        units=min(tile.units, dot_side(problem.n_charts * problem.chart_dim)),
        charts=min(tile.charts, power_of_two(problem.n_charts)),
    )


def tile_for(kernel: str, problem: Problem) -> Tile:
    """The current device's tile, cut down to the problem."""
    return _fitted(architecture(), kernel, problem)


@contextlib.contextmanager
def using_tiles(entries: Mapping[str, Tile]) -> Iterator[None]:
    """Override some entries of the current device's table, as a sweep or a test does."""
    tiles = table(architecture())
    before = dict(tiles)
    tiles.update(entries)
    _fitted.cache_clear()
    try:
        yield
    finally:
        tiles.clear()
        tiles.update(before)
        _fitted.cache_clear()
