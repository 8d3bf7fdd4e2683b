import contextlib
import copy

import torch
from torch import nn

from fastatlas import AtlasAutoencoder
from tests.layer.helpers import CHARTS, DIM, loss_of, rows


class Drawing(nn.Module):
    """Uses the random generator in eval mode too."""

    def forward(self, logits):
        return logits + 0 * torch.rand(())


@contextlib.contextmanager
def unchanged_layer():
    """A layer in the middle of training, and its rows. The block must leave all of their state alone."""
    gate = nn.Sequential(nn.Linear(DIM, CHARTS), nn.BatchNorm1d(CHARTS), nn.Dropout(0.1), Drawing())
    layer = AtlasAutoencoder(DIM, CHARTS, 2, gate=gate, n_features=8, feature_k=2, track_overlap=True)
    x = rows(40).requires_grad_()
    layer.initialize(x)
    layer.enc_bias.requires_grad_(False)
    loss_of(layer, x).backward()

    def state():
        return {
            "weights and tracker": dict(layer.state_dict()),
            "gradients": [tensor.grad for tensor in (x, *layer.parameters())],
            "flags": [tensor.requires_grad for tensor in (x, *layer.parameters())],
            "modes": [module.training for module in layer.modules()],
            "usage": layer._usage_state(),
            "random": torch.get_rng_state(),
            "x": x.detach(),
        }

    before = copy.deepcopy(state())
    yield layer, x
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert layer.backend == layer.overlap.backend == "auto"
