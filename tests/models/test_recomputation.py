"""Activation checkpointing repeats a call as it was made, wherever `backward` is called."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastatlas import attach, record_losses
from tests.layer.helpers import DIM, assert_near, make, rows
from tests.models.helpers import PADDING

reentrant_or_not = pytest.mark.parametrize("reentrant", [False, True])


class Model(nn.Module):
    def __init__(self, places=(), reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(DIM, DIM)
        self.block = nn.Sequential(
            nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh()), nn.Linear(DIM, DIM), nn.Tanh()
        )
        self.places, self.reentrant = places, reentrant

    def checkpointed(self, place, function, *args):
        if place in self.places:
            return checkpoint(function, *args, use_reentrant=self.reentrant)
        return function(*args)

    def forward(self, x, attention_mask):
        def inner(x):
            return self.checkpointed("again", self.block, x.sin())

        return self.checkpointed("block", inner, self.first(x))

    def loss(self, padding=PADDING):
        return self.checkpointed("model", self, rows(3, 7).requires_grad_(), padding).square().sum()


def splice(model, layer, mode):
    return attach(model, "block.0.0", layer, mode=mode, edit=(lambda x: x + 1) if mode == "edit" else None)


def all_gradients(*modules):
    return [weight.grad for module in modules for weight in module.parameters() if weight.grad is not None]


@reentrant_or_not
@pytest.mark.parametrize("mode", ["replace", "edit"])
@pytest.mark.parametrize("places", [("block",), ("model",), ("model", "block", "again")], ids="+".join)
@pytest.mark.parametrize("backward", ["inside", "after", "inside another block"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_the_gradients_are_those_without_checkpointing(reentrant, mode, places, backward):
    results = []
    for model in (Model(), Model(places, reentrant)):
        layer = make()
        with splice(model, layer, mode):
            loss = model.loss() + model.loss(PADDING.flip(0))
            if backward == "inside":
                loss.backward()
        if backward != "inside":
            with splice(model, make("linear"), "edit") if backward != "after" else contextlib.nullcontext():
                loss.backward()
        assert not any("forward" in vars(module) for module in model.modules())
        results.append(all_gradients(model, layer))
    assert_near(*results)


@reentrant_or_not
def test_a_block_inside_the_checkpoint_acts_once(reentrant):
    model, layer, x = Model(), make(), rows(3, 7).requires_grad_()

    def run(x):
        with splice(model, layer, "edit"):
            return model(x, PADDING)

    run(x).sum().backward()
    expected, x.grad = x.grad, None
    checkpoint(run, x, use_reentrant=reentrant).sum().backward()
    assert_near(x.grad, expected)


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_module_inside_the_checkpoint(in_place):
    torch.compiler.reset()
    results = []
    for model in (Model(), Model(("again",), reentrant=True)):
        name = "block.0.0"
        if model.places and in_place:
            model.block.compile(backend="aot_eager")
        elif model.places:
            model.block, name = torch.compile(model.block, backend="aot_eager"), "block._orig_mod.0.0"
        with attach(model, name, layer := make(), mode="replace"):
            loss = model.loss()
        loss.backward()
        results.append(all_gradients(model, layer))
    assert_near(*results)


def test_recorded_losses_may_be_backpropagated_after_their_block():
    results = []
    for model in (Model(), Model(("block",))):
        model.block.insert(1, make(track_overlap=True))
        with record_losses(model) as record:
            loss = model.loss()
        (loss + record.total).backward()
        assert model.block[1].overlap.compute().trace() == pytest.approx(1)
        results.append([*all_gradients(model), record.total, model.block[1].overlap.count])
    assert_near(*results)


@reentrant_or_not
def test_the_graph_keeps_the_layer_only_as_long_as_it_lives(reentrant):
    model, layer = Model(("block",), reentrant), make()
    with splice(model, layer, "replace"):
        loss = model.loss()
    alive = weakref.ref(layer)
    del layer, loss
    gc.collect()
    assert alive() is None
