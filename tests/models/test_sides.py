"""A mask is used for the tokens that it came with, and never because its shape fits."""

import peft
import pytest
import torch
import transformers
from torch import nn

from fastatlas import AtlasAutoencoder, after_first_token, attach, cache_activations, collect
from tests.layer.helpers import DIM, rows
from tests.models.helpers import IDS, PADDING, counted, gpt2, llama, t5
from tests.models.tiny_models import WIDTH, build

SQUARE = torch.arange(4) < torch.tensor([[4], [1], [2], [2]])
SQUARE_IDS = torch.arange(10, 26).view(4, 4)


class Layouts(nn.Module):
    """`inner` sees the tokens' vectors in some arrangement."""

    def __init__(self, arrange):
        super().__init__()
        self.embed, self.inner, self.arrange = nn.Embedding(50, DIM), nn.Identity(), arrange

    def forward(self, input_ids, attention_mask=None):
        return self.inner(self.arrange(self.embed(input_ids)))


@pytest.mark.parametrize(
    ("arrange", "copies"),
    [
        (lambda x: x, 1),
        (lambda x: x.transpose(0, 1).contiguous(), 1),
        (lambda x: x[:, :, None].repeat(1, 1, 4, 1), 4),
        (lambda x: x[:, None].repeat(1, 4, 1, 1), 4),
    ],
    ids=["batch first", "length first", "heads last", "heads first"],
)
@pytest.mark.parametrize("earlier_length", [None, 1, 3, 5])
def test_a_square_batch_in_any_layout(arrange, copies, earlier_length, tmp_path):
    model = Layouts(arrange)
    if earlier_length is not None:  # the layout is measured on the first batch that needs it
        ids = torch.arange(4 * earlier_length).view(4, -1)
        assert len(*collect(model, "inner", [(ids, ids != 3)])) == copies * (ids.numel() - 1)
    [shard] = cache_activations(model, "inner", [(SQUARE_IDS, SQUARE)], tmp_path).shards()
    assert torch.equal(shard.token_ids, SQUARE_IDS[SQUARE].repeat_interleave(copies))
    assert torch.equal(shard.rows, model.embed(shard.token_ids))


def test_the_trial_run_leaves_no_trace():
    model, layer = gpt2().train(), AtlasAutoencoder(DIM, 3, 2)
    torch.manual_seed(1)
    expected = model(SQUARE_IDS, attention_mask=SQUARE, output_hidden_states=True)
    torch.manual_seed(1)
    with attach(model, "transformer.h.1", layer) as tracker:
        found = model(SQUARE_IDS, attention_mask=SQUARE, output_hidden_states=True)
    assert torch.equal(torch.stack(found.hidden_states), torch.stack(expected.hidden_states))
    assert tracker.count == SQUARE.sum() and model.training


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.text, self.vision = nn.Embedding(50, DIM), nn.Identity(), nn.Identity()

    def forward(self, input_ids, attention_mask, patches, patch_mask=None):
        return self.vision(2 * patches).mean(1) + self.text(self.embed(input_ids)).mean(1)


def test_as_many_patches_as_tokens():
    batch = (IDS, PADDING, rows(3, 7))
    assert len(*collect(TwoTowers(), "text", [batch])) == PADDING.sum()
    assert len(*collect(TwoTowers(), "vision", [batch])) == IDS.numel()
    with pytest.raises(ValueError, match=r"patch_mask may be true.*Pass `mask`"):
        list(collect(TwoTowers(), "vision", [(*batch, PADDING.flip(0))]))
    found = collect(TwoTowers(), "vision", [(*batch, PADDING.flip(0))], mask=lambda *args: args[3])
    assert torch.equal(*found, 2 * rows(3, 7)[PADDING.flip(0).bool()])


@pytest.mark.parametrize("generating", [False, True])
def test_each_part_of_a_multimodal_model(generating):
    model = build(transformers.AutoModelForImageTextToText, "llava", image_token_index=5)
    ids = torch.tensor([[9, 5, 5, 5, 5], [0, 5, 5, 5, 5]])  # an image has five rows too, with its class token
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "pixel_values": torch.randn(2, 3, 8, 8)}

    def call(model):
        model.generate(**batch, max_new_tokens=1) if generating else model(**batch)

    assert counted(model, "model.vision_tower.encoder.layers.0", call, dim=WIDTH) == 10
    assert counted(model, "model.multi_modal_projector", call, dim=WIDTH) == 8
    assert counted(model, "model.language_model.layers.0", call, dim=WIDTH) == 9
    assert counted(model, "lm_head", call, dim=model.lm_head.out_features) == (2 if generating else 9)


