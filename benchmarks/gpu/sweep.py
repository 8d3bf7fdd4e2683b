"""Try the neighbours of each tile in the table, and keep those that are faster.

Candidates compile on all cores first, and any that spills, races or overflows shared memory is dropped. One
process then checks each one's values and times it. The winners go to a copy of the table in the results.
Adopting that and sweeping again moves each tile a further step.
"""

import itertools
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

from benchmarks.gpu.cases import SHAPES, Case, forward, gradients, make_inputs, relative_error
from benchmarks.gpu.checks import sized
from benchmarks.gpu.compiler import pretend
from benchmarks.gpu.runner import Part, latest_outcomes
from fastatlas_kernels import triton as kernels
from fastatlas_kernels.interface import GateCall, OverlapBackwardCall, OverlapCall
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
    "backward_once": ("rows", "cols", "charts", "programs"),
    "gate": ("rows", "units", "depth"),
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
_TAKE_BIAS_BY_DOT = (
    "forward",
    "decode",
    "backward_codes",
    "backward_decoder",
    "backward_once",
    "routed_weights",
)


@dataclass(frozen=True)
class Job:
    kernel: str
    cases: tuple[Case, ...]  # they share one entry of the table

    def key(self, kernel: str) -> str:
        case = self.cases[0]
        return (
            kernel
            if kernel.startswith(("overlap", "gate"))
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
        if self.kernel in ("backward_codes", "backward_decoder", "backward_once"):
            once = entries.get(self.key("backward_once")) or config.look_up(arch, self.key("backward_once"))
            entries[self.key("backward_once")] = once._replace(chosen=self.kernel == "backward_once")
        return entries

    def workload(self, case: Case, device: str) -> Callable[[], Iterable[Tensor]]:
        inputs = make_inputs(case, device)
        if self.kernel == "gate":
            temperature = inputs.alpha.new_full((), case.dim**0.5)
            gate = GateCall(
                "triton", inputs.x, inputs.weights.dec_bias, temperature=temperature, top_k=case.top_k
            )
            return lambda: [kernels.gate_forward(gate).alpha]
        overlap = OverlapCall("triton", inputs.alpha)
        if self.kernel == "overlap_sums":
            return lambda: [kernels.overlap_forward(overlap)]
        if self.kernel == "overlap_grad":
            grad = torch.randn(case.n_charts, case.n_charts, device=device)
            return lambda: [kernels.overlap_backward(OverlapBackwardCall(overlap, grad))]
        if "backward" not in self.kernel and self.kernel != "routed_weights":
            return lambda: forward(inputs)[:2]
        outputs = forward(inputs)
        return lambda: gradients(inputs, outputs)


def jobs(rehearse: bool) -> list[Job]:
    """Those that matter most come first, in case time runs out."""
    dense = ("forward", "encode", "decode", "backward_codes", "backward_decoder")
    groups = [
        (dense, [SHAPES["gpt2"], SHAPES["llama"]]),
        (("backward_once",), [SHAPES["gpt2"]]),  # llama's sums do not fit L2
        (("gate",), [SHAPES["gpt2"], SHAPES["routed"]]),
        (dense, [SHAPES["deep"]]),
        (("few_encode", "few_decode"), [SHAPES["decode"]]),
        (("small_forward", "small_backward"), [SHAPES["points"]]),
        (("routed_encode", "routed_expand", "routed_backward_codes", "routed_weights"), [SHAPES["routed"]]),
        (("overlap_sums", "overlap_grad"), [Case(16384, 1, 128, 1)]),
        (dense, [SHAPES["deep-float32"]]),
    ]
    if rehearse:
        groups = [(names, cases[:1]) for names, cases in groups[:3] + groups[4:-1]]
    return [
        Job(name, tuple(replace(case, with_error=with_error) for case in cases))
        for names, cases in groups
        for with_error in ((False,) if rehearse else (False, True))
        for name in names
        if not (with_error and name.startswith(("overlap", "gate", "few", "encode", "routed_encode")))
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
    if job.kernel in ("forward", "decode"):
        changes.append({"rows": 64, "cols": 64, "units": min(tile.units, 64), "warps": 4})  # several to an SM
    if job.cases[0].dtype == "float32" and tile.split:
        changes.append({"split": False})
    tiles = [tile._replace(**change) for change in changes]
    sides = (size for size in _SIZES[job.kernel] if size != "charts")
    shortest = 1 if job.kernel.startswith(("small", "overlap")) else config.MIN_DOT
    limits = {"charts": 1} | dict.fromkeys(sides, shortest)
    return [
        new
        for new in dict.fromkeys(tiles)
        if new != tile and all(getattr(new, size) >= least for size, least in limits.items())
    ]


def fits(arch: str, job: Job, tile: Tile) -> bool:
    """Compile a candidate into Triton's cache, and say whether it stays on chip and is free of races."""
    try:
        with pretend(arch) as launches, config.using_tiles(job.entries(arch, tile)):
            for case in job.cases:
                job.workload(case, "meta")()
    except triton.OutOfResources:
        return False
    if any(launch.races() for launch in launches):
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
    return {"arch": arch, "best": best, "tiles": [tile._asdict() for tile in tiles], "microseconds": times}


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


def choose_backward(arch: str, job: Job, part: Part) -> dict[str, object]:
    """With both forms tuned, recompute the decoders once or twice, whichever is faster."""
    path = part.folder / "tiles.json"
    with config.using_tiles(config.read_table(path, arch)):
        here = config.architecture()
        tile, other = config.look_up(here, job.key(job.kernel)), replace(job, kernel="backward_codes")
        [once] = _measure(here, job, [tile], part)
        [twice] = _measure(here, other, [config.look_up(here, other.key(other.kernel))], part)
    write_entry(path, arch, job.key(job.kernel), tile._replace(chosen=_relative(once, twice) < 1))
    return {"once": once, "twice": twice}


def run_sweep(part: Part) -> None:
    arch = "sm_90" if part.rehearse else config.architecture()
    if not (part.folder / "tiles.json").exists():
        shutil.copyfile(config.TABLE_PATH, part.folder / "tiles.json")
    # A group of shapes at a time, so that a call that runs out of time has finished the most important.
    for _, group in itertools.groupby(jobs(part.rehearse), lambda job: job.cases):
        candidates, builds = {}, {}
        for job in group:
            current = config.look_up(arch, job.key(job.kernel))
            # A rehearsal compiles one candidate of each job, and times it against the current tile.
            tiles = neighbours(job, current)[: 1 if part.rehearse else None]
            named = {f"compile {job.key(job.kernel)} {tuple(tile)}": tile for tile in tiles}
            candidates[job] = current, named
            builds |= {name: partial(fits, arch, job, tile) for name, tile in named.items()}
        built = part.run(builds, launches=False)

        tasks: dict[str, Callable[[], object]] = {}
        for job, (current, named) in candidates.items():
            label = f"{job.key(job.kernel)} {tuple(current)}"
            usable = [tile for name, tile in named.items() if built.get(name)]
            tasks[f"tune {label}"] = partial(tune, arch, job, [current, *usable], part)
            if job.kernel == "decode":
                tasks[f"one launch or {label}"] = partial(
                    choose_form, arch, replace(job, kernel="forward"), part
                )
            if job.kernel == "backward_once":
                tasks[f"two kernels or {label}"] = partial(choose_backward, arch, job, part)
        part.run(tasks, workers=1)


def adopt(folder: Path, table: Path) -> str:
    """Copy the entries that a sweep wrote to `folder` into `table`, and say how many."""
    if json.loads((folder / "machine.json").read_text(encoding="utf-8"))["rehearsal"]:
        raise ValueError(f"{folder} holds a rehearsal, whose timings mean nothing")
    outcomes = latest_outcomes(folder)
    tuned = [o["result"] for (_, name), o in outcomes.items() if name.startswith("tune ") and "result" in o]
    if not tuned:
        raise ValueError(f"{folder} holds no swept tiles")
    arch = tuned[0]["arch"]
    swept, current = config.read_table(folder / "tiles.json", arch), config.read_table(table, arch)
    changed = {key: tile for key, tile in swept.items() if tile != current.get(key)}
    for key, tile in changed.items():
        write_entry(table, arch, key, tile)
    return f"Wrote {len(changed)} tiles for {arch} to {table}"
