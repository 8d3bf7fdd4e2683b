"""Curved charts beside flat ones, on a torus that is bent into 64 dimensions.

python -m benchmarks.models.curved_charts
"""

import torch
from torch import Tensor

import fastatlas

DIM, N_CHARTS, CHART_DIM, HIDDEN_DIM = 64, 16, 2, 32
N_TRAINING, N_HELD_OUT, STEPS = 10_000, 2_000, 1000
NOISE = 0.01  # as a share of the rows' spread


def bent_torus(n_rows: int, seed: int) -> Tensor:
    """Each column is a sine wave across a torus in R^3. The seed draws the waves and the rows."""
    generator = torch.Generator().manual_seed(seed)
    around, across = 2 * torch.pi * torch.rand(2, n_rows, generator=generator)
    radius = 2 + across.cos()
    points = torch.stack([radius * around.cos(), radius * around.sin(), across.sin()], 1)
    frequencies = 0.8 / points.std(0).mean() * torch.randn(3, DIM, generator=generator)
    phases = 2 * torch.pi * torch.rand(DIM, generator=generator)
    rows = torch.sin(points @ frequencies + phases)
    return rows + NOISE * rows.std(0).mean() * torch.randn(n_rows, DIM, generator=generator)


def held_out_errors(
    seed: int, hidden_dim: int | None, top_k: int | None, steps: int = STEPS
) -> dict[str, float]:
    """The share of the variance that is left after `train`: by the mix, and by a row's main chart alone."""
    training, held_out = bent_torus(N_TRAINING + N_HELD_OUT, seed).split(N_TRAINING)
    layer = fastatlas.AtlasAutoencoder(DIM, N_CHARTS, CHART_DIM, hidden_dim=hidden_dim, top_k=top_k)
    fastatlas.train(layer, training, steps=steps, seed=seed, progress=False)

    def unexplained(x_hat: Tensor) -> float:
        return float((x_hat - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum())

    with torch.no_grad():
        main = layer.route(held_out).main
        alone = layer.decode(layer.encode(held_out, main), main)
        return {"mix": unexplained(layer(held_out)), "main chart": unexplained(alone)}
