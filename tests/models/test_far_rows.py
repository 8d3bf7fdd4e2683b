"""A splice leaves alone the rows that lie far beyond the layer's data."""

import pytest
import torch
from torch import nn

from fastatlas import AtlasAutoencoder, attach, record_losses
from tests.layer.helpers import assert_near
from tests.released.test_layers import SAVED

MODEL = nn.Sequential(nn.Identity())


def spliced(layer, x, **options):
    with attach(MODEL, "0", layer, **{"mode": "replace", **options}):
        return MODEL(x)


def with_huge_rows(x, factor=100):
    is_huge = torch.arange(len(x)) % 7 == 0
    return torch.where(is_huge[:, None], factor * x, x), is_huge


@pytest.mark.parametrize(
    "folder", [path for path in SAVED if path.name != "custom"], ids=lambda path: path.name
)
def test_with_a_layer_that_a_release_saved(folder):
    layer = AtlasAutoencoder.from_pretrained(folder)
    x, is_huge = with_huge_rows(torch.load(folder / "expected.pt")["x"])
    found = spliced(layer, x)
    assert torch.equal(found[is_huge], x[is_huge])
    assert_near(found[~is_huge], layer(x[~is_huge]))


@pytest.mark.parametrize("n_charts", [8, 64])
def test_a_far_cluster_that_has_charts_is_replaced_and_other_far_rows_are_not(n_charts):
    x = torch.randn(6000, 8) + 50
    x[:30, 0] += 300
    layer = AtlasAutoencoder(8, n_charts, 2, top_k=2)
    layer.initialize(x)
    assert (x[0] - layer.centre).norm() > 8 * layer.scale
    assert_near(spliced(layer, x), layer(x))
    elsewhere = x[:30].roll(1, dims=1)
    assert torch.equal(spliced(layer, elsewhere), elsewhere)


def test_they_reach_neither_the_loss_nor_the_tracker_nor_a_default_edit():
    layer, ordinary = AtlasAutoencoder(8, 4, 2, track_overlap=True, overlap_momentum=None), torch.randn(70, 8)
    layer.initialize(ordinary)
    x, is_huge = with_huge_rows(ordinary)
    with record_losses(layer) as record:
        spliced(layer, x)
    assert layer.overlap.count == (~is_huge).sum()
    with record_losses(layer) as expected:
        layer(x[~is_huge])
    assert_near(record.total, expected.total)
    assert torch.equal(spliced(layer, x, mode="edit", edit=torch.neg), torch.where(is_huge[:, None], x, -x))
    assert torch.equal(spliced(layer, x, mode="edit", edit=torch.neg, mask=lambda x: True), -x)


def test_a_layer_with_no_frame_replaces_every_row():
    layer, x = AtlasAutoencoder(8, 4, 2, decoder_activation="identity"), 1000 * torch.randn(20, 8)
    assert torch.equal(spliced(layer, x), layer(x))


def test_it_never_reads_a_value_on_the_host():
    """Meta tensors have no values, so any synchronisation would raise."""
    layer = AtlasAutoencoder(8, 64, 2, top_k=2, device="meta").eval()
    assert spliced(layer, torch.empty(5, 8, device="meta")).shape == (5, 8)
