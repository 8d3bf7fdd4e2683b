"""A layer that a release saved still opens, computes the same, and trains on as it would have."""

import inspect
from pathlib import Path

import pytest
import torch

from fastatlas import AtlasAutoencoder
from fastatlas.layer import formats
from tests.layer.helpers import assert_near, overlap_of
from tests.released.write_layers import build, step

SAVED = sorted(path.parent for path in Path(__file__).parent.glob("*/layers/*/expected.pt"))
TRACKED = "overlap._extra_state"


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
    if layer.overlap is not None:
        saved = torch.load(folder / "run.pt")["layer"][TRACKED]
        assert torch.equal(layer.state_dict()[TRACKED], saved)
        # The release forgot 5% at each call, and tracked only the charts that it mixed.
        added = len(expected["x"]) * overlap_of(layer, expected["x"])
        expected["next"][TRACKED] = saved + torch.cat([added.flatten(), torch.tensor([len(expected["x"])])])
    optimizer = torch.optim.Adam(layer.parameters())
    optimizer.load_state_dict(torch.load(folder / "run.pt")["optimizer"])
    step(layer.train(), optimizer, expected["x"])
    state = layer.state_dict()
    assert_near([state[name] for name in expected["next"]], list(expected["next"].values()))


def test_the_latest_format_lists_every_argument_of_the_constructor():
    arguments = set(inspect.signature(AtlasAutoencoder).parameters) - {"backend", "device", "dtype"}
    assert set(formats.FIELDS[formats.LATEST]) == arguments


@pytest.mark.parametrize(
    "folder", [path for path in SAVED if path.name != "custom"], ids=lambda path: path.name
)
def test_a_new_argument_of_the_constructor_takes_its_default(folder):
    class Extended(AtlasAutoencoder):
        def __init__(self, *args, gain=2.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.gain = gain

    assert Extended.from_pretrained(folder).gain == 2.0
