"""A distance gate with an offset for each chart, as `fit` makes them."""

import copy

import pytest
import torch

from fastatlas import AtlasAutoencoder, Cover, check_parity
from tests.layer.helpers import assert_near


def placed(**options):
    x = 3 * torch.randn(200, 5) + 7
    cover = Cover(x[:6], 40.0, torch.randn(6))
    layer = AtlasAutoencoder(5, 6, 2, **options)
    layer.initialize(x, cover=cover)
    return layer, x, cover


@pytest.mark.parametrize("gate", ["distance", "linear"])
def test_offsets_are_added_to_the_logits(gate):
    layer, x, cover = placed(gate=gate)
    logits = cover.offsets - torch.cdist(x.double(), cover.centres.double()).square() / cover.temperature
    assert_near(layer.route(x).alpha, logits.softmax(-1).float())


@pytest.mark.parametrize("top_k", [None, 2])
def test_every_backend_takes_them(top_k):
    layer, x, _ = placed(top_k=top_k)
    assert max(max(errors.values()) for errors in check_parity(layer, x).errors.values()) < 1e-4
    with torch.no_grad():
        assert_near(layer(x), layer(x, return_details=True).x_hat)
    assert copy.deepcopy(layer).bfloat16().gate.offsets.equal(layer.gate.offsets)


def test_they_come_and_go_with_the_state(tmp_path):
    (layer, x, _), other = placed(), AtlasAutoencoder(5, 6, 2)
    plain = copy.deepcopy(other.state_dict())
    assert "gate.offsets" not in plain
    other.load_state_dict(layer.state_dict())
    layer.save_pretrained(tmp_path)
    for loaded in (other, AtlasAutoencoder.from_pretrained(tmp_path)):
        assert loaded.route(x).alpha.equal(layer.route(x).alpha)
    other.load_state_dict(plain)
    layer.initialize(x)
    assert other.gate.offsets is None and layer.gate.offsets is None
