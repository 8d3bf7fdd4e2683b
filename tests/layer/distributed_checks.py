"""Run by each of two ranks: `python -m tests.layer.distributed_checks RANK FOLDER`.

Every check runs dense and routed. What failed is left in FOLDER for test_distributed.py to report.
"""

import datetime
import io
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastatlas import AtlasAutoencoder, OverlapTracker, collect, record_losses
from tests.layer.helpers import DIM, assert_near, formula, loss_of, make, overlap_of, ring, rows, unexplained

BATCHES = [rows(24, seed=seed) for seed in range(3)]


def mine(x):
    return x[:5] if dist.get_rank() == 0 else x[5:]


def build(top_k, track_overlap=True, **options):
    layer = make(top_k=top_k, track_overlap=track_overlap, **options)
    return nn.Sequential(nn.Linear(DIM, DIM), layer, nn.Linear(DIM, 1))


def shard(model, **options):
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def backward(model, x, weight=1.0):
    with record_losses(model, entropy_weight=0.1) as record:
        (weight * (model(x).float().square().mean() + record.total)).backward()


def train_beside_one_process(parallel, layer, single):
    optimizers = [torch.optim.SGD(model.parameters(), 1e-3) for model in (parallel, single)]
    for x in BATCHES:
        backward(parallel, mine(x), weight=2 * len(mine(x)) / len(x))
        backward(single, x)
        found = [p.grad.full_tensor() if hasattr(p, "to_local") else p.grad for p in parallel.parameters()]
        assert_near(found, [p.grad for p in single.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    local = layer.overlap.compute()
    assert_near(layer.overlap.compute(sync=True), single[1].overlap.compute())
    assert torch.equal(layer.overlap.compute(), local)
    assert not torch.allclose(local, single[1].overlap.compute())


def ddp_matches_one_process(top_k, folder):
    model = build(top_k)
    if dist.get_rank() == 1:  # DDP must hand over the frame too
        model[1].reset_parameters()
    train_beside_one_process(DistributedDataParallel(model), model[1], build(top_k))


def fsdp_matches_one_process(top_k, folder):
    model = shard(build(top_k))
    train_beside_one_process(model, model[1], build(top_k))


def curved_charts_match_one_process(top_k, folder):
    for wrap in (DistributedDataParallel, shard):
        model = build(top_k, hidden_dim=3)
        train_beside_one_process(wrap(model), model[1], build(top_k, hidden_dim=3))


def ddp_takes_two_forward_passes_and_an_empty_batch(top_k, folder):
    parallel, single = DistributedDataParallel(build(top_k)), build(top_k)
    first, second = BATCHES[:2]
    batches = (first, second) if dist.get_rank() == 0 else (first[:0], second[:0])
    sum(2 * parallel(x).sum() for x in batches).backward()
    (single(first).sum() + single(second).sum()).backward()
    assert_near([p.grad for p in parallel.parameters()], [p.grad for p in single.parameters()])


class Traffic(TorchDispatchMode):
    """Lists the collectives as they are issued. A profiler sees them end, which races with its own end."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace:
            self.calls.append((op.name(), [t.shape for t in tree_leaves(args) if torch.is_tensor(t)]))
        return op(*args, **(kwargs or {}))


def tracking_adds_no_communication(top_k, folder):
    for wrap in (DistributedDataParallel, shard):
        seen = []
        for track_overlap in (False, True):
            model = wrap(build(top_k, track_overlap))
            with Traffic() as traffic:
                backward(model, mine(BATCHES[0]))
            seen.append(traffic.calls)
        assert seen[0] and seen[0] == seen[1]


def fsdp_mixed_precision_keeps_the_overlap_precise(top_k, folder):
    model = shard(build(top_k), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    backward(model, mine(BATCHES[0]))
    single = build(top_k).bfloat16()
    assert_near(model[1].overlap.compute(sync=True), overlap_of(single[1], single[0](BATCHES[0].bfloat16())))
    assert model[1].shift.dtype == torch.float32


def fsdp_materialises_a_meta_model(top_k, folder):
    with torch.device("meta"):
        model = build(top_k, placed=False, decoder_activation="identity")
    shard(model).to_empty(device="cpu")
    for module in model:
        module.reset_parameters()
    backward(model, mine(BATCHES[0]))
    assert all(p.grad.full_tensor().isfinite().all() for p in model.parameters())
    assert model[1].overlap.compute(sync=True).trace().item() == pytest.approx(1)


def a_sharded_layer_is_saved_and_resumed(top_k, folder):
    model, single = shard(build(top_k)), build(top_k)
    backward(model, BATCHES[0])
    backward(single, BATCHES[0])
    with pytest.raises(ValueError, match=r"sharded.*state_dict"):
        model[1].save_pretrained(folder)
    gathered = states.get_model_state_dict(model[1], options=states.StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        model[1].save_pretrained(folder, state_dict=gathered)
    dist.barrier()
    torch.testing.assert_close(AtlasAutoencoder.from_pretrained(folder).state_dict(), single[1].state_dict())

    dcp.save(states.get_model_state_dict(model), checkpoint_id=folder / "run")
    resumed = DistributedDataParallel(build(top_k, placed=False))
    state = states.get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id=folder / "run")
    states.set_model_state_dict(resumed, state)
    torch.testing.assert_close(resumed.module.state_dict(), single.state_dict())


def a_distributed_checkpoint_keeps_every_ranks_overlap(top_k, folder):
    for wrap, take in (
        (shard, states.get_model_state_dict),
        (shard, nn.Module.state_dict),
        (
            DistributedDataParallel,
            lambda model: {name.removeprefix("module."): t for name, t in model.state_dict().items()},
        ),
        (DistributedDataParallel, states.get_model_state_dict),
    ):
        models, single = [build(top_k), build(top_k)], build(top_k)
        saved, resumed = map(wrap, models)
        backward(saved, mine(BATCHES[0]))
        dcp.save(take(saved), checkpoint_id=folder)
        state = states.get_model_state_dict(resumed)
        dcp.load(state, checkpoint_id=folder)
        states.set_model_state_dict(resumed, state)
        backward(resumed, mine(BATCHES[1]))
        for x in BATCHES[:2]:
            backward(single, x)
        assert_near(models[1][1].overlap.compute(sync=True), single[1].overlap.compute())


def one_rank_alone_may_initialize_and_save(top_k, folder):
    model, single = build(top_k), build(top_k)
    parallel = DistributedDataParallel(model)
    backward(parallel, mine(BATCHES[0]))
    backward(single, BATCHES[0])
    model[1].overlap.sync()
    sharded = shard(build(top_k))
    if dist.get_rank() == 0:
        make(top_k=top_k)
        assert "1.overlap._extra_state" in sharded.state_dict()
        torch.save(parallel.state_dict(), file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), parallel.state_dict())
        model[1].save_pretrained(folder)
        assert_near(AtlasAutoencoder.from_pretrained(folder).overlap.compute(), single[1].overlap.compute())


def sharding_gives_all_ranks_the_first_ones_atlas(top_k, folder):
    for gate in ("distance", "linear"):
        models = [build(top_k, gate=gate) for _ in range(2)]
        models[0][1].initialize(rows(100, seed=dist.get_rank()) * (1 + dist.get_rank()))
        models[1][1].initialize(rows(100, seed=0))
        assert_near(shard(models[0])(BATCHES[0]), models[1](BATCHES[0]))


def raw_shards_are_refused(top_k, folder):
    model, x = shard(build(top_k)), BATCHES[0]
    for call in (model[1].encode, model[1].initialize):
        with pytest.raises(TypeError, match="weight must be a plain tensor, got a DTensor"):
            call(x)
    with pytest.raises(TypeError, match="x must be a plain tensor, got a DTensor"):
        make(top_k=top_k)(distribute_tensor(x, model[0].weight.device_mesh, [Shard(0)]))


def collect_leaves_a_sharded_model_trainable(top_k, folder):
    model, single = shard(build(top_k)), build(top_k)
    assert_near(*collect(model, "1", BATCHES[:1]), formula(single[1], single[0](BATCHES[0]))[0])
    train_beside_one_process(model, model[1], single)


def assert_one_layer(layer):
    for tensor in (*layer.parameters(), *layer.buffers()):
        both = [torch.empty_like(tensor) for _ in range(2)]
        dist.all_gather(both, tensor.detach())
        assert torch.equal(*both)


def ranks_initialize_and_revive_one_layer(top_k, folder):
    torch.manual_seed(0)
    whole, rank = ring(2000), dist.get_rank()
    layer, alone = (AtlasAutoencoder(3, 24, 1, top_k=top_k) for _ in range(2))
    parallel = DistributedDataParallel(layer)
    for each in (layer, alone):
        each.initialize(whole)
    torch.testing.assert_close(layer.state_dict(), alone.state_dict(), rtol=0, atol=0)

    layer.initialize(whole[:900] if rank else whole[900:], seed=rank)
    assert_one_layer(layer)
    with torch.no_grad():
        assert unexplained(layer(whole), whole) < 0.01
    assert layer.revive(whole[:900] if rank else whole[900:]) == 0  # each rank's charts live on the other
    assert layer.revive(whole[:500] if rank else whole[500:900], seed=rank) > 5
    assert_one_layer(layer)
    loss_of(parallel, whole[:50]).backward()


def a_chart_that_one_rank_trains_is_alive(top_k, folder):
    torch.manual_seed(0)
    whole, layer = ring(2000), AtlasAutoencoder(3, 24, 1, top_k=top_k)
    layer.initialize(whole)
    parallel = DistributedDataParallel(layer)
    for _ in range(3):
        loss_of(parallel, whole.chunk(2)[dist.get_rank()]).backward()
    assert layer.revive(whole[:500]) == 0


def a_rank_that_calls_alone_is_refused(top_k, folder):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    layer = make(top_k=top_k)
    parallel, before = DistributedDataParallel(layer, process_group=group), make(top_k=top_k).state_dict()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"on every rank together.*Rank 0 called it alone"):
            (layer.revive if top_k else layer.initialize)(rows(100))
    dist.barrier()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    layer.initialize(rows(100, seed=dist.get_rank()))
    assert_one_layer(parallel)


def gathered_weights_are_not_initialised(top_k, folder):
    model = shard(build(top_k))
    model[1].unshard()
    with pytest.raises(TypeError, match="before sharding"):
        model[1].initialize(rows(100))


def sync_stays_in_its_group(top_k, folder):
    group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    tracker = OverlapTracker(1)
    tracker.update(torch.tensor([[float(dist.get_rank())]]))
    assert tracker.compute(sync=True, group=group) == dist.get_rank()
    assert tracker.compute(sync=True) == 0.5


CHECKS = [
    ddp_matches_one_process,
    fsdp_matches_one_process,
    curved_charts_match_one_process,
    ddp_takes_two_forward_passes_and_an_empty_batch,
    tracking_adds_no_communication,
    fsdp_mixed_precision_keeps_the_overlap_precise,
    fsdp_materialises_a_meta_model,
    a_sharded_layer_is_saved_and_resumed,
    a_distributed_checkpoint_keeps_every_ranks_overlap,
    one_rank_alone_may_initialize_and_save,
    sharding_gives_all_ranks_the_first_ones_atlas,
    raw_shards_are_refused,
    collect_leaves_a_sharded_model_trainable,
    ranks_initialize_and_revive_one_layer,
    a_chart_that_one_rank_trains_is_alive,
    a_rank_that_calls_alone_is_refused,
    gathered_weights_are_not_initialised,
    sync_stays_in_its_group,
]


def main(rank, folder):
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    failures = {}
    for check in CHECKS:
        failures[check.__name__] = ""
        for top_k in (None, 2):
            try:
                check(top_k, folder / f"{check.__name__}-{top_k}")
            except (Exception, pytest.fail.Exception):
                failures[check.__name__] += f"rank {rank}, top_k={top_k}: {traceback.format_exc()}"
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
