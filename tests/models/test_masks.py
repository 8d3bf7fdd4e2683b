"""Padding is never counted, however a call reaches the module; and a mask in doubt is an error."""

import peft
import pytest
import torch
import transformers
from torch import nn

from fastatlas import after_first_token, attach, collect
from tests.layer.helpers import DIM, make, rows
from tests.models.helpers import IDS, PADDING, Wrapping, counted, gpt2, hidden, llama, t5

LEFT = PADDING.flip(1)
REAL, SEQUENCES = int(PADDING.sum()), len(IDS)
GENERATION = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
first_or_not = pytest.mark.parametrize("mask", [None, after_first_token], ids=["all", "after the first"])


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))


@first_or_not
@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (lambda model: model, ""),
        (lora, "base_model.model."),
        (lambda model: torch.compile(model, backend="eager"), "_orig_mod."),
    ],
    ids=["plain", "PEFT", "compiled"],
)
def test_generate_through_wrappers(wrap, prefix, mask):
    def generate(model):
        model.generate(input_ids=IDS, attention_mask=LEFT, **GENERATION)

    found = counted(wrap(llama()), prefix + "model.layers.0", generate, mask, 8)
    assert found == REAL + 2 * SEQUENCES - SEQUENCES * (mask is not None)


@first_or_not
def test_each_side_of_an_encoder_decoder_under_generate(mask):
    def generate(model):
        model.generate(input_ids=IDS, attention_mask=PADDING, **GENERATION)

    dropped = SEQUENCES * (mask is not None)
    assert counted(t5(), "encoder.block.0", generate, mask) == REAL - dropped
    assert counted(t5(), "decoder.block.0", generate, mask) == 3 * SEQUENCES - dropped


def test_cross_attentions_keys_are_the_encoders_tokens():
    batch = {"input_ids": IDS, "attention_mask": PADDING, "decoder_input_ids": IDS}
    assert len(*collect(t5(), "decoder.block.0.layer.1.EncDecAttention.k", [batch])) == REAL
    assert len(*collect(t5(), "decoder.block.0.layer.1.EncDecAttention.q", [batch])) == IDS.numel()


