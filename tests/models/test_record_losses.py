import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastatlas import after_first_token, atlas_loss, attach, record_losses
from tests.layer.helpers import DIM, assert_near, gradients, loss_of, make, overlap_of, routing, rows
from tests.models.helpers import IDS, PADDING, gpt2, hidden


def stack(top_k=None):
    """The first layer runs twice, and its output is changed in place."""
    first = make(top_k=top_k)
    return nn.Sequential(first, nn.ReLU(inplace=True), make("linear", top_k=top_k), first)


def by_hand(model, x):
    second = model[0](x).relu()
    return loss_of(model[0], x) + loss_of(model[2], second) + loss_of(model[0], model[2](second))


@routing
@pytest.mark.parametrize("how", ["eager", "checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_it_gives_the_losses_and_their_gradients(top_k, how):
    torch.compiler.reset()
    model = stack(top_k)
    run = {
        "eager": model,
        "checkpointed": lambda x: checkpoint(model, x, use_reentrant=False),
        "compiled": torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else None,
    }[how]
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        x = rows(9, seed=seed)
        with torch.compiler.set_stance(stance), record_losses(model, entropy_weight=0.3) as record:
            y = run(x)
            found = gradients(y.sum() + record.total, model)
        assert list(record.layers) == ["0", "2"]
        assert_near([y, record.total], [model(x), by_hand(model, x)])
        assert_near(found, gradients(model(x).sum() + by_hand(model, x), model))


def test_a_mask_reaches_layers_that_the_model_calls_without_one():
    layer, x, counted = make(track_overlap=True), rows(3, 7), PADDING.bool()
    x[~counted] = torch.nan
    with record_losses(nn.Sequential(layer), chart_weight=0.5, mask=PADDING) as record:
        layer(x)
    assert_near(layer.overlap.compute(), overlap_of(layer, x[counted]))
    expected = atlas_loss(x[counted], layer(x[counted], return_details=True), chart_weight=0.5)
    assert_near(record.layers["0"], expected)


def test_an_attached_layer():
    model, layer = gpt2(), make()
    with attach(model, "transformer.h.1", layer, mode="replace"), record_losses(layer) as record:
        model(IDS)
    assert_near(record.total, loss_of(layer, hidden(model, input_ids=IDS), entropy_weight=0))


def test_a_loss_that_cannot_train_is_refused():
    model = stack()
    with record_losses(model) as record:
        checkpoint(model, rows(4).requires_grad_(), use_reentrant=True)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            _ = record.total
        with torch.no_grad():
            assert record.total > 0


def test_a_step_is_freed_without_the_garbage_collector():
    model = stack()
    gc.disable()
    try:
        with record_losses(model) as record:
            model(rows(4))
        loss = weakref.ref(record.layers["2"].total)
        del record
        assert loss() is None
    finally:
        gc.enable()


def test_bad_use():
    model = stack()
    with pytest.raises(ValueError, match="must hold an AtlasAutoencoder"), record_losses(nn.Linear(DIM, 1)):
        pass
    with pytest.raises(RuntimeError, match="already recording"), record_losses(model), record_losses(model):
        pass
    with record_losses(model) as record:
        pass
    model(rows(3))
    with pytest.raises(RuntimeError, match="No atlas layer has run"):
        _ = record.total


def test_the_model_may_add_to_the_layers_input_in_place():
    layer, x = make(), rows(9)
    expected = gradients(loss_of(layer, x, entropy_weight=0), layer)
    with record_losses(layer) as record:
        x += layer(x)
    assert_near(gradients(record.total, layer), expected)


def test_a_copy_made_inside_the_block_does_not_record():
    layer = make()
    with record_losses(layer) as record:
        layer(rows(9))
        twin = copy.deepcopy(layer)
    with record_losses(twin) as again:
        twin(rows(9))
    assert again.total == record.total


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Tanh(), make(track_overlap=True))

    def forward(self, inputs_embeds, attention_mask=None):
        return self.blocks(inputs_embeds)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "mask", [None, after_first_token, lambda x, _: x[..., 0] > 0], ids=["none", "first", "own"]
)
def test_it_follows_the_models_masks(mask, compiled):
    torch.compiler.reset()
    model, x = Padded(), rows(3, 7)
    layer, counted = model.blocks[1], PADDING.bool()
    if mask is not None:
        counted = counted & mask(x, PADDING)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    for stance in ("default", "fail_on_recompile"):
        layer.overlap.reset()
        with torch.compiler.set_stance(stance), record_losses(model, mask=mask) as record:
            run(x, PADDING)
        assert_near(layer.overlap.compute(), overlap_of(layer, x.tanh()[counted]))
        assert_near(record.total, loss_of(layer, x.tanh()[counted], entropy_weight=0))


def test_a_mask_reaches_an_attached_layer():
    model, layer = gpt2(), make()
    with (
        attach(model, "transformer.h.1", layer, mode="replace"),
        record_losses(layer, mask=PADDING) as record,
    ):
        model(IDS)
    assert_near(record.total, loss_of(layer, hidden(model, input_ids=IDS)[PADDING.bool()], entropy_weight=0))