def test_a_decoders_padding_is_the_ignored_labels_at_its_end():
    labels = IDS.masked_fill(PADDING.flip(0) == 0, -100)
    labels[2, :3] = -100  # a prompt, which is left out of the loss but is no padding
    batch = {"input_ids": IDS, "attention_mask": PADDING, "labels": labels}
    for name in ("decoder.block.0", "decoder.embed_tokens", "lm_head"):
        [found] = collect(t5(), name, [batch])
        shared = name == "decoder.embed_tokens" and t5().decoder.embed_tokens is t5().encoder.embed_tokens
        assert len(found) == PADDING.sum() * (1 + shared)


def test_a_decoder_that_makes_its_tokens_from_a_padded_source_is_refused():
    model = build(transformers.AutoModel, "bart")
    batch = {"input_ids": IDS, "attention_mask": PADDING}
    with pytest.raises(ValueError, match="Pass `mask`"):
        list(collect(model, "decoder.layers.0", [batch]))
    found = collect(model, "decoder.layers.0", [batch], mask=lambda attention_mask, **_: attention_mask)
    assert len(*found) == len(*collect(model, "encoder.layers.0", [batch])) == PADDING.sum()


def test_a_decoder_with_encoder_in_its_name():
    side = {"vocab_size": 50, "hidden_size": DIM, "intermediate_size": 4, "num_hidden_layers": 1}
    sides = [transformers.BertConfig(**side, num_attention_heads=2) for _ in range(2)]
    model = transformers.EncoderDecoderModel(
        transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*sides)
    )
    batch = {"input_ids": IDS, "attention_mask": PADDING, "decoder_input_ids": IDS}
    assert len(*collect(model, "decoder.bert.encoder.layer.0", [batch])) == IDS.numel()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_both_sides_of_torchs_transformer(batch_first):
    model = nn.Transformer(DIM, 2, 1, 1, 4, batch_first=batch_first, norm_first=True)
    source, target = SQUARE, torch.arange(4) < torch.tensor([[1], [4], [3], [3]])
    batch = {
        "src": rows(4, 4),
        "tgt": rows(4, 4),
        "src_key_padding_mask": ~source,
        "tgt_key_padding_mask": ~target,
    }
    for name, real in (("encoder.layers.0.linear2", source), ("decoder.norm", target)):
        [found] = collect(model, name, [batch])
        assert len(found) == real.sum()
    expected = model.eval()(**batch)[target if batch_first else target.T]
    torch.testing.assert_close(found, expected)


POSITIONS = torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
STARTS = POSITIONS == 0
IMAGE = torch.tensor([[[0, 1, 1, 1, 1, 0, 1]], [[0, 1, 1, 2, 2, 0, 1]], [[0, 1, 2, 1, 2, 0, 1]]])


@pytest.mark.parametrize(
    ("arguments", "starts"),
    [
        ({"position_ids": POSITIONS + 2}, STARTS),
        ({"position_ids": POSITIONS.expand(4, 1, 7)}, STARTS),
        ({"position_ids": IMAGE}, IMAGE[0] == 0),
        ({"attention_mask": STARTS.cumsum(1)}, STARTS),
        ({"position_ids": POSITIONS, "attention_mask": torch.ones(1, 1, 7, 7)}, STARTS),
        ({"position_ids": torch.tensor([[5, 3, 0, 1, 2, 0, 1]]), "cache": object()}, [[0, 0, 1, 0, 0, 1, 0]]),
    ],
    ids=["from 2", "3-D", "an image", "numbered mask", "4-D mask", "continuous batching"],
)
def test_packed_sequences_each_lose_their_first_token(arguments, starts):
    assert torch.equal(after_first_token(IDS[:1], **arguments), ~torch.as_tensor(starts).bool())


def test_virtual_tokens_have_no_ids_and_the_others_keep_theirs(tmp_path):
    model = peft.get_peft_model(llama(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    batch = {"input_ids": IDS, "attention_mask": PADDING}
    [shard] = cache_activations(model, "base_model.model.layers.0", [batch], tmp_path).shards()
    expected = nn.functional.pad(IDS, (2, 0), value=-1)[nn.functional.pad(PADDING, (2, 0), value=1).bool()]
    assert torch.equal(shard.token_ids, expected)


class Stop(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] > 8 + input_ids[:, 0] % 5


def end_in_turn(input_ids, scores):
    """Each prompt must take token 1 when its time has come, and may not before."""
    must_end = input_ids.shape[1] > 8 + input_ids[:, :1] % 5
    return scores.log_softmax(1).masked_fill(must_end != (torch.arange(scores.shape[1]) == 1), -1e4)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": 1},
        {"eos_token_id": 49, "stopping_criteria": [Stop()]},
        {"eos_token_id": 1, "cache_implementation": "static", "disable_compile": True},
        {"eos_token_id": 1, "use_cache": False},
        {"eos_token_id": 1, "num_beams": 2, "length_penalty": 0.5},
        {"eos_token_id": 1, "num_beams": 2, "early_stopping": True},
    ],
    ids=["end tokens", "a criterion", "static cache", "no cache", "beams", "beams that stop early"],
)
def test_finished_sequences_count_no_further(options):
    def count(ids):
        steps = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 12, "pad_token_id": 0}
        steps["logits_processor"] = [end_in_turn]
        return counted(gpt2(), "transformer.h.1", lambda model: model.generate(ids, **steps, **options))

    alone = [count(ids[None]) for ids in IDS]
    assert len(set(alone)) > 1
    assert count(IDS) == sum(alone)


