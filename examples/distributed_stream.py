"""Train an atlas on several processes, each with a stream of its own.

    torchrun --standalone --nproc-per-node 2 examples/distributed_stream.py [CHECKPOINT_DIR]

Each rank sees only its own arc of a circle, and the streams differ in length. With a folder, kill the run
and start it again.
"""

import os
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

import fastatlas

RANK, N_RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def own_arc() -> Iterator[Tensor]:
    for _ in range(20 + 5 * RANK):
        angles = 2 * torch.pi * (RANK + torch.rand(1000)) / N_RANKS
        yield torch.stack([angles.cos(), angles.sin()], 1) + 0.01 * torch.randn(1000, 2)


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
    layer = fastatlas.AtlasAutoencoder(2, n_charts=24, chart_dim=1, device=device)
    folder = sys.argv[1] if len(sys.argv) > 1 else None
    result = fastatlas.train(layer, own_arc(), checkpoint_dir=folder, checkpoint_every=folder and 20)
    if RANK == 0:
        print(f"Betti numbers after {result.rows:,} rows:", [result.history[-1][f"b{k}"] for k in range(3)])


if __name__ == "__main__":
    main()
