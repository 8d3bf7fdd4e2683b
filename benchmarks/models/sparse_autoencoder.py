"""The peer of an atlas with features: a TopK sparse autoencoder in plain PyTorch, at the same size."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, mse_loss, normalize

import fastatlas

DIM, LATENTS, ACTIVE, BATCH_ROWS = 768, 2048, 32, 512
N_CHARTS, CHART_DIM, TOP_K = 256, 4, 2


def atlas() -> fastatlas.AtlasAutoencoder:
    """Each coordinate of a chart counts as one latent."""
    return fastatlas.AtlasAutoencoder(
        DIM,
        N_CHARTS,
        CHART_DIM,
        top_k=TOP_K,
        decoder_activation="identity",
        n_features=LATENTS - N_CHARTS * CHART_DIM,
        feature_k=ACTIVE - TOP_K * CHART_DIM,
    )


class SparseAutoencoder(nn.Module):
    """It works on rows that are centred and of rms norm 1. Its encoder starts as half its decoder."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.mean = sample.mean(0)
        self.scale = (sample - self.mean).square().sum(1).mean().sqrt()
        self.decoder = nn.Parameter(normalize(torch.randn(LATENTS, DIM)))
        self.encoder = nn.Parameter(self.decoder.detach() / 2)
        self.encoder_bias = nn.Parameter(torch.zeros(LATENTS))
        self.decoder_bias = nn.Parameter(torch.zeros(DIM))

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = torch.addmm(self.encoder_bias, rows, self.encoder.T).topk(ACTIVE, sorted=False)
        return values.relu(), indices

    def reconstruct(self, rows: Tensor) -> Tensor:
        values, indices = self.encode(rows)
        return embedding_bag(indices, self.decoder, per_sample_weights=values, mode="sum") + self.decoder_bias

    def forward(self, x: Tensor) -> Tensor:
        return self.reconstruct((x - self.mean) / self.scale) * self.scale + self.mean

    def loss(self, x: Tensor) -> Tensor:
        rows = (x - self.mean) / self.scale
        return mse_loss(self.reconstruct(rows), rows, reduction="sum") / len(rows)

    def step(self, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
        optimizer.zero_grad()
        self.loss(x).backward()
        optimizer.step()
        with torch.no_grad():
            self.decoder /= self.decoder.norm(dim=1, keepdim=True)


def adam(module: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(module.parameters(), betas=(0.9, 0.99), eps=1e-10, fused=True)


def trained(rows: Tensor, steps: int, rate: float, seed: int) -> SparseAutoencoder:
    """With the schedule of `fastatlas.train`: a warm-up over a sixteenth of the steps, and a cosine."""
    torch.manual_seed(seed)
    peer = SparseAutoencoder(rows)
    optimizer = adam(peer)
    epochs = math.ceil(steps * BATCH_ROWS / len(rows))
    batches = torch.cat([torch.randperm(len(rows)) for _ in range(epochs)]).split(BATCH_ROWS)
    for step, batch in enumerate(batches[:steps]):
        share = min(16 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = rate * share
        peer.step(optimizer, rows[batch])
    return peer
