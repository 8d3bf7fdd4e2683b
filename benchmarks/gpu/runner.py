"""Runs checks in other processes, up to a deadline, and records each result the moment it exists.

A check that has passed in the same folder is not run again, so a later call carries on.

Workers import this module before the kernels, which read TRITON_INTERPRET on import.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.interpreter import repair_interpreter
from benchmarks.machine import ROOT

Outcome = dict[str, Any]
_PATIENCE = 240  # seconds without any result, after which the running checks have hung


def use_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    repair_interpreter()
    torch.set_num_threads(1)


def _attempt(task: Callable[[], object]) -> Outcome:
    try:
        torch.cuda.empty_cache()
        return {"status": "passed", "result": task()}
    except torch.OutOfMemoryError as error:
        return {"status": "skipped", "reason": str(error)}
    except Exception:
        return {"status": "failed", "reason": traceback.format_exc()[-3000:]}


def latest_outcomes(folder: Path) -> dict[tuple[str, str], Outcome]:
    """By part and name."""
    path = folder / "checks.jsonl"
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines() if path.exists() else [])
    return {(record["part"], record["name"]): record for record in records}


@dataclass(frozen=True)
class Part:
    name: str
    folder: Path
    deadline: float  # on time.monotonic()
    rehearse: bool

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def settled(self) -> dict[str, Outcome]:
        outcomes = latest_outcomes(self.folder).items()
        return {name: o for (part, name), o in outcomes if part == self.name and o["status"] == "passed"}

    def record(self, name: str, outcome: Outcome) -> None:
        with (self.folder / "checks.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"part": self.name, "name": name, **outcome}) + "\n")
        if outcome["status"] in ("failed", "skipped"):
            print(f"{self.name}: {name}: {outcome['status']}\n{outcome.get('reason', '')[-600:]}", flush=True)

    def run(
        self, tasks: Mapping[str, Callable[[], object]], workers: int = 16, launches: bool = True
    ) -> dict[str, Any]:
        """Return the results of the tasks that passed. Those that only compile pass `launches=False`."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        prepare = use_interpreter if self.rehearse and launches else None
        settled = self.settled()
        results = {name: o["result"] for name, o in settled.items() if name in tasks and "result" in o}
        waiting = deque(name for name in tasks if name not in settled)
        running: dict[Future[Outcome], tuple[str, ProcessPoolExecutor]] = {}
        idle: list[ProcessPoolExecutor] = []
        crowded = {}  # these ran out of memory beside others, and get another try alone
        while (waiting or running) and self.seconds_left:
            while waiting and len(running) < min(workers, max((os.cpu_count() or 1) - 1, 2)):
                name = waiting.popleft()
                worker = idle.pop() if idle else ProcessPoolExecutor(1, context, prepare)
                running[worker.submit(_attempt, tasks[name])] = name, worker
            done = wait(running, min(self.seconds_left, _PATIENCE), FIRST_COMPLETED).done
            if not done:
                break
            for future in done:
                name, worker = running.pop(future)
                death = future.exception()
                outcome = {"status": "failed", "reason": repr(death)} if death else future.result()
                if outcome["status"] == "skipped" and workers > 1:
                    crowded[name] = tasks[name]
                else:
                    self.record(name, outcome)
                if outcome["status"] == "passed":
                    results[name] = outcome["result"]
                    idle.append(worker)
                else:  # after a fault, a process's CUDA context fails every later call
                    worker.shutdown(wait=False)
        for process in multiprocessing.active_children():
            process.kill()
        for name, _ in running.values():
            hung = {"status": "failed", "reason": f"no result in {_PATIENCE} s"}
            self.record(name, hung if self.seconds_left else {"status": "unfinished"})
        for name in waiting:
            self.record(name, {"status": "unfinished"})
        return results | (self.run(crowded, 1, launches) if crowded else {})

    def command(self, arguments: Sequence[str], **environment: str) -> Outcome:
        """Run a program from the checkout. At the deadline it is killed, with its children."""
        if not self.seconds_left:
            return {"status": "unfinished"}
        paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                arguments, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = "failed" if process.wait(self.seconds_left) else "passed"
            except subprocess.TimeoutExpired:
                status = "unfinished"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            return {"status": status, "result" if status == "passed" else "reason": log.read()[-6000:]}
