"""A run that a release left unfinished resumes, and ends where that release would have ended it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.released.write_runs import RUNS, SAVED_STEP, STEPS, build, train

SAVED = sorted(Path(__file__).parent.glob("*/runs"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("folder", SAVED, ids=lambda path: path.parent.name)
def test_it_resumes(folder, name, tmp_path):
    shutil.copytree(folder / name, tmp_path / name)
    layer, rows = build(), load_file(folder / "rows.safetensors")["rows"]
    result = train(layer, name, rows, checkpoint_dir=tmp_path / name)
    assert (result.resumed_from, result.steps) == (SAVED_STEP, STEPS)
    assert [log["step"] for log in result.history[:3]] == [0, 4, 8]
    state = layer.state_dict()
    for key, expected in load_file(folder / f"{name}-finished.safetensors").items():
        torch.testing.assert_close(state[key], expected, rtol=1e-3, atol=1e-4, msg=key)
