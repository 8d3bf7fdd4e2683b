"""Write layers as a release saves them: `python tests/released/write_layers.py COMMIT/layers NAME...`."""

import sys
from pathlib import Path

import torch
from torch import nn

import fastatlas

LAYERS = {
    "dense": {"track_overlap": True},
    "routed": {"gate": "linear", "top_k": 2, "decoder_activation": "identity", "track_overlap": True},
    "custom": {"top_k": 3},
    "features": {"top_k": 2, "n_features": 8, "feature_k": 2, "track_overlap": True},
    "offsets": {"track_overlap": True},
}


def build(name):
    return fastatlas.AtlasAutoencoder(
        6, 5, 2, **LAYERS[name], **({"gate": nn.Linear(6, 5)} if name == "custom" else {})
    )


def step(layer, optimizer, x):
    optimizer.zero_grad()
    fastatlas.atlas_loss(x, layer(x, return_details=True), entropy_weight=0.1).total.backward()
    optimizer.step()


def main(folder, names):
    for name in names:
        torch.manual_seed(0)
        layer, x = build(name), 3 * torch.randn(60, 6) - 2
        layer.initialize(x)
        if name == "offsets":  # as `fit` gives a gate for data in far-apart pieces
            layer.gate.offsets = torch.linspace(-1, 1, 5)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
        for batch in x.split(20):
            step(layer, optimizer, batch)
        layer.save_pretrained(folder / name)
        torch.save(layer, folder / name / "module.pt")
        torch.save(
            {"layer": layer.state_dict(), "optimizer": optimizer.state_dict()}, folder / name / "run.pt"
        )
        x = x[:20].clone()
        before = layer.eval()(x).detach()
        step(layer.train(), optimizer, x)
        torch.save({"x": x, "x_hat": before, "next": layer.state_dict()}, folder / name / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
