"""A run that a release left unfinished resumes, and ends where that release would have ended it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastatlas
from fastatlas.training import settings
from tests.released.write_runs import RUNS, SAVED_STEP, STEPS, build, train

SAVED = sorted(Path(__file__).parent.glob("*/runs"))
TRACKED = "overlap._extra_state"

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.parametrize("folder", SAVED, ids=lambda path: path.parent.name),
]


def resume(folder, name, tmp_path, layer, **options):
    if not (tmp_path / name).exists():
        shutil.copytree(folder / name, tmp_path / name)
    rows = load_file(folder / "rows.safetensors")["rows"]
    return train(layer, name, rows, checkpoint_dir=tmp_path / name, **options)


def assert_ends_as_released(layer, folder, name):
    """But for W, since the tracker's memory now follows the rows that it is given and not the calls."""
    state = layer.state_dict()
    for key, expected in load_file(folder / f"{name}-finished.safetensors").items():
        if key != TRACKED:
            torch.testing.assert_close(state[key], expected, rtol=1e-3, atol=1e-4, msg=key)


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes(folder, name, tmp_path):
    result = resume(folder, name, tmp_path, layer := build())
    assert (result.resumed_from, result.steps) == (SAVED_STEP, STEPS)
    assert [log["step"] for log in result.history[:3]] == [0, 4, 8]
    assert_ends_as_released(layer, folder, name)


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_with_the_saved_overlaps(folder, name, tmp_path):
    layer, seen = build(), []
    layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.overlap.compute()))
    resume(folder, name, tmp_path, layer)
    [checkpoint] = (folder / name).iterdir()
    assert torch.equal(seen[0], fastatlas.AtlasAutoencoder.from_pretrained(checkpoint).overlap.compute())


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_again_from_todays_format(folder, name, tmp_path):
    def interrupt(log):
        if log["step"] > 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resume(folder, name, tmp_path, build(), checkpoint_every=15, log_every=4, on_log=interrupt)
    layer = build()
    assert resume(folder, name, tmp_path, layer).resumed_from == 15
    assert_ends_as_released(layer, folder, name)


def test_it_is_not_loaded_into_another_trained_layer(folder, tmp_path):
    (layer := build()).initialize(torch.randn(100, 3))
    with pytest.raises(ValueError, match="started from another layer"):
        resume(folder, "array", tmp_path, layer)


def test_it_keeps_the_defaults_of_its_day(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "_RATE", 0.5)
    monkeypatch.setattr(settings, "_BUFFER_ROWS", 1 << 14)
    monkeypatch.setitem(fastatlas.train.__kwdefaults__, "chart_weight", 3.0)
    monkeypatch.setitem(fastatlas.train.__kwdefaults__, "revive_every", 2)
    with pytest.raises(ValueError, match=r"with chart_weight = 0.1, got 3.0"):
        resume(folder, "array", tmp_path, build(), chart_weight=3)
    resume(folder, "array", tmp_path, layer := build())
    assert_ends_as_released(layer, folder, "array")


def test_a_value_that_was_no_default_must_be_given_again(folder, tmp_path):
    shutil.copytree(folder / "list", tmp_path / "run")
    batches = load_file(folder / "rows.safetensors")["rows"].split(50)
    with pytest.raises(ValueError, match=r"with lr = 0.001, got 0.002"):
        fastatlas.train(
            build(), batches, steps=STEPS, batch_size=32, buffer_rows=256, checkpoint_dir=tmp_path / "run"
        )


@pytest.mark.parametrize(("value", "resumes"), [("auto", True), ("reference", False)])
def test_an_argument_of_the_layer_that_it_predates_has_its_default(folder, value, resumes, tmp_path):
    class Later(fastatlas.AtlasAutoencoder):
        def _arguments(self):
            return {**super()._arguments(), "backend": value}

    layer = build()
    layer.__class__ = Later
    if resumes:
        assert resume(folder, "array", tmp_path, layer).resumed_from == SAVED_STEP
    else:
        with pytest.raises(ValueError, match="with backend = 'auto', got 'reference'"):
            resume(folder, "array", tmp_path, layer)
