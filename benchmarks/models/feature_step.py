"""A training step of an atlas with features, beside a TopK sparse autoencoder's in plain PyTorch.

python -m benchmarks.models.feature_step
"""

import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import fastatlas
from benchmarks import docs, machine
from benchmarks.models import sparse_autoencoder as peers

ROUNDS, STEPS_IN_A_ROUND = 60, 8  # the contenders take turns, so that a busy moment falls on all of them
OURS = "fastatlas"


class _SparseEncoder(torch.autograd.Function):
    """`topk` of a matmul, whose backward reads only the chosen pairs where autograd's is dense."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = torch.addmm(bias, rows, weight.T).topk(peers.ACTIVE, sorted=False)
        ctx.save_for_backward(rows, indices)
        ctx.mark_non_differentiable(indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[None, Tensor, Tensor]:
        rows, indices = ctx.saved_tensors
        by_latent, order = indices.flatten().sort(stable=True)
        starts, pulls = torch.searchsorted(by_latent, torch.arange(peers.LATENTS)), grad.flatten()[order]
        grad_weight = embedding_bag(order // peers.ACTIVE, rows, starts, mode="sum", per_sample_weights=pulls)
        return None, grad_weight, grad.new_zeros(peers.LATENTS).index_add_(0, by_latent, pulls)


class _WithSparseBackward(peers.SparseAutoencoder):
    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = _SparseEncoder.apply(rows, self.encoder, self.encoder_bias)
        return values.relu(), indices


def contenders(sample: Tensor) -> dict[str, Callable[[Tensor], None]]:
    layer = peers.atlas()
    layer.initialize(sample)
    optimizer = peers.adam(layer)

    def step(x: Tensor) -> None:
        optimizer.zero_grad()
        fastatlas.atlas_loss(x, layer(x, return_details=True), chart_weight=0.1).total.backward()
        optimizer.step()
        layer.normalize_features()

    plain = {
        "`topk` and `embedding_bag`": peers.SparseAutoencoder(sample),
        "The same, with a hand-written sparse backward": _WithSparseBackward(sample),
    }
    return {OURS: step} | {
        name: functools.partial(peer.step, peers.adam(peer)) for name, peer in plain.items()
    }


def measure() -> dict[str, float]:
    """Each contender's median seconds. Random rows spread over all the latents, which spares no one work."""
    torch.manual_seed(0)
    batches = torch.randn(STEPS_IN_A_ROUND, peers.BATCH_ROWS, peers.DIM)
    steps = contenders(batches.flatten(0, 1))
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            for batch in batches:
                start = time.perf_counter()
                step(batch)
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[STEPS_IN_A_ROUND:]) for name, times in seconds.items()}


def main() -> None:
    seconds, where = measure(), machine.describe()
    rows = ([name, f"{each * 1e3:.1f} ms", f"{each / seconds[OURS]:.2f}x"] for name, each in seconds.items())
    markdown = (
        f"{docs.table(['Model', 'Step', 'Time over ours'], rows)}\n\nMedians in float32 on random rows, on "
        f"{where['hardware']} ({where['isa']}, {where['threads']} threads), torch {where['torch']}."
    )
    record = json.dumps({"machine": where, "seconds": seconds}, indent=1)
    (machine.RESULTS / "feature-step.json").write_text(record + "\n")
    docs.replace_section(machine.ROOT / "docs" / "features.md", "feature-step", markdown)
    print(markdown)


if __name__ == "__main__":
    main()
