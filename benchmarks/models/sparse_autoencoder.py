"""The peer of an atlas with features: a TopK sparse autoencoder in plain PyTorch, at the same size.

It can be written in several forms, which compute the same thing. Which is fastest depends on the processor.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear, mse_loss, normalize

import fastatlas
from fastatlas_kernels.cpu.processor import has_bfloat16_units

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


def _encode(rows: Tensor, encoder: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = linear(rows, encoder, bias).topk(ACTIVE, sorted=False)
    return values.relu(), indices


def _with_matmuls(rows: Tensor, encoder: Tensor, bias: Tensor, decoder: Tensor) -> Tensor:
    values, indices = _encode(rows, encoder, bias)
    return values.new_zeros(len(rows), LATENTS).scatter_(1, indices, values) @ decoder


def _with_embedding_bag(rows: Tensor, encoder: Tensor, bias: Tensor, decoder: Tensor) -> Tensor:
    values, indices = _encode(rows, encoder, bias)
    return embedding_bag(indices, decoder, per_sample_weights=values.float(), mode="sum")


class _SparseBackward(torch.autograd.Function):
    """`_with_embedding_bag`, with a backward that reads only the chosen pairs of a row and a latent."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, encoder: Tensor, bias: Tensor, decoder: Tensor) -> Tensor:
        values, indices = _encode(rows, encoder, bias)
        values = values.float()
        ctx.save_for_backward(rows, decoder, values, indices)
        return embedding_bag(indices, decoder, per_sample_weights=values, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        rows, decoder, values, indices = ctx.saved_tensors
        with torch.enable_grad():
            values = values.detach().requires_grad_()
            decoded = embedding_bag(indices, decoder.detach(), per_sample_weights=values, mode="sum")
        grad_values = torch.autograd.grad(decoded, values, grad)[0] * (values > 0)

        latents, order = indices.flatten().sort(stable=True)
        owners, starts = order // ACTIVE, torch.searchsorted(latents, torch.arange(LATENTS))
        values, grad_values = values.flatten()[order], grad_values.flatten()[order]
        grad_encoder = embedding_bag(owners, rows, starts, mode="sum", per_sample_weights=grad_values)
        grad_bias = grad.new_zeros(LATENTS).index_add_(0, latents, grad_values)
        grad_decoder = embedding_bag(owners, grad, starts, mode="sum", per_sample_weights=values)
        return None, grad_encoder, grad_bias, grad_decoder


class Form(NamedTuple):
    """One way to write the peer."""

    reconstruct: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    in_bfloat16: bool  # whether it trains under autocast. Its weights stay in float32.


def forms() -> dict[str, Form]:
    """By their names. Without bfloat16 units, autocast is several times slower, so it is left out."""
    ways = {
        "two matmuls": _with_matmuls,
        "`embedding_bag`": _with_embedding_bag,
        "`embedding_bag` with a hand-written sparse backward": _SparseBackward.apply,
    }
    precisions = {"float32": False} | ({"bfloat16 autocast": True} if has_bfloat16_units() else {})
    return {
        f"{way}, {precision}": Form(reconstruct, in_bfloat16)
        for way, reconstruct in ways.items()
        for precision, in_bfloat16 in precisions.items()
    }


class SparseAutoencoder(nn.Module):
    """It works on rows that are centred and of rms norm 1. Its encoder starts as half its decoder."""

    def __init__(self, sample: Tensor, form: Form) -> None:
        super().__init__()
        self.form = form
        self.mean = sample.mean(0)
        self.scale = (sample - self.mean).square().sum(1).mean().sqrt()
        self.decoder = nn.Parameter(normalize(torch.randn(LATENTS, DIM)))
        self.encoder = nn.Parameter(self.decoder.detach() / 2)
        self.encoder_bias = nn.Parameter(torch.zeros(LATENTS))
        self.decoder_bias = nn.Parameter(torch.zeros(DIM))

    def reconstruct(self, rows: Tensor) -> Tensor:
        return self.form.reconstruct(rows, self.encoder, self.encoder_bias, self.decoder) + self.decoder_bias

    def forward(self, x: Tensor) -> Tensor:
        return self.reconstruct((x - self.mean) / self.scale) * self.scale + self.mean

    def loss(self, x: Tensor) -> Tensor:
        rows = (x - self.mean).div_(self.scale)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.form.in_bfloat16):
            reconstructed = self.reconstruct(rows)
        return mse_loss(reconstructed, rows, reduction="sum") / len(rows)

    def step(self, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
        optimizer.zero_grad()
        self.loss(x).backward()
        optimizer.step()
        with torch.no_grad():
            self.decoder /= self.decoder.norm(dim=1, keepdim=True)


def adam(module: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(module.parameters(), betas=(0.9, 0.99), eps=1e-10, fused=True)


def trained(rows: Tensor, form: Form, steps: int, rate: float, seed: int) -> SparseAutoencoder:
    """With the schedule of `fastatlas.train`: a warm-up over a sixteenth of the steps, and a cosine."""
    torch.manual_seed(seed)
    epochs = math.ceil(steps * BATCH_ROWS / len(rows))
    batches = torch.cat([torch.randperm(len(rows)) for _ in range(epochs)]).split(BATCH_ROWS)
    peer = SparseAutoencoder(rows[torch.cat(batches[:16])], form)
    optimizer = adam(peer)
    for step, batch in enumerate(batches[:steps]):
        share = min(16 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = rate * share
        peer.step(optimizer, rows.index_select(0, batch))
    return peer
