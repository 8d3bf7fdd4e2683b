"""The speed suite's own honesty: peers compute what we compute, and a slowdown is caught."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from benchmarks import docs
from benchmarks.machine import ROOT
from benchmarks.speed import contenders, report
from benchmarks.speed.__main__ import main
from benchmarks.speed.cases import Case, cases, cases_in_dtype, cases_of_shape
from benchmarks.speed.record import Record, regressions


@pytest.mark.parametrize(
    "case",
    [c for c in cases("cpu", smoke=True) if c.dtype == "float32" and c.peers == "eager" and not c.graph],
    ids=lambda c: c.name,
)
def test_peers_agree_with_the_kernels(case):
    names = [name for name in contenders.names(case, "cpu") if name not in contenders.YARDSTICKS]
    # A plain layer has other parameters, but the same output and the same gradient of x.
    compared = slice(1 if case.op == "layer" else None)
    ours, *others = (list(contenders.build(case, name, "cpu")())[compared] for name in names)
    assert len(others) >= 2
    for results in others:
        torch.testing.assert_close(results, ours, rtol=1e-4, atol=1e-4)


def test_a_layer_that_falls_behind_its_op_is_a_regression():
    def timed(layer):
        record, case = Record.begin("cpu", None), Case("layer", (1, 768, 1024, 16), op="layer", top_k=8)
        for name, seconds in zip(
            ("fastatlas", "gathered", *contenders.YARDSTICKS), (layer, 9 * layer, 1, 3), strict=True
        ):
            record.add(case, name, seconds, 0)
        return record

    assert timed(6).results()["layer/forward"].peer == "gathered"
    assert regressions(timed(12), timed(6), 0.3) == [
        "layer/forward: time over its op's rose from 1.50 to 3.00"
    ]


def recorded(ours, peer, memory=10**8):
    record = Record.begin("cpu", None)
    record.add_peak(1e11)
    case = Case("wide", (2048, 768, 32, 16))
    for name, seconds in ((contenders.OURS, ours), ("looped", peer), ("batched", 2 * peer)):
        record.add(case, name, seconds, memory)
    return record


def test_compare_judges_ratios_and_not_times():
    baseline = recorded(0.01, 0.05)
    assert regressions(recorded(0.02, 0.10), baseline, 0.3) == []
    assert regressions(recorded(0.02, 0.05), baseline, 0.3) == [
        "wide/forward: speedup fell from 5.00 to 2.50"
    ]
    assert "peak memory rose" in regressions(recorded(0.01, 0.05, 10**9), baseline, 0.3)[0]


def test_the_quickest_turn_counts_and_only_a_hopeless_peer_loses_its_turns():
    record, case = recorded(0.5, 0.05), Case("wide", (2048, 768, 32, 16))
    record.add(case, "chunked", 0.3, 10**8)
    assert [name for name in record.seconds(case) if not record.needs_turn(case, name, 1)] == ["chunked"]
    for seconds in (0.01, 0.02):
        record.add(case, contenders.OURS, seconds, None)
    result = record.results()[case.name]
    assert (result.speedup, result.peak_bytes) == (5, 10**8)


def test_a_run_with_nothing_to_compare_is_no_pass():
    with pytest.raises(ValueError, match="no case in common"):
        regressions(Record.begin("cpu", None), recorded(0.01, 0.05), 0.3)


def test_a_run_that_was_cut_short_is_no_baseline(tmp_path):
    record = recorded(0.01, 0.05)
    record.content["trial"] = False
    record.write(tmp_path / "run.json")
    refused = CliRunner().invoke(main, ["keep", str(tmp_path / "run.json")])
    assert refused.exit_code == 1 and "--resume" in refused.output
    for case in cases("cpu", smoke=False):
        for name in contenders.names(case, "cpu"):
            record.add(case, name, 1, 0)
    assert record.missing() == []


def planned_run(path):
    record = recorded(0.01, 0.05)
    case = Case("wide", (2048, 768, 32, 16))
    record.plan([case])
    for name in contenders.names(case, "cpu"):
        record.add(case, name, 1, 0)
    record.content["trial"] = False
    record.write(path)
    return record


def test_a_few_cases_can_be_a_baseline_but_not_of_two_commits(tmp_path):
    record, baseline = planned_run(tmp_path / "run.json"), tmp_path / "baseline.json"
    keep = ["keep", str(tmp_path / "run.json"), "--baseline", str(baseline)]
    assert CliRunner().invoke(main, keep).exit_code == 0
    assert [case.name for case in Record.read(baseline).planned()] == ["wide/forward"]

    later = Record.begin("cpu", None)
    later.content["machine"]["commit"] = "another"
    later.resume(record)
    later.write(tmp_path / "run.json")
    refused = CliRunner().invoke(main, keep)
    assert refused.exit_code == 1 and "one commit" in refused.output


def test_a_run_is_not_resumed_on_other_hardware():
    later = Record.begin("cpu", None)
    later.content["machine"]["threads"] += 1
    with pytest.raises(ValueError, match="threads"):
        later.resume(recorded(0.01, 0.05))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_layer_can_be_timed_in_every_dtype_under_a_name_of_its_own(device, dtype):
    suite = cases(device, smoke=False)
    chosen = cases_in_dtype(suite, dtype)
    assert {case.dtype for case in chosen} == {dtype}
    assert {case.family for case in chosen} >= {case.family for case in suite if case.op == "layer"}
    assert len({case.name for case in (*suite, *chosen)}) == len({*suite, *chosen})


@pytest.mark.parametrize("shape", ["1,2,3", "8,4,2,x", "8,4,0,1", "8,4,2,1,3"])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match="--shape must"):
        cases_of_shape(shape, "float32")


def test_the_readme_has_bfloat16_beside_float32_and_marks_a_loss():
    record = Record.begin("cpu", None)
    case = Case("layer-wide", (2048, 768, 32, 16), op="layer")
    for timed, peer in ((case, 2), (case.in_dtype("bfloat16"), 0.999)):
        record.add(timed, contenders.OURS, 1, 0)
        record.add(timed, "looped", peer, 0)
    assert report.headline_table(record).endswith("| wide | 2048, 768, 32, 16 | 2.0x |  | **0.99x** |  |")


def whole_run(seconds_of_ours):
    """Every case of the suite, last first, with peers that take a second."""
    record = Record.begin("cpu", None)
    record.add_peak(1e11)
    for case in reversed(cases("cpu", smoke=False)):
        for name in contenders.names(case, "cpu"):
            record.add(case, name, seconds_of_ours if name == contenders.OURS else 1, 10**6)
    return record


@pytest.mark.parametrize("layer", ["routed-4096", "routed-16384", "features", "identity", "curved"])
def test_the_regression_check_covers_the_layers_of_large_models(layer):
    fallen = {line.partition(":")[0] for line in regressions(whole_run(1), whole_run(0.5), 0.3)}
    assert {
        f"layer-{layer}{dtype}/{run}" for dtype in ("", "-bfloat16") for run in ("forward", "step")
    } < fallen


@pytest.mark.slow
def test_a_whole_run_fills_the_docs_in_the_suites_order(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    report.write_docs([whole_run(2)], tmp_path)
    readme, page = (docs.page_with(name, tmp_path).read_text("utf-8") for name in ("headline-speed", "speed"))
    assert readme.index("| wide |") < readme.index("| curved | 2048, 768, 32, 16, hidden 32 |")
    assert "top 32 of 16384 features |" + " **0.50x** |" * 4 in readme
    assert "| layer-routed-16384-bfloat16/step |" in page and "| overlap-128/step |" in page


def run_suite(*options):
    command = [sys.executable, "-m", "pytest", "benchmarks", "-p", "no:cacheprovider", "-q", *options]
    # pytest-benchmark turns itself off where it finds xdist's variables.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_pytest_benchmark_saves_and_draws_a_shape_of_ones_own(tmp_path):
    saved = tmp_path / "saved.json"
    run_suite(
        *("--device", "cpu", "--dtype", "float16", "--shape", "5,8,4,2,2", "-k", "forward/fastatlas/0"),
        *(f"--benchmark-json={saved}", f"--benchmark-histogram={tmp_path / 'times'}"),
    )
    content = json.loads(saved.read_text())
    assert content["machine_info"]["torch"] == torch.__version__ and content["machine_info"]["hardware"]
    (timed,) = content["benchmarks"]
    assert timed["param"] == "cpu/layer-5x8x4x2x2-float16/forward/fastatlas/0"
    assert timed["params"].items() >= {"rows": 5, "top_k": 2, "dtype": "float16", "device": "cpu"}.items()
    assert len(list(tmp_path.glob("times*.svg"))) == 1


@pytest.mark.slow
def test_benchmark_disable_runs_each_contender_once():
    assert "2 passed" in run_suite("--benchmark-disable", "--shape=5,8,4,2", "-k", "/fastatlas/")


@pytest.mark.slow
def test_a_case_that_was_cut_short_resumes_with_all_its_contenders(tmp_path):
    record = Record.begin("cpu", tmp_path / "run.json")
    forward, step = cases_of_shape("5,8,4,2", "float32")
    record.add(step, contenders.OURS, 1, 0)
    for name in contenders.names(forward, "cpu"):
        record.add(forward, name, 1, 0)
    listed = run_suite("--shape=5,8,4,2", f"--record={record.path}", "--resume", "--collect-only")
    assert "step/fastatlas/1" in listed and "step/looped/0" in listed
    assert "step/fastatlas/0" not in listed and "/forward/" not in listed
