"""A check that faults or hangs must not cost the others their time on a GPU."""

import json
import os
import shutil
import time
from functools import partial

import pytest
import torch

from benchmarks.gpu import report
from benchmarks.gpu.runner import Part


def statuses(folder):
    return [json.loads(line)["status"] for line in (folder / "checks.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_failed_or_dead_worker_is_replaced(tmp_path):
    tasks = {"a": os.getpid, "b": os.getpid, "raises": partial(int, "x"), "c": os.getpid}
    tasks |= {"dies": partial(os._exit, 1), "d": os.getpid}
    pids = Part("test", tmp_path, time.monotonic() + 300, rehearse=False).run(tasks, workers=1)
    assert statuses(tmp_path) == ["passed", "passed", "failed", "passed", "failed", "passed"]
    assert pids["a"] == pids["b"] != pids["c"] != pids["d"]


@pytest.mark.slow
def test_the_deadline_ends_a_check(tmp_path):
    part = Part("test", tmp_path, time.monotonic() + 0.5, rehearse=False)
    assert part.run({"hangs": partial(time.sleep, 3600), "waits": os.getpid}, workers=1) == {}
    assert statuses(tmp_path) == ["unfinished"] * 2


@pytest.mark.slow
def test_a_later_call_runs_only_what_failed_or_was_left(tmp_path):
    part = Part("test", tmp_path, time.monotonic() + 300, rehearse=False)
    first = part.run({"a": os.getpid, "b": partial(int, "x")})
    assert part.run({"a": partial(int, "x"), "b": partial(int, "2"), "c": partial(int, "3")}) == first | {
        "b": 2,
        "c": 3,
    }


def needs_the_whole_gpu(tried):
    if not tried.exists():
        tried.touch()
        raise torch.OutOfMemoryError
    return "alone"


@pytest.mark.slow
def test_a_check_that_runs_out_of_memory_is_tried_alone(tmp_path):
    part = Part("test", tmp_path, time.monotonic() + 300, rehearse=False)
    results = part.run(
        {"large": partial(needs_the_whole_gpu, tmp_path / "tried"), "small": partial(int, "1")}
    )
    assert results == {"large": "alone", "small": 1} and statuses(tmp_path) == ["passed"] * 2


def test_the_report_and_adopting_swept_tiles(tmp_path):
    sweep = pytest.importorskip("benchmarks.gpu.sweep")
    machine = {
        "hardware": "H100",
        "python": "3",
        "torch": "2",
        "triton": "3",
        "commits": ["abc"],
        "rehearsal": False,
    }
    (tmp_path / "machine.json").write_text(json.dumps(machine))
    for name in ("tiles.json", "checkout.json"):
        shutil.copy(sweep.config.TABLE_PATH, tmp_path / name)
    with pytest.raises(ValueError, match="no swept tiles"):
        sweep.adopt(tmp_path, tmp_path / "checkout.json")
    part, tile = Part("sweep", tmp_path, 0, rehearse=False), sweep.Tile(rows=32, cols=16)
    sweep.write_entry(tmp_path / "tiles.json", "sm_90", "decode half d16", tile)
    part.record("tune decode", {"status": "passed", "result": {"arch": "sm_90"}})
    part.record("tune forward", {"status": "failed", "reason": "Traceback\nAssertionError: wrong"})
    Part("timings", tmp_path, 0, False).record(
        "suite", {"status": "failed", "reason": "F\nFAILED gpt2\nError"}
    )
    assert "1 tiles for sm_90" in sweep.adopt(tmp_path, tmp_path / "checkout.json")
    assert sweep.config.read_table(tmp_path / "checkout.json", "sm_90")["decode half d16"] == tile
    text = report.summarise(tmp_path)
    assert "H100" in text and "| sweep | 1 | 1 |" in text and "tune forward: `AssertionError: wrong`" in text
    assert "suite: `FAILED gpt2`" in text
