"""Making a layer's state agree across ranks, at the moments when all of them are known to take part.

A plain `state_dict()` is not such a moment, since programs call it on one rank alone.
"""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas._torch import is_sharded


def mean_over(groups: Iterable["dist.ProcessGroup | None"], tensor: Tensor) -> Tensor:
    """The mean over the ranks of each group in turn, in place."""
    for group in groups:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)
    return tensor


class _MeanWhenSaved(Tensor):
    """A rank's own values, until a distributed checkpoint plans its writes. All ranks do that together."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    take_mean: Callable[[], Tensor]

    def __create_write_items__(self, name: str, _: object) -> Any:
        from torch.distributed.checkpoint.planner_helpers import _create_write_items

        return _create_write_items(name, self.take_mean())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def averaged_when_saved(state: Tensor, weight: Any) -> Tensor:
    """This rank's `state`, such that a distributed checkpoint, which keeps one copy, gets all ranks' mean.

    `weight` is a parameter from the same state dict.
    """
    if not (dist.is_available() and dist.is_initialized()) or state.is_meta:
        return state
    # Only the call stack knows of a DDP wrapper, and whether every rank is asking.
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    if is_sharded(weight):
        groups, device = weight.device_mesh.get_all_groups(), weight.device_mesh.device_type
    else:
        owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "state_dict")
        wrappers = [owner for owner in owners if isinstance(owner, nn.parallel.DistributedDataParallel)]
        groups, device = [wrapper.process_group for wrapper in wrappers[:1]], state.device
    if not groups:
        return state

    def take_mean() -> Tensor:
        return state.copy_(mean_over(groups, state.to(device)))

    if any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint") for frame in frames
    ):
        return take_mean()
    deferred = state.as_subclass(_MeanWhenSaved)
    deferred.take_mean = take_mean
    return deferred


@torch.no_grad()
def shard_first_ranks_weights(whole: Tensor, sharded: Any, buffers: Iterable[Tensor]) -> None:
    """If each rank has just cut `sharded` from its own `whole`, cut it from the first rank's instead.

    The `buffers` become that rank's too. DDP does all this, and `fully_shard` none of it.
    """
    from torch.distributed.tensor import distribute_tensor

    mesh, placements, local = sharded.device_mesh, sharded.placements, sharded.to_local()
    was_cut = not (whole.is_meta or local.is_meta) and whole.shape == sharded.shape
    if was_cut:  # and not assigned from a checkpoint
        own = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).to_local()
        was_cut = torch.equal(own.to(local), local)
    groups = mesh.get_all_groups()
    if mean_over(groups, torch.tensor(float(was_cut), device=mesh.device_type)) < 1:
        return
    first = whole.detach().clone()
    for tensor in (first, *buffers):
        sent = tensor.to(mesh.device_type)
        for group in groups:
            dist.broadcast(sent, group=group, group_src=0)
        tensor.copy_(sent)
    local.copy_(distribute_tensor(first, mesh, placements, src_data_rank=None).to_local())
