import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fastatlas import AtlasAutoencoder, after_first_token, attach
from tests.layer.helpers import CHARTS, DIM, assert_near, formula, gradients, make, overlap_of, routing, rows
from tests.models.helpers import IDS, PADDING, Wrapping, containers, even_ids, gpt2, hidden, hook_count

modes = pytest.mark.parametrize("mode", ["observe", "replace"])


@routing
@pytest.mark.parametrize("training", [False, True])
def test_observe_tracks_and_changes_nothing(top_k, training):
    model, layer = gpt2(), make(top_k=top_k, track_overlap=True).train(training)
    batch = {"input_ids": IDS, "attention_mask": PADDING}
    with attach(model, "transformer.h.1", layer, mask=even_ids) as tracker:
        logits = model(**batch).logits
        model(IDS[:1])
    assert hook_count(model) == 0
    assert torch.equal(logits, model(**batch).logits)
    states = hidden(model, **batch)
    counted = torch.cat([states[PADDING.bool() & even_ids(IDS)], states[0, even_ids(IDS[0])]])
    assert_near(tracker.compute(), overlap_of(layer, counted))
    assert not layer.overlap.compute().any()


def test_observe_leaves_the_random_state_alone():
    model, layer = gpt2().train(), make(nn.Sequential(nn.Dropout(), nn.Linear(DIM, CHARTS)))
    torch.manual_seed(1)
    expected = model(IDS).logits
    torch.manual_seed(1)
    with attach(model, "transformer.h.0", layer):
        assert torch.equal(model(IDS).logits, expected)
    assert layer.gate.training


@routing
def test_replace_splices_with_gradients(top_k):
    model, layer = gpt2(), make(top_k=top_k)
    batch, counted = {"input_ids": IDS, "attention_mask": PADDING}, PADDING.bool() & even_ids(IDS)
    with attach(model, "transformer.h.1", layer, mode="replace", mask=even_ids):
        found = model(**batch).logits
    model.transformer.h[1].register_forward_hook(
        lambda module, inputs, x: torch.where(counted[..., None], formula(layer, x)[0].float(), x)
    )
    expected, embedding = model(**batch).logits, model.transformer.wpe.weight
    assert_near(found, expected)
    assert_near(*(gradients(logits.square().sum(), layer, embedding) for logits in (found, expected)))


@containers
def test_replace_keeps_the_outputs_form(wrap):
    model, layer, x = Wrapping(wrap), make(), rows(4)
    with attach(model, "inner", layer, mode="replace"):
        found = model(x)
    expected = model(x)
    assert type(found) is type(expected)
    if isinstance(found, torch.Tensor):
        assert torch.equal(found, layer(expected))
        return
    first = {tuple: 0, list: 1, dict: "hidden"}[type(found)]
    for key in found if isinstance(found, dict) else range(len(found)):
        wanted = layer(expected[key]) if key == first else expected[key]
        assert torch.equal(found[key], wanted) if isinstance(wanted, torch.Tensor) else found[key] == wanted


@pytest.mark.parametrize("narrow", ["model", "layer"])
def test_dtypes_may_differ_and_masked_tokens_stay_exact(narrow):
    model, counted = Wrapping(), PADDING.bool()
    layer, x = (make(), rows(3, 7).bfloat16()) if narrow == "model" else (make().bfloat16(), rows(3, 7))
    with attach(model, "inner", layer, mode="replace"):
        found = model(x, attention_mask=PADDING)
    assert found.dtype == x.dtype and torch.equal(found[~counted], 2 * x[~counted])
    assert torch.equal(found[counted], layer(2 * x[counted].to(layer.enc_weight)).to(x))


def test_generation_counts_each_token_once():
    model, layer, left = gpt2(), make(), PADDING.flip(1)
    options = {"attention_mask": left, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    with attach(model, "transformer.h.1", layer) as tracker:
        tokens = model.generate(IDS, **options)
    assert torch.equal(tokens, model.generate(IDS, **options))
    assert tracker.count == left.sum() + 2 * len(IDS)


@modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_call_with_its_own_mask(mode, reentrant):
    results = []
    for checkpointed in (False, True):
        model, layer = gpt2().train(), make(track_overlap=True)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with attach(model, "transformer.h.1.mlp", layer, mode=mode, mask=even_ids) as tracker:
            sum(model(ids, use_cache=False).logits.square().sum() for ids in (IDS, IDS - 1)).backward()
        tracker = tracker or layer.overlap
        results.append([tracker.total, tracker.count, model.transformer.wpe.weight.grad])
    assert_near(*results)


@modes
def test_it_reaches_a_model_that_is_already_compiled(mode):
    torch.compiler.reset()
    model, layer, x = Wrapping(lambda x: (x, 1)), make(), rows(3, 7)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x, attention_mask=PADDING)
    with attach(model, "inner", layer, mode=mode) as tracker:
        found = compiled(x, attention_mask=PADDING)
        assert tracker is None or tracker.count == PADDING.sum()
        assert_near(found[0], model(x, attention_mask=PADDING)[0])
    with torch.compiler.set_stance("fail_on_recompile"), attach(model, "inner", layer, mode=mode) as tracker:
        assert_near(compiled(x, attention_mask=PADDING)[0], found[0])
        assert tracker is None or tracker.count == PADDING.sum()
    assert torch.equal(compiled(x, attention_mask=PADDING)[0], 2 * x)


