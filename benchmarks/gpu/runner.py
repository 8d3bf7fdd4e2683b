"""Runs checks in other processes, up to a deadline, and records each result the moment it exists.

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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.machine import ROOT

Outcome = dict[str, Any]


def use_interpreter() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.triton_kernels.interpreter import mend

    mend()


def _attempt(named: tuple[str, Callable[[], object]]) -> tuple[str, Outcome]:
    name, task = named
    try:
        torch.cuda.empty_cache()
        return name, {"status": "passed", "result": task()}
    except torch.OutOfMemoryError as error:
        return name, {"status": "skipped", "reason": str(error)}
    except Exception:
        return name, {"status": "failed", "reason": traceback.format_exc()[-3000:]}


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

    def record(self, name: str, outcome: Outcome) -> None:
        with (self.folder / "checks.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"part": self.name, "name": name, **outcome}) + "\n")
        if outcome["status"] != "passed":
            print(f"{self.name}: {name}: {outcome['status']}\n{outcome.get('reason', '')[-600:]}", flush=True)

    def run(
        self, tasks: Mapping[str, Callable[[], object]], workers: int = 16, launches: bool = True
    ) -> dict[str, Any]:
        """Return the results of the tasks that passed. Those that only compile pass `launches=False`."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        workers = max(1, min(workers, len(tasks), (os.cpu_count() or 1) - 1))
        results, waiting = {}, dict(tasks)
        with context.Pool(workers, use_interpreter if self.rehearse and launches else None) as pool:
            finished = pool.imap_unordered(_attempt, tasks.items())
            while waiting:
                try:
                    name, outcome = finished.next(self.seconds_left)
                except multiprocessing.TimeoutError:
                    self.record(
                        f"{len(waiting)} tasks", {"status": "unfinished", "reason": ", ".join(waiting)}
                    )
                    break
                del waiting[name]
                self.record(name, outcome)
                if outcome["status"] == "passed":
                    results[name] = outcome["result"]
        return results

    def command(self, arguments: Sequence[str], **environment: str) -> Outcome:
        """Run a program from the checkout. At the deadline it is killed, with its children."""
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
