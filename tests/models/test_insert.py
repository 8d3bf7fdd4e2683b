import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from torch import nn

from fastatlas import AtlasAutoencoder, attach, collect, insert, record_losses, remove_inserted
from tests.layer.helpers import DIM, assert_near, gradients, loss_of, make, overlap_of, rows
from tests.models.helpers import IDS, PADDING, Wrapping, containers, even_ids, gpt2, hidden

NAME = "transformer.h.1"
BATCH = {"input_ids": IDS, "attention_mask": PADDING}


def with_atlas(name=NAME, share=0.5, model=None, **options):
    model = gpt2() if model is None else model
    inserted = insert(model, name, make(**options))
    inserted.share.data.fill_(share)
    return model, inserted


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_new_blend_changes_neither_the_output_nor_the_keys():
    model = gpt2()
    before, keys = model(**BATCH).logits, list(model.state_dict())
    inserted = insert(model, NAME, make())
    after = model(**BATCH).logits
    assert torch.equal(after, before)
    assert [key for key in model.state_dict() if not key.startswith(f"{NAME}.inserted_atlas.")] == keys
    after.sum().backward()
    assert inserted.share.grad != 0
    assert not inserted.layer.training


@containers
@pytest.mark.parametrize("mode", ["blend", "replace"])
def test_the_formula_and_its_gradients(wrap, mode):
    model, layer, x = Wrapping(wrap), make(), rows(3, 7) / 2
    x[1, 1] *= 1000  # a huge row
    counted = PADDING.bool().index_put((torch.tensor(1), torch.tensor(1)), torch.tensor(False))
    x[~PADDING.bool()] = torch.nan
    inserted = insert(model, "inner", layer, mode=mode)
    if mode == "blend":
        inserted.share.data.fill_(0.25)
    leaves = torch.utils._pytree.tree_leaves(model(x, PADDING))
    found = next(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    h = 2 * x[counted]
    expected = h + inserted.share * (layer(h) - h)
    assert_near(found[counted], expected)
    assert_near(gradients(found[counted].sum(), model), gradients(expected.sum(), model))
    torch.testing.assert_close(found[~counted], 2 * x[~counted], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_agrees_with_attach(cache):
    model, layer = gpt2(), make(track_overlap=True)
    prompts = {"input_ids": IDS, "attention_mask": PADDING.flip(1)}
    options = {"max_new_tokens": 3, "pad_token_id": 0, "cache_implementation": cache}
    plain = model.generate(**prompts, **options)
    with attach(model, NAME, layer, mode="replace"):
        expected = model.generate(**prompts, **options)
    insert(model, NAME, layer, mode="replace").train()
    layer.overlap.reset()
    assert torch.equal(model.generate(**prompts, **options), expected)
    assert not torch.equal(plain, expected)
    assert layer.overlap.count == PADDING.sum() + 2 * len(IDS)


def test_any_thread_and_any_part_of_the_model_run_it():
    model, _ = with_atlas()
    expected, found = model.transformer(**BATCH)[0], []
    thread = threading.Thread(target=lambda: found.append(model.transformer.forward(**BATCH)[0]))
    thread.start()
    thread.join()
    assert torch.equal(found[0], expected)
    assert torch.equal(copy.deepcopy(model.transformer)(**BATCH)[0], expected)
    assert not torch.equal(gpt2().transformer(**BATCH)[0], expected)


@pytest.mark.parametrize(
    ("duplicate", "parametrized"), [(copy.deepcopy, False), (copy.deepcopy, True), (pickled, False)]
)
def test_a_copy_has_an_atlas_of_its_own(duplicate, parametrized):
    name = f"{NAME}.mlp.c_proj"
    model = gpt2()
    if parametrized:
        nn.utils.parametrizations.weight_norm(model.get_submodule(name))
    plain = model(**BATCH).logits
    with_atlas(name, model=model)
    expected = model(**BATCH).logits
    with attach(model, name, make(), mode="replace"):  # which no copy keeps
        twin = duplicate(model)
    twin = duplicate(twin)
    assert torch.equal(twin(**BATCH).logits, expected)
    twin.get_submodule(name).inserted_atlas.share.data.zero_()
    assert torch.equal(twin(**BATCH).logits, plain)
    assert torch.equal(model(**BATCH).logits, expected)


def test_removing_it_leaves_nothing_behind():
    model, inserted = with_atlas()
    assert remove_inserted(model) == {NAME: inserted}
    for ours, plain in zip(model.modules(), gpt2().modules(), strict=True):
        assert vars(ours).keys() == vars(plain).keys()


def test_the_model_is_freed():
    model = weakref.ref(with_atlas()[0])
    gc.collect()
    assert model() is None


class InTurn(nn.Module):
    def __init__(self, *modules):
        super().__init__()
        for index, module in enumerate(modules):
            self.add_module(str(index), module)

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


@pytest.mark.parametrize("kind", ["sequential", "shared last module", "own loop"])
def test_a_module_that_runs_all_its_children_runs_it_once(kind):
    tanh, layer, x = nn.Tanh(), make(), rows(9)
    first = tanh if kind == "shared last module" else nn.Identity()
    block = (InTurn if kind == "own loop" else nn.Sequential)(nn.Linear(DIM, DIM), tanh)
    model = nn.Sequential(first, block)
    expected = layer(model(x))
    insert(model, "1", layer, mode="replace")
    assert_near(model(x), expected)
    assert kind != "sequential" or block[-1] is tanh


def test_a_float32_layer_in_a_bfloat16_model():
    model, layer, x = Wrapping().bfloat16(), make(), rows(3, 7).bfloat16() / 2
    inserted = insert(model, "inner", layer)
    inserted.share.data.fill_(0.5)
    found, h = model(x), 2 * x.float()
    assert torch.equal(found, (h + 0.5 * (layer(h) - h)).bfloat16())
    found.sum().backward()
    assert {weight.grad.dtype for weight in inserted.parameters()} == {torch.float32}


def test_a_convolutional_map():
    model, layer, x = nn.Sequential(nn.Conv2d(3, DIM, 1), nn.Tanh()), make(), torch.randn(2, 3, DIM, DIM)
    expected = layer(model(x).movedim(1, -1)).movedim(-1, 1)
    with pytest.raises(ValueError, match="channel_dim=1"):
        insert(model, "0", layer)
    insert(model, "1", layer, mode="replace")
    with pytest.raises(ValueError, match="channel_dim=1"):
        model(x)
    remove_inserted(model)
    insert(model, "1", layer, mode="replace", channel_dim=1)
    assert_near(pickled(model)(x), expected)


def test_unknown_padding_is_refused_with_a_cure():
    model, x, additive = Wrapping(), rows(3, 7) / 2, torch.zeros(3, 1, 7, 7)
    inserted = insert(model, "inner", make(), mode="replace")
    with pytest.raises(ValueError, match="skip_padding=False"):
        model(x, additive)
    inserted.skip_padding = False
    assert_near(model(x, additive), inserted.layer(2 * x))


def test_blocks_see_the_output_with_the_atlas():
    model, _ = with_atlas()
    assert_near(*collect(model, NAME, [BATCH]), hidden(model, **BATCH)[PADDING.bool()])


def training_step(model):
    torch.manual_seed(0)
    with record_losses(model) as record:
        loss = model(**BATCH, use_cache=False).logits.square().mean() + 0.01 * record.relative
    return gradients(loss, model)


@pytest.mark.parametrize("name", [NAME, f"{NAME}.mlp"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(name, reentrant):
    results = []
    for is_checkpointed in (False, True):
        model, inserted = with_atlas(name, track_overlap=True)
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.train()(**BATCH, use_cache=False).logits.square().mean().backward()
        results.append([*(weight.grad for weight in model.parameters()), inserted.layer.overlap.compute()])
        if not reentrant:
            results[-1] += training_step(model)
    assert_near(*results)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "whole, checkpointed", "compile()", "wrapped block"])
def test_compiled(how):
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True}
    model, _ = with_atlas(f"{NAME}.mlp")
    for module in model.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0

    def step(run):
        return gradients(run(**BATCH, use_cache=False).logits.square().mean(), model)

    expected, run = step(model), model
    if how != "whole":
        model.gradient_checkpointing_enable()
    if how == "compile()":
        model.transformer.h[1].compile(**options)
    elif how == "wrapped block":
        model.transformer.h[1].mlp = torch.compile(model.transformer.h[1].mlp, **options)
    else:
        run = torch.compile(model, **options)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(run), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_it_reaches_a_model_that_was_compiled_before():
    torch.compiler.reset()
    model, layer, x = nn.Sequential(nn.Linear(DIM, DIM)), make(), rows(5)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    expected = layer(compiled(x))
    insert(model, "0", layer, mode="replace")
    assert_near(compiled(x), expected)


@pytest.mark.parametrize("mask", [None, even_ids])
def test_record_losses_leaves_out_the_padding_and_what_the_mask_does(mask):
    model, inserted = with_atlas(share=0.0, track_overlap=True)
    counted = PADDING.bool() & (True if mask is None else mask(IDS))
    h = hidden(model, **BATCH)[counted]
    inserted.train()
    with record_losses(model, mask=mask) as record:
        model(**BATCH)
    assert_near(inserted.layer.overlap.compute(), overlap_of(inserted.layer, h))
    assert_near(record.total, loss_of(inserted.layer, h, entropy_weight=0))


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_the_relative_loss_does_not_depend_on_the_size_of_the_rows(size):
    def relative(x, initialize=True):
        layer = AtlasAutoencoder(DIM, 5, 2, decoder_activation="identity")
        if initialize:
            layer.initialize(x)
        with record_losses(layer) as record:
            layer(x)
        variance = x.double().var(0, correction=0).sum()
        assert record.relative.item() == pytest.approx(record.total.item() / variance.item(), rel=1e-4)
        return record.relative.item()

    assert relative(size * rows(200)) == pytest.approx(relative(rows(200)), rel=1e-3)
    relative(size * rows(200), initialize=False)


def test_bad_arguments_change_nothing():
    model = nn.ModuleDict({"a": nn.Linear(2, DIM), "b": nn.Linear(2, 3), "c": nn.MultiheadAttention(DIM, 1)})
    insert(model, "a", make())
    keys = list(model.state_dict())
    for name, layer, options, message in [
        ("a", make(), {}, "already has"),
        ("b", make(), {}, "width"),
        ("", make(), {}, "container"),
        ("d", make(), {}, "nearest"),
        ("c.out_proj", make(), {}, "without calling"),
        ("a.inserted_atlas.layer", make(), {}, "own modules"),
        ("c", make(), {"mode": "observe"}, "mode"),
        ("c", make(), {"channel_dim": 1.0}, "channel_dim"),
        ("c", nn.Identity(), {}, "AtlasAutoencoder"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            insert(model, name, layer, **options)
    assert list(model.state_dict()) == keys
