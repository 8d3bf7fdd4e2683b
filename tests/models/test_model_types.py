"""For every type of model in transformers, a padded batch gives the rows of its sequences run one by one.

The truth comes from a plain forward hook on each sequence alone, with no padding and no fastatlas.
"""

import contextlib

import pytest
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree
from transformers.models.auto import modeling_auto

from fastatlas import AtlasAutoencoder, after_first_token, attach, collect
from tests.models.tiny_models import build, first_blocks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "multimodal": (
        transformers.AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}
# The batches are square, and both sides have one length, so that no shape gives an answer away.
LENGTHS, TARGET_LENGTHS = [5, 3, 2, 4, 5], [2, 5, 3, 5, 4]
IDS = torch.randint(10, 50, (5, 5), generator=torch.Generator().manual_seed(0))
END = 2
N_NEW = [4, 1, 2, 4, 3]  # tokens that each prompt generates, its end token included

# These add tokens, or reshape their rows, where no module's arguments show how. So they need `mask=`.
REFUSED = {"cpmant", "led", "pegasus_x", "prophetnet", "rwkv", "xlm", "xlnet"}


def padded(lengths, side="right"):
    real = torch.arange(5) < torch.tensor(lengths)[:, None]
    real = real if side == "right" else real.flip(1)
    return IDS * real, real


def forward_batches(model):
    """A padded batch as a collator makes it, and its sequences alone."""
    ids, real = padded(LENGTHS)
    batch = {"input_ids": ids, "attention_mask": real.long()}
    singles = [{"input_ids": row[None, :n]} for row, n in zip(ids, LENGTHS, strict=True)]
    if model.config.is_encoder_decoder:
        targets, real = padded(TARGET_LENGTHS)
        batch |= {"labels": targets.masked_fill(~real, -100), "decoder_input_ids": targets}
        for single, row, n in zip(singles, targets, TARGET_LENGTHS, strict=True):
            single |= {"labels": row[None, :n], "decoder_input_ids": row[None, :n]}
    return batch, [single | {"attention_mask": torch.ones_like(single["input_ids"])} for single in singles]


def generate(model, prompts):
    """Generate from these prompts, each of which ends after its N_NEW tokens."""
    ids, real = padded(LENGTHS, "left")
    width = max(LENGTHS[prompt] for prompt in prompts)
    steps = iter(range(1, 99))

    def scripted(_, scores):
        step = next(steps)
        tokens = torch.tensor([END if step == N_NEW[prompt] else 10 + step for prompt in prompts])
        return nn.functional.one_hot(tokens, scores.shape[1]).float()

    model.generate(
        input_ids=ids[prompts, -width:],
        attention_mask=real[prompts, -width:].long(),
        logits_processor=[scripted],
        max_new_tokens=6,
        eos_token_id=END,
        pad_token_id=0,
        do_sample=False,
        num_beams=1,
    )


@torch.no_grad()
def hooked(model, name, run):
    """For each call of the module during `run()`, its output as [tokens, ..., D]."""
    calls = []

    def keep(module, inputs, output):
        first = next(leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor))
        calls.append(first.flatten(0, 1).clone())

    with model.get_submodule(name).register_forward_hook(keep):
        run()
    return calls


def unmatched(rows, among):
    """How many of `rows` are not close to one of `among`."""
    distances = torch.cdist(rows.double(), among.double()).amin(1)
    return int((distances > 1e-3 * rows.norm(dim=1)).sum())


def assert_same_rows(found, expected, everything):
    """`everything` is all that the module gave for the padded batch."""
    expected, everything = expected.flatten(0, -2), everything.flatten(0, -2)
    assert len(found) == len(expected)
    # Some models let the padding change the real tokens' values. Then we can only compare the counts.
    if not unmatched(expected, everything):
        assert unmatched(found, expected) == unmatched(expected, found) == 0


def working_model(kind, model_type):
    """The model, and the names of its blocks that run on text. Skips if transformers itself fails."""
    try:
        model = build(KINDS[kind][0], model_type)
        batch, singles = forward_batches(model)
        with torch.no_grad():
            model(**singles[0])
        return model, [name for name in first_blocks(model) if hooked(model, name, lambda: model(**batch))]
    except Exception as error:
        pytest.skip(f"it does not run at a tiny size: {error!r:.100}")


def check_forward(model, name):
    batch, singles = forward_batches(model)
    alone = [hooked(model, name, lambda single=single: model(**single)) for single in singles]
    everything = torch.cat(hooked(model, name, lambda: model(**batch)))
    for mask, n_dropped in ((None, 0), (after_first_token, 1)):
        [found] = collect(model, name, [batch], mask=mask)
        expected = torch.cat([rows[n_dropped:] for calls in alone for rows in calls])
        assert_same_rows(found, expected, everything)


def check_generate(model, name):
    try:
        alone = [hooked(model, name, lambda n=n: generate(model, [n])) for n in range(5)]
        everything = torch.cat(hooked(model, name, lambda: generate(model, [*range(5)])))
    except Exception:
        return  # transformers itself cannot generate with this one
    layer = AtlasAutoencoder(everything.shape[-1], 2, 1)
    for mask in (None, after_first_token):
        seen = []
        with attach(model, name, layer, mode="edit", edit=lambda x, to=seen: to.append(x) or x, mask=mask):
            generate(model, [*range(5)])
        expected = []
        for calls in alone:
            # With no cache, each step runs the whole sequence, and so its first token too.
            restarts = [n == 0 or len(rows) > 1 for n, rows in enumerate(calls)]
            expected += [
                rows[int(restart and bool(mask)) :] for rows, restart in zip(calls, restarts, strict=True)
            ]
        assert_same_rows(torch.cat(seen), torch.cat(expected), everything)


@pytest.mark.parametrize(
    ("kind", "model_type"), [(kind, name) for kind, (_, names) in KINDS.items() for name in names]
)
def test_a_padded_batch_gives_the_rows_of_its_sequences(kind, model_type):
    model, names = working_model(kind, model_type)
    assert names
    refusal = pytest.raises(ValueError, match="Pass `mask`")
    with refusal if model_type in REFUSED else contextlib.nullcontext():
        for name in names:
            check_forward(model, name)
            check_generate(model, name)
