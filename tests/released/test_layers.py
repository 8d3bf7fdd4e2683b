"""A layer that a release saved still opens, computes the same, and trains on as it would have."""

from pathlib import Path

import pytest
import torch

from fastatlas import AtlasAutoencoder
from tests.layer.helpers import assert_near
from tests.released.write_layers import build, step

SAVED = sorted(path.parent for path in Path(__file__).parent.glob("*/layers/*/expected.pt"))


def from_state_dict(folder):
    layer = build(folder.name)
    layer.load_state_dict(torch.load(folder / "run.pt")["layer"])
    return layer


def from_folder(folder):
    return AtlasAutoencoder.from_pretrained(
        folder, gate=build("custom").gate if folder.name == "custom" else None
    )


def from_module(folder):
    return torch.load(folder / "module.pt", weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("load", [from_state_dict, from_folder, from_module])
@pytest.mark.parametrize("folder", SAVED, ids=lambda path: f"{path.parents[1].name}-{path.name}")
def test_it_opens_and_trains_on(folder, load):
    layer, expected = load(folder), torch.load(folder / "expected.pt")
    assert_near(layer.eval()(expected["x"]), expected["x_hat"])
    optimizer = torch.optim.Adam(layer.parameters())
    optimizer.load_state_dict(torch.load(folder / "run.pt")["optimizer"])
    step(layer.train(), optimizer, expected["x"])
    state = layer.state_dict()
    assert_near([state[name] for name in expected["next"]], list(expected["next"].values()))
