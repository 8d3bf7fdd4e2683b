import pytest
import torch

from fastatlas import after_first_token, attach
from tests.layer.helpers import DIM, assert_near, make, rows
from tests.models.helpers import IDS, PADDING, Wrapping, containers, even_ids, gpt2, hidden, hook_count

MODULE = "transformer.h.1"


def steering(layer, step):
    return lambda x: layer.steer(x, 2, layer.encode(x, 2) + step)


def test_the_edit_gets_the_counted_rows_and_passes_gradients():
    model, layer, seen = gpt2(), make(), []
    batch, counted = {"input_ids": IDS, "attention_mask": PADDING}, PADDING.bool() & even_ids(IDS)
    move = steering(layer, 1.0)
    with attach(model, MODULE, layer, mode="edit", edit=lambda x: seen.append(x) or move(x), mask=even_ids):
        found = model(**batch).logits
    assert hook_count(model) == 0 and torch.equal(seen[0], hidden(model, **batch)[counted])
    model.transformer.h[1].register_forward_hook(lambda _, __, x: torch.where(counted[..., None], move(x), x))
    expected, weights = model(**batch).logits, (layer.dec_weight, model.transformer.wpe.weight)
    assert_near(found, expected)
    for pair in zip(
        *(torch.autograd.grad(y.square().sum(), weights) for y in (found, expected)), strict=True
    ):
        assert_near(*pair)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
@pytest.mark.parametrize("mask", [None, even_ids, lambda ids: ids < 0])
def test_a_zero_move_changes_nothing(dtypes, mask):
    model, layer = gpt2().to(dtypes[0]), make().to(dtypes[1])
    with attach(model, MODULE, layer, mode="edit", edit=steering(layer, 0), mask=mask):
        logits = model(IDS).logits
    assert torch.equal(logits, model(IDS).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_is_edited_at_every_step(cache):
    model, layer = gpt2(), make()
    move, padding = steering(layer, 30.0), PADDING.flip(1)
    options = {"attention_mask": padding, "max_new_tokens": 6, "pad_token_id": 0}
    with attach(model, MODULE, layer, mode="edit", edit=move, mask=after_first_token):
        found = model.generate(IDS, cache_implementation=cache, disable_compile=True, **options)
    assert not torch.equal(found, model.generate(IDS, **options))

    def by_hand(module, inputs, x):
        real = torch.nn.functional.pad(padding, (0, x.shape[1] - 7), value=1)
        return torch.where(real.cumsum(1)[..., None] > 1, move(x), x)

    model.transformer.h[1].register_forward_hook(by_hand)
    assert torch.equal(found, model.generate(IDS, use_cache=False, **options))


@containers
def test_an_edit_in_place_keeps_the_outputs_form_and_spares_the_original(wrap):
    model, x = Wrapping(wrap), rows(4)
    with attach(model, "inner", make(), mode="edit", edit=lambda x: x.add_(1)):
        output = model(x)
    expected = wrap(2 * x + 1)
    if isinstance(expected, tuple):
        expected = (*expected[:2], 2 * x + 1)
    assert str(output) == str(expected)
    identity, before = torch.nn.Identity(), x.clone()
    with attach(identity, "", make(), mode="edit", edit=lambda x: x.add_(1)):
        assert torch.equal(identity(x), before + 1) and torch.equal(x, before)


def test_a_compiled_model_is_edited():
    model, x, counted = Wrapping(), rows(4), torch.tensor([1, 0, 0, 1])
    with attach(model, "inner", make(), mode="edit", edit=torch.neg):
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(x, counted)
    assert torch.equal(found, 2 * x * (1 - 2 * counted[:, None]))


def test_bad_edits():
    model, layer = gpt2(), make()
    with pytest.raises(TypeError, match=r"edit must be a function.*got NoneType"):
        attach(model, MODULE, layer, mode="edit")
    with pytest.raises(ValueError, match='edit needs mode="edit"'):
        attach(model, MODULE, layer, edit=torch.neg)
    for edit, error, words in (
        (lambda x: None, TypeError, "got NoneType"),
        (lambda x: x[0], ValueError, rf"\[21, {DIM}\], got \[{DIM}\]"),
    ):
        with pytest.raises(error, match=words), attach(model, MODULE, layer, mode="edit", edit=edit):
            model(IDS)
    assert torch.equal(model(IDS).logits, gpt2()(IDS).logits)
