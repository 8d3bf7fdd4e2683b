"""One run of the suite as JSON, the ratios read from it, and their comparison with a baseline."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks import machine
from benchmarks.speed.cases import Case, cases
from benchmarks.speed.contenders import OP, OURS, YARDSTICKS, names
from fastatlas.checking import timing

BASELINES = machine.RESULTS / "speed"


class Result(NamedTuple):
    case: Case
    seconds: float
    peak_bytes: int | None
    peak_share: float | None
    peer: str | None  # the fastest; the next three fields are None with it
    peer_seconds: float | None
    peer_bytes: int | None  # the least of any peer
    speedup: float | None
    over_op: float | None  # a layer's time over its yardsticks'


def _as_case(fields: dict[str, Any]) -> Case:
    return Case(**fields | {"shape": tuple(fields["shape"])})


def _of_peers(seconds: dict[str, float]) -> dict[str, float]:
    return {name: time for name, time in seconds.items() if name not in (OURS, *YARDSTICKS)}


@dataclasses.dataclass
class Record:
    content: dict[str, Any]
    path: Path | None = None

    @classmethod
    def begin(cls, device: str, path: Path | None) -> Self:
        about = machine.describe(device)
        content = {"machine": about, "commits": [about["commit"]], "device": device}
        return cls(content | {"peak_flops": None, "cases": {}}, path)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(json.loads(path.read_text(encoding="utf-8")))

    def write(self, path: Path | None) -> None:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(self.content, indent=1) + "\n", encoding="utf-8")
            partial.replace(path)

    def resume(self, earlier: "Record") -> None:
        """Carry on from an earlier run, which must have been made on the same hardware."""
        now, before = self.content["machine"], earlier.content["machine"]
        for key in ("hardware", "isa", "threads", "torch"):
            if now[key] != before[key]:
                raise ValueError(f"--resume needs the earlier run's {key}, {before[key]}, got {now[key]}")
        commits = dict.fromkeys([*earlier.content.get("commits", [before["commit"]]), now["commit"]])
        self.content = earlier.content | {"commits": list(commits)}

    def plan(self, chosen: Iterable[Case]) -> None:
        """Note the cases that a run means to time, so that `missing` can tell if it was cut short."""
        self.content.setdefault("planned", {}).update({c.name: dataclasses.asdict(c) for c in chosen})
        self.write(self.path)

    def planned(self) -> list[Case]:
        if "planned" not in self.content:
            return cases(self.content["device"], smoke=False)
        return [_as_case(fields) for fields in self.content["planned"].values()]

    def add_peak(self, flops: float) -> None:
        self.content["peak_flops"] = max(flops, self.content["peak_flops"] or 0)
        self.write(self.path)

    def add(self, case: Case, contender: str, seconds: float, peak_bytes: int | None) -> None:
        """Keep a contender's quickest turn. Its memory is measured on the first."""
        entry = self.content["cases"].setdefault(
            case.name, {"case": dataclasses.asdict(case), "seconds": {}, "bytes": {}}
        )
        entry["seconds"][contender] = min(seconds, entry["seconds"].get(contender, seconds))
        entry["bytes"].setdefault(contender, peak_bytes)
        self.write(self.path)

    def has(self, case: Case, contender: str) -> bool:
        return contender in self.seconds(case) or self.was_skipped(case, contender)

    def seconds(self, case: Case) -> dict[str, float]:
        """Each contender's quickest call so far."""
        return dict(self.content["cases"].get(case.name, {}).get("seconds", {}))

    def was_skipped(self, case: Case, contender: str) -> bool:
        return f"{case.name}/{contender}" in self.content.get("skipped", ())

    def add_skipped(self, case: Case, contender: str, reason: str) -> None:
        self.content.setdefault("skipped", {})[f"{case.name}/{contender}"] = reason
        self.write(self.path)

    def add_fault(self, case: Case, contender: str) -> None:
        self.content.setdefault("faults", []).append(f"{case.name}/{contender}")
        self.write(self.path)

    def count_faults(self, case: Case, contender: str) -> int:
        return list(self.content.get("faults", ())).count(f"{case.name}/{contender}")

    def missing(self, wanted: Iterable[Case] | None = None) -> list[str]:
        """The cases that this run has not finished, among `wanted`, or else among those that it planned."""
        device = self.content["device"]
        return [
            case.name
            for case in (self.planned() if wanted is None else wanted)
            if not all(self.has(case, name) for name in names(case, device))
        ]

    def needs_turn(self, case: Case, contender: str, turn: int) -> bool:
        seconds = self.seconds(case)
        return timing.needs_turn(contender, turn, seconds[contender], _of_peers(seconds))

    @property
    def baseline_path(self) -> Path:
        """Where the baseline for this kind of hardware is kept."""
        about = self.content["machine"]
        kind = about["hardware"]
        if self.content["device"] == "cpu":
            kind += f" {about['isa']} {about['threads']} threads"
        return BASELINES / f"{'-'.join(re.findall(r'[a-z0-9]+', kind.lower().replace('(r)', '')))}.json"

    def results(self) -> dict[str, Result]:
        results = {}
        for name, entry in self.content["cases"].items():
            if OURS not in entry["seconds"]:
                continue
            case, seconds, peak = _as_case(entry["case"]), entry["seconds"][OURS], self.content["peak_flops"]
            others = _of_peers(entry["seconds"])
            peer = min(others, key=others.__getitem__, default=None)
            results[name] = Result(
                case,
                seconds,
                entry["bytes"][OURS],
                case.flop / seconds / peak if case.flop and peak else None,
                peer,
                others[peer] if peer else None,
                min(
                    (size for name, size in entry["bytes"].items() if name in others and size is not None),
                    default=None,
                ),
                others[peer] / seconds if peer else None,
                seconds / sum(entry["seconds"].get(name, 0) for name in YARDSTICKS)
                if OP in entry["seconds"]
                else None,
            )
        return results


def regressions(run: Record, baseline: Record, tolerance: float) -> list[str]:
    """Where a ratio within `run` is worse than the same ratio within `baseline`, by more than `tolerance`."""
    found, before = [], baseline.results()
    shared = {name: now for name, now in run.results().items() if name in before}
    if not shared:
        raise ValueError("the run and the baseline have no case in common")
    for name, now in shared.items():
        fields = ["speedup"] if now.speedup else ["peak_share"]
        for field in dict.fromkeys(fields + ["peak_share"] * bool(now.case.least_of_peak)):
            new, old = getattr(now, field), getattr(before[name], field)
            if new and old and new < old * (1 - tolerance):
                found.append(f"{name}: {field.replace('_', ' ')} fell from {old:.2f} to {new:.2f}")
        if now.over_op and (old := before[name].over_op) and now.over_op * (1 - tolerance) > old:
            found.append(f"{name}: time over its op's rose from {old:.2f} to {now.over_op:.2f}")
        # A few pages either way are the allocator's doing.
        old_bytes = before[name].peak_bytes
        if now.peak_bytes and old_bytes is not None and now.peak_bytes * (1 - tolerance) > old_bytes + 2**23:
            found.append(f"{name}: peak memory rose from {old_bytes:,} to {now.peak_bytes:,} bytes")
    return found
