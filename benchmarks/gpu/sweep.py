"""Try the neighbours of each tile in the table, and keep those that are faster.

Candidates compile on all cores first, and any that spills or overflows shared memory is dropped. One process
then checks each one's values and times it. Running the sweep again moves each tile a further step.
"""

import json
import math
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from benchmarks.gpu.cases import SHAPES, Case, backward, forward, make_inputs, relative_error
from benchmarks.gpu.checks import sized
from benchmarks.gpu.compiler import pretend
from benchmarks.gpu.runner import Part
from fastatlas_kernels import triton as kernels
from fastatlas_kernels.triton import config
from fastatlas_kernels.triton.config import Tile

_NEVER = 1 << 30  # a count of row tiles that no input reaches
_MARGIN = 0.98  # a smaller gain is noise
# The sizes of a tile that each kernel reads.
_SIZES = {
    "forward": ("rows", "cols", "units"),
    "encode": ("rows", "units"),
    "decode": ("rows", "cols"),
    "backward_codes": ("rows", "cols", "charts"),
    "backward_decoder": ("rows", "cols", "charts", "programs"),
    "few_encode": ("depth",),
    "few_decode": ("cols",),
    "small_forward": ("rows", "charts"),
    "small_backward": ("rows", "charts", "programs"),
    "routed_encode": ("rows", "depth"),
    "routed_expand": ("rows", "cols"),
    "routed_backward_codes": ("rows", "cols"),
    "routed_weights": ("rows", "cols", "programs"),
    "overlap_sums": ("rows", "cols", "programs"),
    "overlap_grad": ("rows", "cols", "depth"),
}
_TAKE_BIAS_BY_DOT = ("forward", "decode", "backward_codes", "backward_decoder", "routed_weights")


@dataclass(frozen=True)
class Job:
    kernel: str
    cases: tuple[Case, ...]  # they share one entry of the table

    def key(self, kernel: str) -> str:
        case = self.cases[0]
        return (
            kernel
            if kernel.startswith("overlap")
            else config.full_key(kernel, case.dtype != "float32", case.chart_dim, case.with_error)
        )

    def entries(self, arch: str, tile: Tile) -> dict[str, Tile]:
        """The entries that make the launcher use this tile."""
        entries = {self.key(self.kernel): tile}
        if self.kernel in ("forward", "encode", "decode"):
            one_launch = entries.get(self.key("forward")) or config.look_up(arch, self.key("forward"))
            entries[self.key("forward")] = one_launch._replace(
                programs=1 if self.kernel == "forward" else _NEVER
            )
        return entries

    def workload(self, case: Case, device: str) -> Callable[[], Iterable[Tensor]]:
        inputs = make_inputs(case, device)
        if self.kernel == "overlap_sums":
            return lambda: [kernels.overlap_forward(inputs.alpha)]
        if self.kernel == "overlap_grad":
            grad = torch.randn(case.n_charts, case.n_charts, device=device)
            return lambda: [kernels.overlap_backward(grad, inputs.alpha)]
        if "backward" not in self.kernel and self.kernel != "routed_weights":
            return lambda: forward(inputs)[:2]
        saved = forward(inputs)[2]

        def gradients() -> list[Tensor]:
            grad_x, grad_alpha, grad_weights = backward(inputs, saved)
            return [grad_x, grad_alpha, *grad_weights]

        return gradients


def jobs(rehearse: bool) -> list[Job]:
    """Those that matter most come first, in case time runs out."""
    dense = ("forward", "encode", "decode", "backward_codes", "backward_decoder")
    groups = [
        (dense, [SHAPES["gpt2"], SHAPES["llama"]]),
        (dense, [SHAPES["deep"]]),
        (("few_encode", "few_decode"), [SHAPES["decode"]]),
        (("small_forward", "small_backward"), [SHAPES["points"]]),
        (("routed_encode", "routed_expand", "routed_backward_codes", "routed_weights"), [SHAPES["routed"]]),
        (("overlap_sums", "overlap_grad"), [Case(16384, 1, 128, 1)]),
    ]
    if rehearse:
        groups = [(names, cases[:1]) for names, cases in groups[:1] + groups[2:]]
    return [
        Job(name, tuple(replace(case, with_error=with_error) for case in cases))
        for with_error in ((False,) if rehearse else (False, True))
        for names, cases in groups
        for name in names
        if not (with_error and name.startswith(("overlap", "few", "encode", "routed_encode")))
    ]


