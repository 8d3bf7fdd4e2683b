import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from matplotlib.image import imread
from scipy.spatial import procrustes

from examples.angle_errors import angle_errors
from fastatlas import AtlasAutoencoder
from fastatlas.cli import folder, main, results
from tests.layer.helpers import make

ANGLES = np.random.default_rng(0).uniform(0, 2 * np.pi, 600)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def fit(tmp_path, *arguments, rows=CIRCLE):
    np.save(tmp_path / "rows.npy", rows)
    return run("fit", tmp_path / "rows.npy", "--chart-dim", 1, "--steps", 0, *arguments)


def test_demo_finds_the_torus():
    summary = json.loads(run("demo", "--json").stdout)
    assert summary["betti"] == [1, 2, 1] and len(summary["loops"]) == 2
    assert summary["unexplained_variance"] < 0.01 and summary["backend"] in ("cpu", "reference")


@pytest.mark.slow
def test_info_through_the_module():
    command = [sys.executable, "-m", "fastatlas", "info", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert set(report["backends"]) == {"triton", "cpu", "reference"}
    assert report["auto"]["cpu"] in run("info").stdout


def test_info():
    assert set(json.loads(run("info", "--json").stdout)["backends"]) == {"triton", "cpu", "reference"}


def test_running_out_of_memory_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("fastatlas.fit", lambda *_, **__: bytearray(2**60))
    assert "Error: out of memory" in fit(tmp_path).stderr


def test_a_first_row_of_data_on_request(tmp_path):
    np.savetxt(tmp_path / "rows.csv", [(0, 1), *CIRCLE], "%g", ",")
    arguments = ("fit", tmp_path / "rows.csv", "--chart-dim", 1, "--steps", 0, "--json")
    assert "--no-header" in run(*arguments).stderr
    assert json.loads(run(*arguments, "--no-header").stdout)["n_rows"] == 601


def test_fit_writes_everything(tmp_path):
    np.savetxt(tmp_path / "circle.csv", CIRCLE, delimiter=";", header="x;y", comments="")
    out = tmp_path / "new" / "results"
    options = ("--chart-dim", 1, "--steps", 5, "--n-charts", 16, "--top-k", 4, "--out", out, "--json")
    summary = json.loads(run("fit", tmp_path / "circle.csv", *options).stdout)
    assert summary == json.loads((out / "summary.json").read_text())
    assert (summary["betti"], summary["n_rows"], summary["steps"]) == ([1, 1, 0], 600, 5)
    assert all(imread(out / name).std() > 0 for name in folder.PICTURES)
    layer = AtlasAutoencoder.from_pretrained(out / "layer")
    output = layer(torch.tensor(CIRCLE, dtype=torch.float32), return_details=True)
    assert layer.top_k == 4 and np.abs(output.x_hat.detach().numpy() - CIRCLE).max() < 0.1
    charts = np.load(out / "row_charts.npy")
    assert (charts < 0).sum() == summary["n_outliers"]
    for row in np.flatnonzero(charts >= 0):
        assert charts[row] == output.charts[row, output.alpha[row].argmax()]
    assert not list(tmp_path.rglob(".fastatlas*"))
    angles = np.load(out / "row_angles.npy")
    assert angles.shape == (600, 1) and np.array_equal(np.isnan(angles[:, 0]), charts < 0)
    assert angle_errors(angles[charts >= 0], ANGLES[charts >= 0]).max() < 6
    assert summary["orientable"] is True and summary["chart_dim_chosen"] is False
    assert all(imread(out / name).std() > 0 for name in ("loop_angles.png", "loops.png", "layout.png"))


def test_each_rows_piece_position_and_angles_are_written(tmp_path):
    rows = np.vstack([CIRCLE, CIRCLE + 4, [[40, -40]]])
    fit(tmp_path, "--out", tmp_path, rows=rows)
    pieces, positions, angles = (
        np.load(tmp_path / f"row_{name}.npy") for name in ("pieces", "layout", "angles")
    )
    assert pieces[-1] == -1 and np.isnan(positions[-1]).all() and np.isnan(angles[-1]).all()
    assert {tuple(np.unique(np.arange(1201)[pieces == piece] // 600)) for piece in (0, 1)} == {(0,), (1,)}
    for piece in (0, 1):
        assert procrustes(rows[pieces == piece], positions[pieces == piece])[2] < 0.01
        assert sorted(np.isnan(angles[pieces == piece]).mean(0)) == [0, 1]


def test_the_chart_dimension_is_chosen_and_reported(tmp_path):
    np.save(tmp_path / "rows.npy", CIRCLE)
    report = run("fit", tmp_path / "rows.npy", "--steps", 0).stdout
    assert "(1, 1, 0)" in report and "charts of dimension 1 (chosen from the data)" in report
    assert "chosen" not in fit(tmp_path).stdout


@pytest.mark.slow
def test_angles_that_are_spread_evenly(tmp_path):
    evenly = np.linspace(0, 2 * np.pi, 600, endpoint=False)
    crowded = evenly + 0.5 * np.sin(evenly)
    fit(
        tmp_path,
        "--out",
        tmp_path,
        "--uniform-angles",
        rows=np.column_stack([np.cos(crowded), np.sin(crowded)]),
    )
    assert angle_errors(np.load(tmp_path / "row_angles.npy"), evenly).max() < 6
    refused = fit(tmp_path, "--uniform-angles")
    assert refused.exit_code == 2 and "needs --out" in refused.stderr


@pytest.mark.slow
def test_a_shape_with_no_loop_leaves_no_earlier_angles(tmp_path):
    for name in ("row_angles.npy", "loop_angles.png", "loops.png"):
        (tmp_path / name).write_text("old")
    assert "row_angles.npy already exists" in fit(tmp_path, "--out", tmp_path).stderr
    report = fit(tmp_path, "--out", tmp_path, "--overwrite", rows=CIRCLE[ANGLES < 4]).stdout
    assert "(1, 0, 0)" in report and "Orientable            yes" in report
    assert not list(tmp_path.glob("*angles*")) and not (tmp_path / "loops.png").exists()


@pytest.mark.slow
def test_too_many_loops_for_angles_do_not_cost_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("fastatlas.analysis.shape.angles.MAX_LOOPS", 0)
    assert "Note: no angles: angles are limited" in fit(tmp_path, "--out", tmp_path).stderr
    assert (tmp_path / "summary.json").exists() and not list(tmp_path.glob("*angles*"))


def test_a_loop_that_the_layer_cannot_show_gets_a_note_in_place_of_angles(tmp_path):
    result = fit(tmp_path, "--n-charts", 2, "--out", tmp_path)
    assert "(1, 1, 0)" in result.stdout and "Note: no angles: the layer must show" in result.stderr
    assert "topology.warnings" not in result.stderr  # which a shell does not have


def test_results_are_replaced_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "save", lambda *args: (args[-1] / "summary.json").write_text("new"))
    (tmp_path / "summary.json").write_text("old")
    refused = fit(tmp_path, "--out", tmp_path)
    assert refused.exit_code == 1 and "--overwrite" in refused.stderr
    assert (tmp_path / "summary.json").read_text() == "old"
    assert "(1, 1, 0)" in fit(tmp_path, "--out", tmp_path, "--overwrite").stdout
    assert {path.name for path in tmp_path.iterdir()} == {"rows.npy", "summary.json"}
    assert (tmp_path / "summary.json").read_text() == "new"


@pytest.mark.parametrize(("stop", "out"), [(signal.SIGTERM, "."), (signal.SIGTERM, "new/out"), (None, ".")])
def test_an_interrupted_run_changes_nothing(tmp_path, monkeypatch, stop, out):
    def interrupted(result, rows, summary, uniform_angles, stage):
        (stage / "summary.json").write_text("{")
        if stop is None:
            raise OSError("No space left on device")
        signal.raise_signal(stop)

    monkeypatch.setattr(results, "save", interrupted)
    (tmp_path / "summary.json").write_text("old")
    assert fit(tmp_path, "--out", tmp_path / out, "--overwrite").exit_code == 1
    assert {path.name for path in tmp_path.iterdir()} == {"rows.npy", "summary.json"}
    assert (tmp_path / "summary.json").read_text() == "old"


def test_results_that_appear_meanwhile_are_kept(tmp_path):
    with pytest.raises(FileExistsError), folder.staged(tmp_path, overwrite=False) as stage:
        (stage / "summary.json").write_text("ours")
        (tmp_path / "summary.json").write_text("theirs")
    assert (tmp_path / "summary.json").read_text() == "theirs"


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        (np.where(np.arange(600)[:, None] == 417, np.nan, CIRCLE), (), ["row 417", "column 0"]),
        (CIRCLE[:3], (), ["rows", "3"]),
        (np.ones((600, 2)), (), ["all the same"]),
        (ANGLES, (), ["rows.npy", "rank 1"]),
        (CIRCLE, ("--chart-dim", 5), ["chart_dim", "5"]),
        (CIRCLE, ("--top-k", 9, "--n-charts", 8), ["top_k"]),
        (CIRCLE, ("--n-charts", 10**20), ["n_charts", "32,768"]),
        (CIRCLE, ("--device", "abacus"), ["--device"]),
    ],
)
def test_bad_input_gets_a_message(tmp_path, rows, arguments, words):
    result = fit(tmp_path, "--out", tmp_path / "out", "--json", *arguments, rows=rows)
    assert result.exit_code != 0 and result.stdout == "" and not (tmp_path / "out").exists()
    assert all(word in result.stderr.partition("Error: ")[2] for word in words), result.stderr


@pytest.mark.slow
def test_overwrite_spares_another_librarys_model_and_replaces_our_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = tmp_path / "out" / "layer" / "config.json"
    make().save_pretrained(config.parent)
    assert fit(tmp_path, "--out=~/out", "--overwrite").exit_code == 0
    assert AtlasAutoencoder.from_pretrained(config.parent).dim == 2
    config.write_text('{"model_type": "gpt2"}')
    refused = fit(tmp_path, "--out=~/out", "--overwrite")
    assert refused.exit_code == 1 and "another model" in refused.stderr and "gpt2" in config.read_text()
