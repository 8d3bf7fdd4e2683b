"""The processes that train together. Alone, every call here is trivial."""

import atexit
import contextlib
import os
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    def __init__(self, device: torch.device, joined: bool) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def stacked(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, as [size, ...]."""
        if self.size == 1:
            return tensor[None]
        own = tensor.to(self.device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return torch.stack(parts).to(tensor.device)

    def each(self, numbers: list[int]) -> list[list[int]]:
        return [numbers] if self.size == 1 else self.stacked(torch.tensor(numbers)).tolist()

    def pooled(self, rows: Tensor, limit: int) -> Tensor:
        """The first of every rank's `rows`: an equal part of `limit` from each, as far as they go."""
        rows = rows[: -(-limit // self.size)]
        if self.size == 1:
            return rows
        counts = [count for (count,) in self.each([len(rows)])]
        padded = torch.nn.functional.pad(rows, (0, 0, 0, max(*counts, 1) - len(rows)))
        return torch.cat([part[:count] for part, count in zip(self.stacked(padded), counts, strict=True)])

    def summed(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    @torch.no_grad()
    def follow_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            first = tensor.to(self.device).contiguous()
            dist.broadcast(first, 0)
            tensor.copy_(first)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block, which has no collective, raises on one rank, all raise, and none is left waiting."""
        try:
            yield
        except Exception as error:
            self._share(f"{type(error).__name__}: {error}")
            raise
        if problems := self._share(""):
            raise RuntimeError("; ".join(problems))

    def _share(self, problem: str) -> list[str]:
        if self.size == 1 or not any(length for (length,) in self.each([len(problem)])):
            return []
        text = torch.tensor(list(problem.encode()[:1000].ljust(1000)), dtype=torch.uint8)
        told = [bytes(row).decode(errors="replace").strip() for row in self.stacked(text).tolist()]
        return [f"rank {rank} stopped with {message}" for rank, message in enumerate(told) if message]


def join(device: torch.device, distributed: bool) -> Ranks:
    """The default process group. Under `torchrun` it is started, until exit, if the program has not."""
    distributed = distributed and dist.is_available()
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if distributed and launched and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return Ranks(device, distributed and dist.is_initialized())
