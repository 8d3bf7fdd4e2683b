import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from fastatlas import AtlasAutoencoder, train
from fastatlas.training import settings
from tests.layer.test_distributed import LOOPBACK, ROOT
from tests.training.helpers import Crash, blank, circle, crash_at, file_size_limit, quick, same

X = circle(1000)
DATA = {
    "rows": (lambda: X, 45),
    "generator": (lambda: iter(X.split(77)), None),
    "shuffling loader": (lambda: DataLoader(TensorDataset(X), 50, shuffle=True), 45),
}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rows", {"gate": "dropout", "top_k": None}),
        ("generator", {}),
        ("shuffling loader", {"gate": "linear"}),
    ],
)
@pytest.mark.slow
def test_a_run_that_crashes_again_and_again_ends_as_an_unbroken_one(kind, options, tmp_path):
    data, steps = DATA[kind]
    expected = quick(unbroken := blank(**options), data(), steps=steps, log_every=5)
    saving = {"steps": steps, "log_every": 5, "checkpoint_dir": tmp_path, "checkpoint_every": 2}
    for step in range(0, expected.steps, 12):
        with pytest.raises(Crash):
            quick(blank(**options), data(), on_log=crash_at(step), **saving)
    for _ in range(2):  # and once it has finished
        result = quick(layer := blank(**options), data(), **saving)
        assert same(layer, unbroken) and result.resumed_from >= 20
        assert (result.history, result.steps, result.rows) == (
            expected.history,
            expected.steps,
            expected.rows,
        )
    [last] = tmp_path.iterdir()
    assert same(AtlasAutoencoder.from_pretrained(last, gate=layer.gate if kind == "rows" else None), unbroken)


def stream(rows):
    return iter(rows.split(50))


@pytest.fixture
def stopped(tmp_path):
    """The arguments of a run that has a checkpoint at step 10, which must survive the test."""
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 10, "log_every": 13}
    with pytest.raises(Crash):
        quick(blank(), stream(X), on_log=crash_at(13), **options)
    before = files(tmp_path)
    yield options
    assert files(tmp_path) == before
    assert quick(layer := blank(), stream(X), **options).resumed_from == 10
    quick(unbroken := blank(), stream(X))
    assert same(layer, unbroken)


def test_another_runs_checkpoint_is_refused(stopped):
    later = torch.cat([X[:300], circle(700, seed=1)])
    for form, data, options, message in [
        ({}, stream(X), {"lr": 0.5}, "with lr = .*, got 0.5"),
        ({}, stream(X), {"seed": 1}, "with seed = 0, got 1"),
        ({}, stream(X), {"steps": 99}, "with steps = None, got 99"),
        ({"top_k": 3}, stream(X), {}, "with top_k = 2, got 3"),
        ({}, X, {}, r"with rows = \['a stream'\], got \[1000\]"),
        ({}, stream(X + 1), {}, "on other data"),
        ({}, stream(later), {}, "on other data"),
        ({}, stream(X[:300]), {}, "on other data"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick(layer := blank(**form), data, **stopped, **options)
        assert same(layer, blank(**form))


def test_a_run_keeps_the_defaults_that_it_began_with(tmp_path, monkeypatch):
    quick(unbroken := blank(), X, steps=9)
    saving = {"steps": 9, "checkpoint_dir": tmp_path, "checkpoint_every": 4, "log_every": 5}
    with pytest.raises(Crash):
        quick(blank(), X, on_log=crash_at(5), **saving)
    monkeypatch.setattr(settings, "_RATE", 0.5)
    monkeypatch.setitem(train.__kwdefaults__, "chart_weight", 3.0)
    assert quick(layer := blank(), X, **saving).resumed_from == 4 and same(layer, unbroken)


def test_a_checkpoint_is_not_taken_for_an_empty_run(stopped):
    with pytest.raises(ValueError, match=r"a run's folder, such as .* checkpoints, step-000000010"):
        quick(blank(), stream(X), checkpoint_dir=stopped["checkpoint_dir"] / "step-000000010")


def test_the_last_checkpoint_survives_bad_rows(stopped):
    for bad, message in [(X[:9] * torch.nan, "nan at row 700"), (X[:9, :4], "D = 5 in every batch")]:
        with pytest.raises(ValueError, match=message):
            quick(blank(), iter([*X[:700].split(50), bad]), **stopped)


def test_the_last_checkpoint_survives_a_full_disk(stopped):
    sizes = [len(content) for content in files(stopped["checkpoint_dir"]).values()]
    assert len(sizes) == 3
    for size in sizes:
        with file_size_limit(size - 1), pytest.raises(OSError, match="step-000000010 is intact"):
            quick(blank(), stream(X), **stopped)


def test_weights_that_blow_up_are_not_saved(stopped):
    layer = blank()
    layer.dec_bias.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(FloatingPointError, match="by step 11"):
        quick(layer, stream(X), **stopped | {"checkpoint_every": 1, "log_every": 99})


def test_a_damaged_checkpoint_is_named(stopped):
    for path, content in files(stopped["checkpoint_dir"]).items():
        for damaged in (content[:-9], content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                quick(blank(), stream(X), **stopped)
        path.write_bytes(content)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX")
@pytest.mark.slow
def test_sigkill_at_any_moment(tmp_path):
    command = [sys.executable, "-m", "tests.training.killed", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["kills"] >= 10 and report["caught writing"] >= 3 and report["resumed from"] > 0


@pytest.mark.slow
def test_two_ranks_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.training.parallel", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.count("passed") == 2, done.stderr[-5000:]
    assert "Warning" not in done.stderr
