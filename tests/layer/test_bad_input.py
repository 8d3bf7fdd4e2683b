"""Bad input raises an error that names it, and changes nothing."""

import copy

import pytest
import torch
from torch import nn

from fastatlas import AtlasAutoencoder, OverlapTracker, atlas_loss
from tests.layer.helpers import CHART_DIM, DIM, make, rows


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dim", 0),
        ("n_charts", 2.5),
        ("chart_dim", -1),
        ("gate", "cosine"),
        ("decoder_activation", "gelu"),
        ("top_k", 0),
        ("top_k", 4),
        ("backend", "cuda"),
        ("dtype", torch.int32),
        ("overlap_momentum", 1.5),
    ],
)
def test_constructor(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must.*got '?{value}"):
        AtlasAutoencoder(**{"dim": 4, "n_charts": 3, "chart_dim": 2, name: value})


CODES = torch.ones(4, CHART_DIM)
CALLS = {
    r"x must have shape.*\[4, 5\]": lambda layer: layer(torch.ones(4, 5)),
    "x must have a floating.*int64": lambda layer: layer(rows(4).long()),
    "x must have the layer's dtype.*float64": lambda layer: layer(rows(4).double()),
    "x must be a torch.Tensor, got ndarray": lambda layer: layer(rows(4).numpy()),
    "x must be on.*meta": lambda layer: layer(rows(4).to("meta")),
    r"mask must have shape.*\[3\]": lambda layer: layer(rows(4), torch.ones(3)),
    "coordinates must have shape": lambda layer: layer.decode(rows(4), 0),
    "chart must be in.*-1": lambda layer: layer.decode(CODES, -1),
    "chart must be an int.*float32": lambda layer: layer.decode(CODES, torch.zeros(4)),
    "chart must broadcast": lambda layer: layer.decode(CODES, torch.zeros(3).long()),
    "index out of range": lambda layer: layer.decode(CODES, torch.tensor([0, 1, 2, -1])),
    "sample must be finite.*row 7": lambda layer: layer.initialize(
        rows(20).index_fill(0, torch.tensor(7), torch.nan)
    ),
    "sample must have at least.*got 3": lambda layer: layer.initialize(rows(3)),
    "sample must vary": lambda layer: layer.initialize(torch.ones(20, DIM)),
    "sample must have a variance": lambda layer: layer.initialize(rows(20) * 1e30),
    "output must be the AtlasOutput.*Tensor": lambda layer: atlas_loss(rows(4), rows(4)),
    "x must have shape output": lambda layer: atlas_loss(rows(1), layer.eval()(rows(4), return_details=True)),
    "alpha must have shape": lambda layer: layer.overlap.update(torch.ones(4, 2)),
    "momentum must": lambda layer: OverlapTracker(3, momentum=-0.1),
    "the gate's output must have shape": lambda layer: make(nn.Linear(DIM, 2), placed=False)(rows(4)),
}


@pytest.mark.parametrize("message", CALLS)
def test_calls(message):
    layer = make(track_overlap=True)
    layer(rows(10))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        CALLS[message](layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
