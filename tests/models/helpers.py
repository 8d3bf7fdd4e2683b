import pytest
import torch
import transformers
from torch import nn

from fastatlas import AtlasAutoencoder, attach
from tests.layer.helpers import DIM

IDS = torch.randint(1, 50, (3, 7), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(7) < torch.tensor([[7], [4], [2]])).long()
containers = pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: (x, "extra", x + 1), lambda x: [None, x], lambda x: {"hidden": x, "other": 1}],
    ids=["tensor", "tuple", "list", "dict"],
)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50,
        n_embd=DIM,
        n_layer=3,
        n_head=2,
        initializer_range=1.0,
        bos_token_id=0,
        eos_token_id=None,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()


def t5():
    sizes = {"d_model": DIM, "d_kv": 3, "d_ff": 4, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def counted(model, name, call, mask=None, dim=DIM):
    with attach(model, name, AtlasAutoencoder(dim, 3, 2), mask=mask) as tracker:
        call(model)
    return int(tracker.count)


def hidden(model, **inputs):
    """The output of `transformer.h.1`, as the model itself reports it."""
    return model(**inputs, output_hidden_states=True).hidden_states[2].detach()


def even_ids(input_ids, **_):
    return input_ids % 2 == 0


class Wrapping(nn.Module):
    """`inner` returns twice the input in some container, and so does the model."""

    def __init__(self, wrap=lambda x: x):
        super().__init__()
        self.inner = nn.Identity()
        self.wrap = wrap

    def forward(self, x, attention_mask=None):
        return self.inner(self.wrap(2 * x))


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