def test_virtual_tokens_use_the_mask_that_covers_them():
    model = peft.get_peft_model(llama(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    batch = {"input_ids": IDS, "attention_mask": PADDING}
    assert len(*collect(model, "base_model.model.layers.0", [batch])) == REAL + 2 * SEQUENCES


@first_or_not
def test_calls_that_begin_elsewhere(mask):
    for call in (
        lambda model: model.forward(IDS, attention_mask=PADDING),
        lambda model: model.transformer(IDS, attention_mask=PADDING),
    ):
        assert counted(gpt2(), "transformer.h.1", call, mask) == REAL - SEQUENCES * (mask is not None)
    assert counted(Wrapping(), "inner", lambda model: model.forward(rows(3, 7), PADDING)) == REAL
    with pytest.raises(ValueError, match="called from outside its model"):
        counted(Wrapping(), "inner", lambda model: model.inner(rows(3, 7)))
    assert counted(Wrapping(), "inner", lambda model: model.inner(rows(3, 7)), lambda **_: PADDING) == REAL


def test_a_static_cache_keeps_the_users_mask():
    def generate(model):
        model.generate(
            input_ids=IDS,
            attention_mask=LEFT,
            cache_implementation="static",
            disable_compile=True,
            **GENERATION,
        )

    assert counted(llama(), "model.layers.0", generate, dim=8) == REAL + 2 * SEQUENCES
    assert counted(llama(), "model.layers.0", generate, after_first_token, 8) == REAL + SEQUENCES


@pytest.mark.parametrize("padding", [None, PADDING, LEFT], ids=["none", "right", "left"])
def test_after_first_token_picks_the_right_rows(padding):
    model, real = gpt2(), torch.ones_like(IDS) if padding is None else padding
    batch = IDS if padding is None else {"input_ids": IDS, "attention_mask": padding}
    expected = [
        row[flags.bool()][1:]
        for row, flags in zip(hidden(model, input_ids=IDS, attention_mask=padding), real, strict=True)
    ]
    assert torch.equal(
        *collect(model, "transformer.h.1", [batch], mask=after_first_token), torch.cat(expected)
    )


def test_after_first_token_knows_a_cache_with_no_mask():
    def two_calls(model):
        model(IDS[:, 4:], past_key_values=model(IDS[:, :4], use_cache=True).past_key_values)

    assert counted(gpt2(), "transformer.h.1", two_calls, after_first_token) == IDS.numel() - SEQUENCES


@pytest.mark.parametrize(
    "given",
    [
        PADDING[:, None, None],
        PADDING.tolist(),
        {"full": PADDING},
        (PADDING - 1) * 10000,
        torch.zeros(3, 7),
        PADDING / 2,
        PADDING[:, :5],
    ],
    ids=["4-D", "list", "dict", "additive integers", "additive zeros", "fractions", "short"],
)
def test_a_mask_in_doubt_is_an_error_unless_the_caller_decides(given):
    batches = [(rows(3, 7), given)]
    with pytest.raises(ValueError, match=r"attention_mask must.*Pass `mask`"):
        list(collect(Wrapping(), "inner", batches))
    assert len(*collect(Wrapping(), "inner", batches, mask=lambda *_: PADDING)) == REAL


def test_a_mask_of_unknown_sense_is_an_error():
    class Model(Wrapping):
        def forward(self, x, padding_mask):
            return self.inner(x)

    batches = [(rows(3, 7), PADDING == 0)]
    with pytest.raises(ValueError, match="padding_mask may be true for padding"):
        list(collect(Model(), "inner", batches))
    assert len(*collect(Model(), "inner", batches, mask=lambda x, padding_mask: ~padding_mask)) == REAL


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_padding_masks_on_a_square_batch(batch_first):
    block = nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=batch_first)
    model, x, real = (
        nn.TransformerEncoder(block, 1, enable_nested_tensor=False).eval(),
        rows(3, 3),
        PADDING[:, :3].flip(0).bool(),
    )
    [found] = collect(model, "layers.0", [{"src": x, "src_key_padding_mask": ~real}])
    torch.testing.assert_close(found, model(x, src_key_padding_mask=~real)[real if batch_first else real.T])


def test_replace_under_generate_is_replace_without_a_cache():
    model, layer = gpt2(), make()
    with attach(model, "transformer.h.1", layer, mode="replace", mask=after_first_token):
        cached, whole = (
            model.generate(IDS, attention_mask=LEFT, use_cache=use, **GENERATION) for use in (True, False)
        )
    assert torch.equal(cached, whole)


def test_a_wrapper_that_calls_its_model_twice_or_takes_a_dict():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = gpt2()

        def forward(self, batch, attention_mask=None):
            self.model(batch["ids"], attention_mask=attention_mask)
            self.model(batch["ids"], attention_mask=torch.ones_like(IDS))

    for mask, dropped in ((None, 0), (after_first_token, 2 * SEQUENCES)):
        found = counted(Pair(), "model.transformer.h.1", lambda pair: pair({"ids": IDS}, PADDING), mask)
        assert found == REAL + IDS.numel() - dropped


@first_or_not
def test_a_mask_as_long_as_a_static_cache(mask):
    def generate(model):
        options = {"cache_implementation": "static", "disable_compile": True}
        model.generate(input_ids=IDS, attention_mask=LEFT, **options, **GENERATION)

    config = transformers.BloomConfig(vocab_size=50, hidden_size=DIM, n_layer=1, n_head=2)
    found = counted(transformers.BloomForCausalLM(config).eval(), "transformer.h.0", generate, mask)
    assert found == REAL + 2 * SEQUENCES - SEQUENCES * (mask is not None)


def test_after_first_token_on_a_head_on_keys_and_with_positions_from_two():
    def generate(model):
        model.generate(input_ids=IDS, attention_mask=LEFT, **GENERATION)

    assert counted(llama(), "lm_head", generate, after_first_token, 50) == 3 * SEQUENCES
    keys = "decoder.block.0.layer.1.EncDecAttention.k"
    assert counted(t5(), keys, generate, after_first_token) == REAL - SEQUENCES
    assert after_first_token(IDS, position_ids=2 + torch.arange(7)[None]).sum() == IDS.numel() - SEQUENCES


@pytest.mark.parametrize(
    ("name", "value"), [("padding", PADDING == 0), ("attn_mask", PADDING), ("lengths", PADDING.sum(1))]
)
def test_other_ways_to_mark_padding_are_refused_only_if_there_is_some(name, value):
    class Model(Wrapping):
        def forward(self, x, **_):
            return self.inner(x)

    with pytest.raises(ValueError, match=f"{name} may be true for padding"):
        list(collect(Model(), "inner", [{"x": rows(3, 7), name: value}]))
    unpadded = value[:1].expand_as(value)
    assert len(*collect(Model(), "inner", [{"x": rows(3, 7), name: unpadded}])) == IDS.numel()