@modes
def test_hooks_go_after_an_exception(mode):
    model = gpt2()
    with (
        pytest.raises(ValueError, match=r"layer's width, \[..., 4\], got \[3, 7, 6\]"),
        attach(model, "transformer.h.1", AtlasAutoencoder(4, 2, 1), mode=mode),
    ):
        model(IDS)
    assert hook_count(model) == 0


def test_bad_input():
    model, layer = gpt2(), make()
    with pytest.raises(ValueError, match=r"nearest.*'transformer.h.2'"):
        attach(model, "transformer.h.22", layer)
    with pytest.raises(ValueError, match="mode must be one of"):
        attach(model, "transformer.h.1", layer, mode="splice")
    with pytest.raises(TypeError, match="layer must be an AtlasAutoencoder"):
        attach(model, "transformer.h.1", nn.Identity())
    with attach(model, "transformer.h.1", layer, mask=lambda ids: ids > 9):
        model(IDS)
        with pytest.raises(RuntimeError, match="call the model that was given"):
            model.transformer(IDS)


def test_a_container_is_refused():
    with pytest.raises(ValueError, match=r"container.*transformer\.h\.0"):
        attach(gpt2(), "transformer.h", make())


def test_a_tracker_from_inference_mode_can_be_reset():
    model = Wrapping()
    with torch.inference_mode(), attach(model, "inner", make()) as tracker:
        model(rows(4))
    tracker.reset()
    assert tracker.count == 0


def test_earlier_hooks_see_the_spliced_rows():
    model, layer, seen = gpt2(), make(), []
    clean = hidden(model, input_ids=IDS)  # which leaves transformers' own hooks on the blocks
    model.transformer.h[1].register_forward_hook(lambda module, inputs, output: seen.append(output))
    with attach(model, "transformer.h.1", layer, mode="replace"):
        assert torch.equal(hidden(model, input_ids=IDS), layer(clean))
    assert torch.equal(seen[0], layer(clean))


def test_nested_blocks_apply_in_order_and_may_end_in_any():
    model, first, second, x = Wrapping(), make(), make("linear", top_k=1), rows(4)
    blocks = [attach(model, "inner", layer, mode="replace") for layer in (first, second)]
    for block in blocks:
        block.__enter__()
    assert torch.equal(model(x), second(first(2 * x)))
    blocks[0].__exit__(None, None, None)
    assert torch.equal(model(x), second(2 * x))
    blocks[1].__exit__(None, None, None)
    assert torch.equal(model(x), 2 * x)


@modes
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_in_the_block_is_the_plain_model(mode, duplicate):
    model, layer = gpt2(), make(track_overlap=True)
    expected, attributes = model(IDS).logits, [set(vars(module)) for module in model.modules()]
    with attach(model, "transformer.h.1", layer, mode=mode) as tracker:
        twin = duplicate(model)
        assert torch.equal(twin(IDS).logits, expected)
    assert (tracker or layer.overlap).count == 0 and hook_count(twin) == 0
    for each in (model, twin):
        assert [set(vars(module)) for module in each.modules()] == attributes


@modes
def test_data_parallels_replicas_use_their_own_weights_and_masks(mode):
    """As `torch.nn.parallel.replicate` builds them, which needs GPUs."""
    model, layer, x = Wrapping(), make(), rows(3, 7)
    model.inner, together = nn.Linear(DIM, DIM), threading.Barrier(3)

    def run(i):
        replica = model._replicate_for_data_parallel()
        replica.inner = model.inner._replicate_for_data_parallel()
        replica.inner.weight, replica.inner.bias = (i + 1) * torch.eye(DIM), None
        replica.wrap = lambda rows: (together.wait(30), rows)[1]
        return replica(x[i : i + 1], attention_mask=PADDING[i : i + 1])

    with attach(model, "inner", layer, mode=mode) as tracker, ThreadPoolExecutor(3) as pool:
        found = torch.cat(list(pool.map(run, range(3))))
    plain = 2 * x * torch.arange(1, 4)[:, None, None]
    assert_near(found, plain if tracker else layer(plain, PADDING))
    assert tracker is None or tracker.count == PADDING.sum()


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, after_first_token])
def test_a_compiled_model_with_a_graph_break_on_the_way(mask):
    class Breaking(Wrapping):
        def forward(self, inputs_embeds, attention_mask=None):
            torch._dynamo.graph_break()
            return self.inner(inputs_embeds, attention_mask)

    torch.compiler.reset()
    model, layer, x = Breaking(), make(), rows(3, 7)
    model.inner = Breaking()
    model.inner.inner = Wrapping()
    with attach(model, "inner.inner.inner", layer, mode="replace", mask=mask):
        assert_near(torch.compile(model, backend="eager")(x, PADDING), model(x, PADDING))
