"""Data in pieces that are so far apart that 16 bits cannot hold both their places and their shapes."""

import pytest
import torch

from fastatlas import AtlasAutoencoder, Cover
from tests.layer.helpers import ring, torus, unexplained

narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def two_rings(distance, **options):
    """A layer on two rings, and the rows of the one at the origin, as bfloat16 holds them."""
    near = ring(1000).bfloat16().float()
    x = torch.cat([near, near + torch.tensor([distance, 0, 0])])
    layer = AtlasAutoencoder(3, 40, 1, **options)
    layer.initialize(x, cover=Cover(x[::50], 0.1))
    return layer.eval(), near


@narrow
@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("distance", [10, 30, 100, 300])
def test_a_cast_and_autocast_keep_each_pieces_shape(dtype, top_k, distance):
    layer, x = two_rings(distance, top_k=top_k)
    limit = unexplained(layer(x), x) + 0.03
    with torch.autocast("cpu", dtype):
        x_hat = layer(x)
    assert x_hat.dtype == dtype and unexplained(x_hat, x) < limit

    layer, cast = layer.to(dtype), x.to(dtype)
    assert layer(cast).dtype == dtype and unexplained(layer(cast), x) < limit
    main = layer.route(cast).main
    assert unexplained(layer.decode(layer.encode(cast, main), main), x) < limit


def test_weights_that_are_already_rounded_are_refused(tmp_path):
    layer, x = two_rings(300)
    rounded = AtlasAutoencoder(3, 40, 1, dtype=torch.bfloat16)
    rounded.load_state_dict(layer.state_dict())
    with pytest.raises(TypeError, match=r"at least float32, got torch\.bfloat16.*far apart"):
        rounded(x.bfloat16())
    layer.save_pretrained(tmp_path)
    loaded = AtlasAutoencoder.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert unexplained(loaded(x.bfloat16()), x) < 0.01


@pytest.mark.parametrize(
    ("make_rows", "n_charts"),
    [
        (lambda: ring(4000), 512),
        (lambda: torus(4000) + 50, 256),
        (lambda: torch.randn(2000, 64), 32),
        (lambda: torch.randn(5, 16).repeat(200, 1), 32),
    ],
    ids=["finely charted", "off the origin", "wide", "repeated rows"],
)
def test_other_layers_are_cast_as_usual(make_rows, n_charts):
    x = make_rows()
    layer = AtlasAutoencoder(x.shape[1], n_charts, 2)
    layer.initialize(x)
    assert {weight.dtype for weight in layer.bfloat16().parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gap", [0, 10, 30, 300])
def test_a_cast_keeps_a_linear_gates_pieces_apart(gap, dtype):
    angle = 2 * torch.pi * torch.rand(4000)
    x = torch.stack([angle.cos(), angle.sin(), angle.sin() ** 2], 1) + 0.01 * torch.randn(4000, 3)
    x[2000:, 0] += gap
    layer, near = AtlasAutoencoder(3, 32, 1, gate="linear").eval(), x[:2000].to(dtype)
    layer.initialize(x)
    with torch.no_grad():
        before = (layer(near.float()) - near).square().sum(1).mean()
        after = (layer.to(dtype)(near).float() - near).square().sum(1).mean()
    assert after < before + 0.01  # of a variance of 1.1
    assert gap or layer.enc_weight.dtype == dtype
