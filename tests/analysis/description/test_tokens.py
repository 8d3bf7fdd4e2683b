"""Each token has a visible label of its own, and an example is a piece of the text that counts."""

import tempfile

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import nn

from fastatlas import AtlasAutoencoder, cache_activations, describe
from fastatlas.analysis.description.token_labels import TokenLabels


def byte_level():
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "Ġth", "å±"]
    merges = [("t", "h"), ("Ġ", "th"), ("å", "±")]
    tokenizer = Tokenizer(models.BPE({entry: number for number, entry in enumerate(entries)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    entries = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "th", "▁th"]
    vocabulary = {entry: number for number, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("t", "h"), ("▁", "th")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def wordpiece():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "th": 1, "##th": 2, ".": 3, "##.": 4}))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


@pytest.mark.parametrize("wrapped", [False, True], ids=["tokenizers", "transformers"])
@pytest.mark.parametrize("build", [byte_level, sentencepiece, wordpiece])
def test_every_token_has_a_visible_label_of_its_own(build, wrapped):
    tokenizer = build()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    size = tokenizer.get_vocab_size()
    if wrapped:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
        )
    labels = list(map(TokenLabels(tokenizer).label, range(size)))
    assert len(set(labels)) == size
    assert all(label.strip() and "\ufffd" not in label for label in labels)
    assert {"th", " th", "<s>", "</s>"} <= set(labels)
    assert build is not byte_level or {r"\xe5\xb1", r"\n", r"\x20"} <= set(labels)


def examples_of(tokenizer, ids, mask=None):
    with tempfile.TemporaryDirectory() as folder:
        cache = cache_activations(nn.Embedding(300, 4), "", [torch.tensor([ids])], folder, mask=mask)
        description = describe(AtlasAutoencoder(4, 8, 2), cache, tokenizer=tokenizer)
    return [example for chart in description.charts for example in chart.examples]


@given(st.sampled_from([byte_level, sentencepiece]), st.text("th 山河é😀\n", max_size=20))
def test_an_example_is_a_piece_of_the_text(build, text):
    tokenizer, text = build(), f"th{text}"
    for example in examples_of(tokenizer, tokenizer.encode(text).ids):
        # A space that begins the context may decode to nothing, and is then shown by its label.
        assert example.token and ("".join(example[:3]) in text or example.token == "▁")


def test_the_context_stops_at_masked_tokens():
    tokenizer = byte_level()
    ids = tokenizer.encode("ab1234cd5ef").ids
    digits = torch.tensor(tokenizer.encode("12345").ids)
    examples = examples_of(tokenizer, ids, mask=lambda ids: ~torch.isin(ids, digits))
    assert {"".join(example[:3]) for example in examples} == {"ab", "cd", "ef"}
