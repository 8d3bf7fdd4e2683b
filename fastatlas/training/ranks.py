"""The processes that train together. With one process, every call here is trivial."""

import atexit
import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """The default process group, or this process alone. All ranks must make the same calls in turn."""

    def __init__(self, device: torch.device, is_distributed: bool) -> None:
        self.device = device
        self.rank = dist.get_rank() if is_distributed else 0
        self.size = dist.get_world_size() if is_distributed else 1
        self.group = dist.group.WORLD if self.size > 1 else None

    def stacked(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, as [size, ...]."""
        if self.size == 1:
            return tensor[None]
        own = tensor.to(self.device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        return torch.stack(parts).to(tensor.device)

    def each(self, number: int) -> list[int]:
        """Every rank's `number`."""
        return [number] if self.size == 1 else self.stacked(torch.tensor(int(number))).tolist()

    def texts(self, text: str) -> list[str]:
        """Every rank's `text`."""
        encoded = text.encode(errors="replace")
        lengths = self.each(len(encoded))
        if self.size == 1 or not any(lengths):
            return [text] * self.size
        padded = torch.tensor(list(encoded.ljust(max(lengths))), dtype=torch.uint8)
        rows = self.stacked(padded).tolist()
        return [bytes(row[:length]).decode() for row, length in zip(rows, lengths, strict=True)]

    def pooled(self, rows: Tensor, limit: int) -> Tensor:
        """The first of every rank's `rows`, joined. Each rank gives at most an equal share of `limit`."""
        rows = rows[: -(-limit // self.size)]
        if self.size == 1:
            return rows
        counts = self.each(len(rows))
        padded = torch.nn.functional.pad(rows, (0, 0, 0, max(*counts, 1) - len(rows)))
        return torch.cat([part[:count] for part, count in zip(self.stacked(padded), counts, strict=True)])

    def summed(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    @torch.no_grad()
    def copy_from_rank_0(self, tensors: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        for tensor in tensors:
            first = tensor.to(self.device).contiguous()
            dist.broadcast(first, 0)
            tensor.copy_(first)

    def check_equal(self, values: Mapping[str, Any]) -> None:
        """Raise on every rank unless all have the same `values`, which must be fit for JSON."""
        first, *others = map(json.loads, self.texts(json.dumps(values)))
        for name in values:
            for rank, other in enumerate(others, start=1):
                if other[name] != first[name]:
                    raise ValueError(
                        f"{name} must be the same on every rank, got {first[name]!r} on rank 0 and "
                        f"{other[name]!r} on rank {rank}"
                    )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, all raise, so none is left waiting. It must not call the ranks."""
        try:
            yield
        except Exception as error:
            self.texts(f"{type(error).__name__}: {error}")
            raise
        problems = [f"rank {rank} stopped with {text}" for rank, text in enumerate(self.texts("")) if text]
        if problems:
            raise RuntimeError("; ".join(problems))


def find_ranks(device: torch.device, distributed: bool) -> Ranks:
    """Under `torchrun` this starts the default process group, until exit, if the program has not."""
    distributed = distributed and dist.is_available()
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if distributed and launched and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return Ranks(device, distributed and dist.is_initialized())