def test_the_trial_run_fires_none_of_the_users_hooks():
    model, seen = gpt2(), []
    model.transformer.h[0].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    assert (
        counted(model, "transformer.h.1", lambda model: model(IDS, attention_mask=PADDING)) == PADDING.sum()
    )
    assert seen == [(3, 7, DIM)]


def test_as_many_latents_as_tokens_are_not_taken_for_them():
    model = Layouts(lambda x: x.mean(1, keepdim=True).expand(-1, 7, -1))
    with pytest.raises(ValueError, match=r"don't follow them.*Pass `mask`"):
        list(collect(model, "inner", [(IDS, PADDING)]))
    assert len(*collect(model, "inner", [(IDS, PADDING)], mask=lambda ids, _: ids > 0)) == IDS.numel()


def test_a_module_that_serves_two_texts_is_refused():
    class Pair(Layouts):
        def forward(self, input_ids, attention_mask, negative_input_ids, negative_attention_mask):
            return self.embed(input_ids).sum() - self.embed(negative_input_ids).sum()

    with pytest.raises(ValueError, match=r"several ways.*Pass `mask`"):
        list(collect(Pair(None), "embed", [(IDS, PADDING, IDS - 1, PADDING.flip(0))]))


@pytest.mark.parametrize("length", [3, 4])
@pytest.mark.parametrize("orient", [lambda flags: flags, torch.t], ids=["as the tokens", "as the rows"])
def test_the_users_mask_on_length_first_rows(orient, length, tmp_path):
    model, ids = Layouts(lambda x: x.transpose(0, 1)), SQUARE_IDS[:, :length]
    [shard] = cache_activations(model, "inner", [ids], tmp_path, mask=lambda ids: orient(ids != 11)).shards()
    assert torch.equal(shard.token_ids, ids[ids != 11])
    assert torch.equal(shard.rows, model.embed(shard.token_ids))


def test_the_users_mask_overrules_an_attention_mask_that_is_true_for_padding():
    model, batches = Layouts(lambda x: x), [(IDS, PADDING == 0)]
    found = collect(model, "inner", batches, mask=lambda ids, is_padding: ~is_padding)
    assert torch.equal(*found, model.embed(IDS[PADDING == 1]))
    assert len(*collect(model, "inner", batches, mask=lambda *_: True)) == IDS.numel()


def test_a_mask_that_happens_to_pick_only_padding_does_not_overrule_it():
    found = collect(Layouts(lambda x: x), "inner", [(IDS * PADDING, PADDING)], mask=lambda ids, _: ids == 0)
    assert len(*found) == 0


def test_a_batch_that_comes_as_one_dict():
    class Model(Layouts):
        def forward(self, batch):
            return self.inner(self.embed(batch["input_ids"]))

    assert (
        len(*collect(Model(None), "inner", [({"input_ids": IDS, "attention_mask": PADDING},)]))
        == PADDING.sum()
    )


@pytest.mark.parametrize("length", [3, 4])
@pytest.mark.parametrize("name", ["embed", "block"])
def test_ids_that_come_length_first(name, length, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.block = nn.Embedding(50, DIM), nn.TransformerEncoderLayer(DIM, 2, 4)

        def forward(self, src, src_key_padding_mask):
            return self.block(self.embed(src), src_key_padding_mask=src_key_padding_mask)

    ids, real = SQUARE_IDS[:, :length], SQUARE[:, :length]
    [shard] = cache_activations(Model(), name, [(ids.T, ~real)], tmp_path).shards()
    assert torch.equal(shard.token_ids, ids[real])


@pytest.mark.slow
def test_a_square_batch_in_compiled_code():
    model = torch.compile(gpt2(), fullgraph=True, backend="eager")
    found = counted(
        model, "_orig_mod.transformer.h.1", lambda model: model(SQUARE_IDS, attention_mask=SQUARE)
    )
    assert found == SQUARE.sum()
