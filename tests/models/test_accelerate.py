"""Nothing of ours stays on a model that accelerate has wrapped, before a block or inside one."""

import copy
import pickle

import accelerate
import pytest
import torch
from torch import nn

from fastatlas import attach, collect
from tests.layer.helpers import DIM, make, rows


def network():
    return nn.Sequential(nn.Linear(DIM, DIM), nn.Linear(DIM, 1, bias=False))


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_model_that_is_prepared_inside_the_block(accelerator):
    model, x = network(), rows(8)
    for n_blocks in range(2):
        with attach(model, "0", make()) as tracker:
            (model if n_blocks else accelerator.prepare(model))(x)
        assert tracker.count == 8
    twin = copy.deepcopy(model)
    twin[1].weight.data.zero_()
    assert not twin(x).any() and model(x).all()
    plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert b"fastatlas" not in pickle.dumps(plain)
    assert plain.forward.__func__ is nn.Sequential.forward


def test_a_model_that_is_offloaded_inside_the_block():
    model, x = network(), rows(8)
    expected = model(x)
    with attach(model, "0", make()) as tracker:
        accelerate.cpu_offload(model, torch.device("cpu"))(x)
    assert tracker.count == 8
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert all(module.forward.__func__ is type(module).forward for module in model.modules())
    assert torch.equal(model(x), expected)


def test_stopping_early_offloads_the_enclosing_modules_weights():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.inner = nn.Parameter(torch.ones(DIM)), nn.Linear(DIM, DIM)

        def forward(self, x):
            return self.gain * self.inner(x)

    model = accelerate.cpu_offload(nn.Sequential(Scaled()), torch.device("cpu"))
    assert len(list(collect(model, "0.inner", [rows(4)] * 3))) == 3
    assert all(weight.is_meta for weight in model.parameters())
