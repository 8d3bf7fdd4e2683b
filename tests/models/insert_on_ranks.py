"""One of two ranks that train an inserted atlas: `python -m tests.models.insert_on_ranks RANK FOLDER`."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fastatlas import insert, load_inserted, record_losses, save_inserted
from tests.layer.helpers import DIM, make, rows

X, MASK = rows(4, 5), torch.arange(5) < torch.tensor([[5], [2], [3], [4]])  # 7 rows count on each rank


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(DIM, DIM), nn.Linear(DIM, 2)

    def forward(self, inputs_embeds, attention_mask):
        return self.last(self.first(inputs_embeds))


def build(dtype):
    model = Network().to(dtype).requires_grad_(dtype == torch.float32)
    insert(model, "first", make()).share.data.fill_(0.5)
    return model


def train(model, dtype, part):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        with record_losses(model) as record:
            loss = model(X[part].to(dtype), MASK[part]).float().square().mean()
        optimizer.zero_grad()
        (loss + record.relative).backward()
        optimizer.step()


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.first, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        for dtype in (torch.float32, torch.bfloat16):
            alone, inner = build(dtype), build(dtype)
            together = wrap(inner)
            train(alone, dtype, slice(None))
            train(together, dtype, slice(2 * rank, 2 * rank + 2))
            save_inserted(together, folder / "atlas")
            dist.barrier()
            loaded = load_inserted(Network(), folder / "atlas")["first"]
            torch.testing.assert_close(loaded.state_dict(), alone.first.inserted_atlas.state_dict())
            with pytest.raises(ValueError, match="must not be wrapped"):
                insert(inner, "", make())
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
