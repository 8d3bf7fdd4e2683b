"""What must hold of `train` under torchrun, at any world size. The program starts no process group."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.training.helpers import Crash, blank, circle, crash_at, quick, same

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
X = circle(1001)


def everyones(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    return values


def the_same_rows_are_shared_out():
    layer, seen, logs = blank(), [], []
    layer.register_forward_pre_hook(lambda layer, inputs: seen.extend(inputs[:1] if layer.training else ()))
    result = quick(layer, X, on_log=logs.append, validation=X[:99])
    rows = torch.cat(everyones(torch.cat(seen)))
    assert torch.equal(rows[:, 0].sort().values, X[:, 0].sort().values) and result.rows == len(X)
    assert all(same(layer, other) for other in everyones(layer.from_pretrained(saved(layer))))
    assert everyones(result) == [result] * SIZE and logs == (list(result.history) if RANK == 0 else [])
    error = (layer.eval()(X[:99]).detach() - X[:99]).square().sum(1).mean()
    assert result.history[-1]["validation_reconstruction"] == pytest.approx(float(error), rel=1e-4)


def saved(layer):
    layer.save_pretrained(folder := Path(sys.argv[1], f"layer-{RANK}"))
    return folder


def uneven_batches_give_the_step_of_one_process():
    x, layer = X[:200].double(), blank(dtype=torch.float64)
    layer.initialize(x)
    for weight in layer.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    alone, options = copy.deepcopy(layer), {"steps": 5, "batch_size": 200, "revive_every": 0}
    quick(alone, x, distributed=False, **options)
    for cuts in ([170, 190], [200, 200]):  # and some ranks with no rows at all
        quick(together := copy.deepcopy(layer), [x.tensor_split(cuts[: SIZE - 1])[RANK]], **options)
        torch.testing.assert_close(dict(together.named_parameters()), dict(alone.named_parameters()))
        torch.testing.assert_close(together.overlap.compute(), alone.overlap.compute())


def uneven_data_resumes():
    sizes = [800, 330, 550][:SIZE]
    own = circle(sizes[RANK], seed=RANK)
    for name, data in {"stream": lambda: iter(own.split(70)), "rows": lambda: own}.items():
        expected = quick(unbroken := blank(), data(), log_every=10)
        assert expected.rows == sum(sizes) and expected.history[-1]["step"] == expected.steps
        options = {"checkpoint_dir": Path(sys.argv[1], name), "checkpoint_every": 3, "log_every": 10}
        for step in (10, 20):
            with pytest.raises(Crash if RANK == 0 else RuntimeError):
                quick(blank(), data(), on_log=crash_at(step), **options)
        result = quick(layer := blank(), data(), **options)
        assert same(layer, unbroken) and result.history == expected.history and result.resumed_from == 18
    with pytest.raises(ValueError, match=f"world size = {SIZE}, got 1"):
        quick(blank(), own, distributed=False, **options)


def one_ranks_bad_rows_stop_all():
    for data in ([X, X * (torch.nan if RANK == 1 else 1)], X[:, : 4 if RANK == 1 else 5]):
        with pytest.raises(ValueError if RANK == 1 else RuntimeError, match="data must"):
            quick(blank(), data)


def unequal_arguments_are_named():
    own_folder = Path(sys.argv[1], f"own-{RANK}")
    for name, form, options in [
        ("seed", {}, {"seed": RANK}),
        ("batch_size", {}, {"batch_size": 32 + RANK}),
        ("log_every", {}, {"log_every": 5 + RANK}),
        ("validation", {}, {"validation": None if RANK else X}),
        ("checkpoint_dir", {}, {"checkpoint_dir": own_folder}),
        ("the layer's top_k", {"top_k": 2 + RANK}, {}),
        ("the layer's track_overlap", {"track_overlap": RANK == 0}, {}),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must be the same on every rank"):
            quick(layer := blank(**form), X, **options)
        assert same(layer, blank(**form))
    with pytest.raises(ValueError if RANK == 1 else RuntimeError, match="steps must be at least 1"):
        quick(blank(), X, steps=0 if RANK == 1 else 5)
    layer = blank()
    if RANK == 1:
        layer.initialize(X)
    with pytest.raises(ValueError, match="its own weights on rank 1"):
        quick(layer, X)


def one_ranks_drift_is_fitted_and_resumes():
    own = torch.cat([circle(500, seed=RANK), circle(300, seed=9) + 4 * (RANK == 1)])
    expected = quick(unbroken := blank(), iter(own.split(70)), log_every=5)
    assert expected.history[-1]["unexplained_variance"] < 0.02 and expected.rows > SIZE * len(own)
    assert all(same(unbroken, other) for other in everyones(unbroken))
    options = {"checkpoint_dir": Path(sys.argv[1], "drift"), "checkpoint_every": 3, "log_every": 5}
    with pytest.raises(Crash if RANK == 0 else RuntimeError):
        quick(layer := blank(), iter(own.split(70)), on_log=crash_at(20), **options)
    quick(layer, iter(own.split(70)), **options)
    assert same(layer, unbroken)


if __name__ == "__main__":
    the_same_rows_are_shared_out()
    uneven_batches_give_the_step_of_one_process()
    uneven_data_resumes()
    one_ranks_bad_rows_stop_all()
    unequal_arguments_are_named()
    one_ranks_drift_is_fitted_and_resumes()
    print("passed")
