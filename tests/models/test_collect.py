import weakref

import pytest
import torch
import transformers
from torch import nn

import fastatlas
from fastatlas import collect
from tests.layer.helpers import DIM, make, rows
from tests.models.helpers import IDS, PADDING, Wrapping, containers, even_ids, gpt2, hidden, hook_count, t5


def test_it_honours_both_masks_and_can_be_read_twice():
    model, batch = gpt2(), {"input_ids": IDS, "attention_mask": PADDING}
    states = hidden(model, **batch)
    stream = collect(model, "transformer.h.1", [transformers.BatchEncoding(batch), batch], mask=even_ids)
    found = [*stream, *stream]
    assert len(found) == 4
    assert all(torch.equal(part, states[PADDING.bool() & even_ids(IDS)]) for part in found)
    assert torch.equal(*collect(model, "transformer.h.1", [batch]), states[PADDING.bool()])
    assert torch.equal(*collect(model, "transformer.h.1", [IDS]), hidden(model, input_ids=IDS).flatten(0, 1))


def test_it_stops_early_in_eval_mode_and_leaves_no_trace():
    model, later = gpt2(), []
    model.transformer.h[0].train()
    model.transformer.h[2].register_forward_pre_hook(lambda *_: later.append(1))
    modes = [module.training for module in model.modules()]
    for found in collect(model, "transformer.h.1", [IDS, IDS, IDS]):
        assert torch.is_grad_enabled() and not found.requires_grad
        assert [module.training for module in model.modules()] == modes
        assert hook_count(model) == 1
    assert len(later) == 1  # the first batch runs whole, to show whether the module is called again
    assert torch.equal(found, hidden(model.eval(), input_ids=IDS).flatten(0, 1))


class Reusing(nn.Module):
    """It calls `step` once for each token, through a module of its own."""

    def __init__(self):
        super().__init__()
        self.step = nn.Sequential(nn.Tanh())

    def forward(self, x):
        return torch.stack([self.step(token) for token in x.unbind(1)], 1)


def test_every_call_of_the_module_is_collected_as_it_is_spliced():
    model, batches, seen = Reusing(), [rows(3, 1), rows(3, 1), rows(3, 4), rows(3, 4), rows(3, 1)], []
    model.step[0].register_forward_hook(lambda module, inputs, output: output + 2)
    with fastatlas.attach(model, "step.0", make(), mode="edit", edit=lambda x: seen.append(x) or x):
        for x in batches:
            model(x)
    found = torch.cat(list(collect(model, "step.0", batches)))
    assert torch.equal(found, torch.cat(seen))
    assert torch.equal(found, torch.cat([x.transpose(0, 1).flatten(0, 1) for x in batches]).tanh())


def test_a_module_that_is_reused_at_another_width_is_refused():
    relu = nn.ReLU()
    with pytest.raises(ValueError, match=f"one width, got {DIM} and then 2"):
        list(collect(nn.Sequential(relu, nn.Linear(DIM, 2), relu), "0", [rows(3)]))


def test_an_encoder_needs_no_inputs_for_its_decoder():
    assert len(*collect(t5(), "encoder.block.0", [{"input_ids": IDS}])) == IDS.numel()


@containers
def test_any_output_and_a_positional_attention_mask(wrap):
    x = rows(3, 7)
    assert torch.equal(*collect(Wrapping(wrap), "inner", [(x, PADDING)]), 2 * x[PADDING.bool()])


def test_rows_that_are_not_the_masks_tokens():
    x, batches = rows(3, 7), [(rows(3, 7), PADDING)]
    assert torch.equal(*collect(Wrapping(lambda x: x.flatten(0, 1)), "inner", batches), 2 * x[PADDING.bool()])
    assert torch.equal(*collect(Wrapping(lambda x: x[:, 0]), "inner", batches), 2 * x[:, 0])
    strided = Wrapping(lambda x: x[:, ::2])
    with pytest.raises(ValueError, match=r"attention_mask must.*\[3, 4\] and the tokens \[3, 7\]"):
        list(collect(strided, "inner", batches))
    found = collect(strided, "inner", batches, mask=lambda x, attention_mask: attention_mask[:, ::2])
    assert torch.equal(*found, 2 * x[:, ::2][PADDING[:, ::2].bool()])


def test_each_side_of_an_encoder_decoder_has_its_own_mask():
    config = transformers.T5Config(vocab_size=50, d_model=DIM, d_kv=3, d_ff=4, num_layers=1, num_heads=2)
    model = transformers.T5Model(config)
    batch = {"input_ids": IDS, "attention_mask": PADDING, "decoder_input_ids": IDS}
    assert len(*collect(model, "encoder.block.0", [batch])) == PADDING.sum()
    assert len(*collect(model, "decoder.block.0", [batch])) == IDS.numel()
    assert len(*collect(model, "decoder.block.0", [batch | {"decoder_attention_mask": 1 - PADDING}])) == 8


def test_it_holds_one_batch_at_a_time():
    seen = []
    for found in collect(Wrapping(), "inner", [rows(5)] * 4):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(found))


def test_it_streams_into_fit():
    angles = torch.rand(2000, generator=torch.Generator().manual_seed(0)) * 2 * torch.pi
    stream = collect(Wrapping(), "inner", torch.stack([angles.cos(), angles.sin()], 1).split(500))
    assert fastatlas.fit(stream, 1, steps=0, progress=False).topology.betti == (1, 1, 0)


def test_bad_input():
    model = gpt2()
    for wrong in ("h.1", "transformer.h1"):
        with pytest.raises(ValueError, match=f"got '{wrong}'. The nearest.*'transformer.h.1'"):
            collect(model, wrong, [IDS])
    with pytest.raises(TypeError, match="batches must be an iterable of batches"):
        collect(model, "transformer.h.1", IDS)
    with pytest.raises(TypeError, match="mask must be a function"):
        collect(model, "transformer.h.1", [IDS], mask=PADDING)
    with pytest.raises(ValueError, match=r"mask must return one flag.*\[3, 7\], got \[7\]"):
        list(collect(model, "transformer.h.1", [IDS], mask=lambda ids: ids[0]))
    with pytest.raises(ValueError, match="ModuleList that did not run"):
        list(collect(model, "transformer.h", [IDS]))
    with pytest.raises(TypeError, match="must return floating-point activations"):
        list(collect(nn.Identity(), "", [IDS]))
    once = collect(model, "transformer.h.1", iter([IDS]))
    assert len(list(once)) == 1
    with pytest.raises(TypeError, match="batches must be re-iterable"):
        list(once)
    assert hook_count(model) == 0


@pytest.mark.slow
def test_a_positional_mask_is_found_through_wrappers():
    model = torch.compile(nn.DataParallel(Wrapping()), backend="eager")
    [found] = collect(model, "_orig_mod.module.inner", [(rows(3, 7), PADDING)])
    assert torch.equal(found, 2 * rows(3, 7)[PADDING.bool()])


def test_an_additive_mask_is_refused():
    with pytest.raises(ValueError, match="additive"):
        list(collect(Wrapping(), "inner", [(rows(3, 7), (PADDING - 1) * 1e9)]))