def neighbours(job: Job, tile: Tile) -> list[Tile]:
    changes: list[dict[str, Any]] = [
        {"warps": 2 * tile.warps},
        {"rows": 2 * tile.rows, "warps": 2 * tile.warps},
    ]
    if tile.warps == 8:
        changes = [{"warps": 4}, {"rows": tile.rows // 2, "warps": 4}]
    if tile.stages > 1:
        changes.append({"stages": tile.stages + 1})
    for size in _SIZES[job.kernel]:
        changes += [{size: getattr(tile, size) * 2}, {size: getattr(tile, size) // 2}]
    if job.kernel in _TAKE_BIAS_BY_DOT:
        changes.append({"bias_by_dot": not tile.bias_by_dot})
    tiles = [tile._replace(**change) for change in changes]
    sides = (size for size in _SIZES[job.kernel] if size != "charts")
    shortest = 1 if job.kernel.startswith(("small", "overlap")) else config.MIN_DOT
    limits = {"charts": 1} | dict.fromkeys(sides, shortest)
    return [new for new in tiles if all(getattr(new, size) >= least for size, least in limits.items())]


def fits(arch: str, job: Job, tile: Tile) -> bool:
    """Compile a candidate into Triton's cache, and say whether it stays on chip."""
    try:
        with pretend(arch) as launches, config.using_tiles(job.entries(arch, tile)):
            for case in job.cases:
                job.workload(case, "meta")()
    except triton.OutOfResources:
        return False
    return not any(launch.code().spilled for launch in launches if job.kernel.endswith(launch.name))


def _microseconds(run: Callable[[], object], device: str) -> float:
    if device == "cuda":
        return float(1e3 * triton.testing.do_bench_cudagraph(run, rep=3, return_mode="median"))
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)


def _measure(arch: str, job: Job, tiles: list[Tile], part: Part) -> list[list[float]]:
    """Each tile's time on each case. It is infinite if the tile does not give the first one's values."""
    times: list[list[float]] = [[] for _ in tiles]
    for case in job.cases:
        run = job.workload(sized(case, part.rehearse), part.device)
        expected = None
        for tile, row in zip(tiles, times, strict=True):
            with config.using_tiles(job.entries(arch, tile)):
                values = list(run())
                expected = expected or values
                # Tiles differ only in the order of their float32 sums, and in where they round.
                limit = 2 * torch.finfo(getattr(torch, case.dtype)).eps + case.n_rows**0.5 * torch.finfo().eps
                same = all(relative_error(*pair) <= limit for pair in zip(values, expected, strict=True))
                row.append(_microseconds(run, part.device) if same else math.inf)
    return times


def _relative(times: list[float], baseline: list[float]) -> float:
    return sum(ours / theirs for ours, theirs in zip(times, baseline, strict=True)) / len(times)


def write_entry(path: Path, arch: str, key: str, tile: Tile) -> None:
    """Rewrite the table, one tile a line, and atomically: the process may be killed at any moment."""
    tables = json.loads(path.read_text(encoding="utf-8"))
    defaults = Tile()._asdict()
    tables.setdefault(arch, {})[key] = {
        name: value for name, value in tile._asdict().items() if value != defaults[name]
    }
    bodies = {
        name: ",\n".join(f'    "{key}": {json.dumps(fields)}' for key, fields in table.items())
        for name, table in tables.items()
    }
    text = ",\n".join(f'  "{name}": {{\n{body}\n  }}' for name, body in bodies.items())
    draft = path.with_suffix(".draft")
    draft.write_text(f"{{\n{text}\n}}\n", encoding="utf-8")
    draft.replace(path)


def tune(arch: str, job: Job, tiles: list[Tile], part: Part) -> dict[str, object]:
    """Time the current tile, which is the first, against the others, and write the winner."""
    times = _measure(arch, job, tiles, part)
    scores = [_MARGIN, *(_relative(row, times[0]) for row in times[1:])]
    best = scores.index(min(scores))
    write_entry(part.folder / "tiles.json", arch, job.key(job.kernel), tiles[best])
    wrong = [tile for tile, row in zip(tiles, times, strict=True) if math.inf in row]
    assert not wrong, f"these tiles change the values: {wrong}"
    return {"best": best, "tiles": [tile._asdict() for tile in tiles], "microseconds": times}


def choose_form(arch: str, job: Job, part: Part) -> dict[str, object]:
    """With both forms tuned, move the one-launch threshold so that these cases take the faster."""
    path = part.folder / "tiles.json"
    tuned = config.read_table(path, arch)
    with config.using_tiles(tuned):
        here = config.architecture()
        tile = config.look_up(here, job.key("forward"))
        [one_launch] = _measure(here, job, [tile], part)
        [split] = _measure(
            here, replace(job, kernel="decode"), [config.look_up(here, job.key("decode"))], part
        )
    row_tiles = config.cdiv(job.cases[0].n_rows, tile.rows)
    programs = (
        max(tile.programs, 2 * row_tiles)
        if _relative(split, one_launch) < _MARGIN
        else min(tile.programs, row_tiles)
    )
    write_entry(path, arch, job.key("forward"), tile._replace(programs=programs))
    return {"one launch": one_launch, "split": split}


def run_sweep(part: Part) -> None:
    arch = "sm_90" if part.rehearse else config.architecture()
    shutil.copyfile(config.TABLE_PATH, part.folder / "tiles.json")
    candidates, builds = {}, {}
    for job in jobs(part.rehearse):
        current = config.look_up(arch, job.key(job.kernel))
        tiles = [current, *neighbours(job, current)]
        candidates[job] = {f"compile {job.key(job.kernel)} #{i}": tile for i, tile in enumerate(tiles)}
        # A rehearsal compiles one candidate of each job, and times it against the current tile.
        for name, tile in list(candidates[job].items())[slice(-1, None) if part.rehearse else slice(None)]:
            builds[name] = partial(fits, arch, job, tile)
    compiling = replace(part, deadline=part.deadline - 0.35 * part.seconds_left)
    built = compiling.run(builds, launches=False)

    tasks: dict[str, Callable[[], object]] = {}
    for job, named in candidates.items():
        (_, current), *others = named.items()
        if usable := [tile for name, tile in others if built.get(name)]:
            tasks[job.key(job.kernel)] = partial(tune, arch, job, [current, *usable], part)
        if job.kernel == "decode":
            tasks[f"form of {job.key('forward')}"] = partial(
                choose_form, arch, replace(job, kernel="forward"), part
            )
    part.run(tasks, workers=1)
    if not part.rehearse:
        shutil.copyfile(part.folder / "tiles.json", config.TABLE_PATH)
