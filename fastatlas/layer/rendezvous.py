"""Keeping DDP's ranks on one layer when `initialize` or `revive` rewrites its weights.

DDP only averages gradients, so weights that differ once differ for good. All ranks must therefore make the
call together. A collective would hang a rank that calls alone, so they first meet in the process group's
key-value store, where a wait can be given up without harm.
"""

import gc
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas.layer.holders import live_instances

# How long a rank waits for the others. Longer allows for slower ranks; shorter refuses a lone one sooner.
_PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.005
_MOST_SAMPLES_JOINED = 4  # the joined sample is at most this many times as large as the largest rank's


class Agreed(NamedTuple):
    """The sample and options that all ranks use. `group` is None if no other process shares the layer."""

    sample: Tensor
    options: Any
    group: "dist.ProcessGroup | None"


def agree(layer: nn.Module, name: str, sample: Tensor, options: Any) -> Agreed:
    """If DDP holds `layer`, wait for all its ranks to call the method `name`, or raise.

    They get one sample [N, D], joined from theirs, and the first rank's `options`.
    """
    group = _ddp_group(layer)
    if group is None:
        return Agreed(sample, options, None)
    refusal = (
        f"{name} must be called on every rank together once DistributedDataParallel holds the layer, "
        f"or the ranks would train different layers. Rank {dist.get_rank()} called it"
    )
    if not _all_arrive(group, sample.device):
        raise RuntimeError(
            f"{refusal} alone. Call it on all ranks, or before wrapping. "
            "If a rank was only late, call torch.distributed.barrier() first."
        )

    calls = _gather((name, sample.shape[1], len(sample)), group)
    if len({call[:2] for call in calls}) > 1:
        raise RuntimeError(f"{refusal} while another rank made a different call.")
    first_options = _gather(options, group)[0]
    return Agreed(_join(sample, [call[2] for call in calls], group), first_options, group)


def follow_first_rank(layer: nn.Module, group: "dist.ProcessGroup | None") -> None:
    """Take the first rank's parameters and buffers. Equal calls need not round alike on every device."""
    if group is not None:
        for tensor in (*layer.parameters(), *layer.buffers()):
            dist.broadcast(tensor.detach(), group=group, group_src=0)


def _ddp_group(layer: nn.Module) -> "dist.ProcessGroup | None":
    """The process group of a DDP wrapper that holds the layer's weights, if it has several ranks."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    if _wrapper_group(layer) is None:
        return None
    gc.collect()  # a wrapper that was dropped may linger, and on some ranks only
    return _wrapper_group(layer)


def _wrapper_group(layer: nn.Module) -> "dist.ProcessGroup | None":
    own = {id(weight) for weight in layer.parameters(recurse=False)}
    for wrapper in live_instances(nn.parallel.DistributedDataParallel):
        if any(id(weight) in own for weight in wrapper.parameters()):
            group: dist.ProcessGroup = wrapper.process_group
            return group if dist.get_world_size(group) > 1 else None
    return None


def _all_arrive(group: Any, device: torch.device) -> bool:
    """Whether all ranks of `group` get here in time. All that do get the same answer."""
    store = dist.PrefixStore("fastatlas", group.get_group_store())  # type: ignore[attr-defined]
    # The other ranks may be waiting in a collective, which must not time out first.
    timeout = getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)
    patience = _PATIENCE_SECONDS if timeout is None else min(_PATIENCE_SECONDS, timeout.total_seconds() / 2)
    deadline = time.monotonic() + patience

    meeting = 0 if not store.check(["last"]) else int(store.get("last"))
    while store.check([f"{meeting}/outcome"]):
        meeting += 1
    store.set("last", str(meeting))
    is_last = store.add(f"{meeting}/arrived", 1) == dist.get_world_size(group)
    while not is_last and not store.check([f"{meeting}/outcome"]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # The first to write the outcome decides it: the last rank to arrive, or one that has given up.
    return store.compare_set(f"{meeting}/outcome", "", "met" if is_last else "missed") == b"met"


def _gather(value: Any, group: "dist.ProcessGroup") -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _join(sample: Tensor, sizes: list[int], group: "dist.ProcessGroup") -> Tensor:
    """The ranks' samples, which have `sizes` rows, as one. If they are all equal, it is that sample."""
    if len(set(sizes)) == 1:
        first = sample.clone(memory_format=torch.contiguous_format)
        dist.broadcast(first, group=group, group_src=0)
        if all(_gather(torch.equal(first, sample), group)):
            return sample
    share = min(_MOST_SAMPLES_JOINED * max(sizes) / sum(sizes), 1.0)
    n_rows = max(round(share * len(sample)), 1)
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randperm(len(sample), generator=generator, device="cpu")[:n_rows]
    return torch.cat(_gather(sample.cpu()[chosen], group)).to(sample.device)
