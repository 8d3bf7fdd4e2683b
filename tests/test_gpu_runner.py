"""A check that faults or hangs must not cost the others their time on a GPU."""

import json
import os
import time
from functools import partial

from benchmarks.gpu.runner import Part


def statuses(folder):
    return [json.loads(line)["status"] for line in (folder / "checks.jsonl").read_text().splitlines()]


def test_a_failed_or_dead_worker_is_replaced(tmp_path):
    tasks = {"a": os.getpid, "b": os.getpid, "raises": partial(int, "x"), "c": os.getpid}
    tasks |= {"dies": partial(os._exit, 1), "d": os.getpid}
    pids = Part("test", tmp_path, time.monotonic() + 300, rehearse=False).run(tasks, workers=1)
    assert statuses(tmp_path) == ["passed", "passed", "failed", "passed", "failed", "passed"]
    assert pids["a"] == pids["b"] != pids["c"] != pids["d"]


def test_the_deadline_ends_a_check(tmp_path):
    part = Part("test", tmp_path, time.monotonic() + 0.5, rehearse=False)
    assert part.run({"hangs": partial(time.sleep, 3600), "waits": os.getpid}, workers=1) == {}
    assert statuses(tmp_path) == ["unfinished"]
