"""Train a model with an atlas inside it on several processes, and read the topology that they saw together.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py [--fsdp]

Each rank sees only its own arc of a circle, so the loop appears in the synchronised W alone.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import fastatlas

DIM, STEPS, BATCH_SIZE = 16, 100, 512


def circle(turns: Tensor) -> Tensor:
    """Noisy points on a circle in R^DIM, at `turns` in [0, 1)."""
    angles = 2 * torch.pi * turns
    points = nn.functional.pad(torch.stack([angles.cos(), angles.sin()], -1), (0, DIM - 2))
    return points + 0.005 * torch.randn_like(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2, in place of DDP")
    sharded = parser.parse_args().fsdp
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, n_ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # FSDP expects the same model on every rank
    layer = fastatlas.AtlasAutoencoder(DIM, n_charts=24, chart_dim=1, track_overlap=True)
    layer.initialize(circle(torch.rand(2000)))
    model: nn.Module = nn.Sequential(layer, nn.Linear(DIM, 1)).to(device)
    if sharded:
        fully_shard(model, mesh=dist.init_device_mesh(device.type, (n_ranks,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    torch.manual_seed(1 + rank)
    for _ in range(STEPS):
        x = circle((rank + torch.rand(BATCH_SIZE, device=device)) / n_ranks)
        with fastatlas.record_losses(model) as record:
            task_loss = nn.functional.mse_loss(model(x), x[:, :1])
            (0.01 * task_loss + record.total).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert layer.overlap is not None
    overlap = layer.overlap.compute(sync=True)  # a collective: every rank calls it
    if rank == 0:
        print("Betti numbers on rank 0:", fastatlas.read_topology(layer.overlap.compute()).betti)
        print("Betti numbers on all ranks:", fastatlas.read_topology(overlap).betti)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
