"""A training step of an atlas with features, beside a TopK sparse autoencoder's in plain PyTorch.

python -m benchmarks.models.feature_step
"""

import functools
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import fastatlas
from benchmarks import docs, machine
from benchmarks.models import sparse_autoencoder as peers

ROUNDS, STEPS_IN_A_ROUND = 20, 8  # the contenders take turns, so that a busy moment falls on all of them
OURS = "fastatlas"


def contenders(sample: Tensor) -> dict[str, Callable[[Tensor], None]]:
    layer = peers.atlas()
    layer.initialize(sample)
    optimizer = peers.adam(layer)

    def step(x: Tensor) -> None:
        optimizer.zero_grad()
        fastatlas.atlas_loss(x, layer(x, return_details=True), chart_weight=0.1).total.backward()
        optimizer.step()
        layer.normalize_features()

    plain = {name: peers.SparseAutoencoder(sample, form) for name, form in peers.forms().items()}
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
        f"{docs.table(['Model', 'Step', 'Time over ours'], rows)}\n\nMedians on random rows, on "
        f"{where['hardware']} ({where['isa']}, {where['threads']} threads), torch {where['torch']}."
    )
    record = json.dumps({"machine": where, "seconds": seconds}, indent=1)
    (machine.RESULTS / "feature-step.json").write_text(record + "\n")
    docs.replace_section("feature-step", markdown)
    print(markdown)


if __name__ == "__main__":
    main()
