import contextlib
import json
import tempfile

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastatlas
from fastatlas import ActivationCache, after_first_token, cache_activations, collect
from tests.layer.helpers import DIM, rows
from tests.models.helpers import IDS, PADDING, Wrapping, gpt2, hidden, hook_count
from tests.training.helpers import file_size_limit

NAME = "transformer.h.1"
BATCHES = [
    {"input_ids": IDS, "attention_mask": PADDING},
    {"input_ids": IDS[:2, :5], "attention_mask": PADDING[:2, :5].flip(1)},
    {"input_ids": IDS[:1, :1]},  # which after_first_token leaves no row
    {"input_ids": IDS.flip(0)},
]


def whole(cache):
    return [torch.cat(parts) for parts in zip(*cache.shards(), strict=True)]


def same(first, second):
    return all(map(torch.equal, whole(first), whole(second)))


@pytest.mark.parametrize("shard_bytes", [1, 2000, 1 << 20])
def test_each_row_is_the_models_output_at_its_token(tmp_path, shard_bytes):
    model = gpt2()
    cache_activations(model, NAME, iter(BATCHES), tmp_path, mask=after_first_token, shard_bytes=shard_bytes)
    cache = ActivationCache(tmp_path)
    streamed = torch.cat(list(collect(model, NAME, BATCHES, mask=after_first_token)))
    assert torch.equal(torch.cat([*cache, *cache]), streamed.repeat(2, 1))
    assert (cache.n_rows, cache.dim, cache.n_sequences, hook_count(model)) == (len(streamed), DIM, 9, 0)
    states = [state for batch in BATCHES for state in hidden(model, **batch)]
    ids = [
        sequence
        for batch in BATCHES
        for sequence in batch["input_ids"].where(batch.get("attention_mask", torch.ones(1)) == 1, -1)
    ]
    for number, sequence in enumerate(ids):
        without_first = sequence.where((sequence >= 0).cumsum(0) > 1, -1)
        assert torch.equal(cache.tokens(number), without_first)
    for row, token, sequence, position in zip(*whole(cache), strict=True):
        assert torch.equal(row, states[sequence][position]) and token == ids[sequence][position] >= 0


@given(st.lists(st.integers(0, 5), min_size=1).filter(any), st.integers(1, 500), st.data())
def test_any_rows_can_be_taken(sizes, shard_bytes, data):
    x = rows(sum(sizes)).bfloat16()
    chosen = torch.tensor(data.draw(st.lists(st.integers(0, len(x) - 1))), dtype=torch.int64)
    with tempfile.TemporaryDirectory() as folder:
        cache = cache_activations(nn.Identity(), "", x.split(sizes), folder, shard_bytes=shard_bytes)
        assert torch.equal(cache.take(chosen), x[chosen])
        _, tokens, sequences, positions = whole(cache)
    assert (tokens == -1).all() and sequences.tolist() == list(range(len(x))) and not positions.any()


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(50, DIM), nn.TransformerEncoderLayer(DIM, 2, 4, dropout=0)

    def forward(self, tokens, padding):
        return self.block(self.embed(tokens.T), src_key_padding_mask=padding == 0)


def test_tokens_are_found_in_other_layouts(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=DIM, d_kv=3, d_ff=4, num_layers=1, num_heads=2)
    t5 = transformers.T5Model(config)
    both = {"input_ids": IDS, "attention_mask": PADDING, "decoder_input_ids": IDS - 1}
    everything = torch.ones_like(PADDING)
    cases = [
        (t5, "encoder.block.0", both, IDS, PADDING),
        (t5, "decoder.block.0", both, IDS - 1, everything),
        (nn.Sequential(nn.Embedding(50, DIM), nn.Flatten(0, 1)), "1", IDS, IDS, everything),
        (SequenceFirst(), "block", (IDS, PADDING), IDS, PADDING),
    ]
    for number, (model, name, batch, ids, real) in enumerate(cases):
        _, tokens, *places = whole(cache_activations(model, name, [batch], tmp_path / str(number)))
        assert torch.equal(tokens, ids[real == 1]) and torch.equal(torch.stack(places, 1), real.nonzero())


def test_it_resumes_and_grows_and_reruns_only_its_first_and_last_batches(tmp_path):
    model, calls = gpt2(), []
    expected = cache_activations(model, NAME, BATCHES, tmp_path / "unbroken")
    model.register_forward_pre_hook(lambda *_: calls.append(1))

    def interrupted():
        yield from BATCHES[:2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache_activations(model, NAME, interrupted(), tmp_path / "cache")
    with pytest.raises(ValueError, match="unfinished"):
        ActivationCache(tmp_path / "cache")
    assert cache_activations(model, NAME, BATCHES[:3], tmp_path / "cache").n_sequences == 6
    for _ in range(2):
        assert same(cache_activations(model, NAME, BATCHES, tmp_path / "cache"), expected)
    assert len(calls) == len(BATCHES) + 3 * 2


def test_a_lost_shard_is_written_again_and_never_mixed_with_the_old(tmp_path):
    model, batches = Wrapping(), rows(10, 3).split(2)
    expected = whole(cache_activations(model, "inner", batches, tmp_path, shard_bytes=1))
    (tmp_path / "shard-000001.safetensors").unlink()
    with pytest.raises(ValueError, match="must be finite"):
        cache_activations(model, "inner", [*batches[:3], batches[3] * torch.nan], tmp_path)
    with pytest.raises(ValueError, match="unfinished"):
        ActivationCache(tmp_path)
    for _ in range(2):
        assert all(map(torch.equal, whole(cache_activations(model, "inner", batches, tmp_path)), expected))


def test_a_full_disk_loses_no_shard(tmp_path):
    batches = [rows(2, 3), rows(50, 9), rows(1, 4)]
    with file_size_limit(4000), pytest.raises(OSError, match=r"shard-000001.*earlier shards are intact"):
        cache_activations(Wrapping(), "inner", batches, tmp_path, shard_bytes=1)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["cache.json", "shard-000000.safetensors"]
    cache = cache_activations(Wrapping(), "inner", batches, tmp_path)
    assert torch.equal(torch.cat(list(cache)), 2 * torch.cat([batch.flatten(0, 1) for batch in batches]))


def test_another_run_is_refused_and_changes_nothing(tmp_path):
    model, tuned = gpt2(), gpt2()
    tuned.transformer.h[0].mlp.c_fc.weight.data[0] += 1e-3
    cache_activations(model, NAME, BATCHES, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, mask, message in [
        ((tuned, NAME, BATCHES), None, "other rows than the model now gives"),
        ((model, "transformer.h.0", BATCHES), None, f"module_name '{NAME}', got 'transformer.h.0'"),
        ((model, NAME, BATCHES), after_first_token, "other rows"),
        ((model, NAME, BATCHES[::-1]), None, "same order"),
        ((model, NAME, BATCHES[:2]), None, "fewer"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache_activations(*arguments, tmp_path, mask=mask)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_bad_input(tmp_path):
    x = rows(3, 7)
    spoilt = x.clone()
    spoilt[1, 5, 0] = torch.nan
    for batches, message in [
        ([], "at least one row"),
        ([x, x[..., :2]], f"D = {DIM} and dtype torch.float32 in every batch, got 2"),
        ([x, spoilt], "sequence 4 at position 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache_activations(Wrapping(), "inner", batches, tmp_path)
    cache = cache_activations(Wrapping(), "inner", [x, (spoilt, PADDING)], tmp_path)
    with pytest.raises(IndexError, match=r"\[0, 6\), got 6"):
        cache.tokens(6)
    with pytest.raises(IndexError, match=r"\[0, 34\), got -1"):
        cache.take(torch.tensor([3, -1]))
    with pytest.raises(FileNotFoundError, match="must hold a cache"):
        ActivationCache(tmp_path / "nothing")
    manifest, shard = tmp_path / "cache.json", tmp_path / "shard-000001.safetensors"
    with pytest.raises(NotADirectoryError):
        cache_activations(Wrapping(), "inner", [x], manifest)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"shard-000001\.safetensors is truncated"):
        ActivationCache(tmp_path)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        ActivationCache(tmp_path)


def test_fit_reads_it(tmp_path):
    angles = torch.rand(2000) * 2 * torch.pi
    batches = torch.stack([angles.cos(), angles.sin()], 1).split(500)
    cache = cache_activations(Wrapping(), "inner", batches, tmp_path, shard_bytes=1)
    assert fastatlas.fit(cache, 1, steps=0, progress=False).topology.betti == (1, 1, 0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM), nn.Tanh(), nn.Linear(DIM, DIM)).eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight[3, 1].add_(0.01),
        lambda model: model[1].running_mean.add_(0.01),
        lambda model: setattr(model[1], "eps", 0.1),
        lambda model: model[0].register_forward_hook(lambda module, inputs, output: output + 0.01),
        lambda model: model.__setitem__(2, nn.Hardtanh()),
    ],
    ids=["one weight", "a buffer", "an attribute", "a hook", "a module"],
)
def test_any_change_to_the_models_effect_is_refused(change, tmp_path):
    model, batches = network(), rows(12).split(3)
    cache_activations(model, "3", batches, tmp_path)
    with torch.no_grad():
        change(model)
    with pytest.raises(ValueError, match="other rows than the model now gives"):
        cache_activations(model, "3", batches, tmp_path)


def test_a_change_after_the_module_keeps_the_cache(tmp_path):
    model, batches = network(), rows(12).split(3)
    expected = whole(cache_activations(model, "1", batches, tmp_path))
    model[3].reset_parameters()
    assert all(map(torch.equal, whole(cache_activations(model, "1", batches, tmp_path)), expected))


class TakesArrays(Wrapping):
    def forward(self, x):
        return self.inner(torch.as_tensor(x))


@pytest.mark.parametrize("shard_bytes", [1, 1 << 20])
@pytest.mark.parametrize("what", ["tensor", "array", "mask"])
def test_a_change_to_a_batch_in_the_middle_is_refused(what, shard_bytes, tmp_path):
    x = rows(15)

    def cache(x, hidden=torch.inf):
        batches = [batch.numpy() if what == "array" else batch for batch in x.split(3)]
        options = {"mask": lambda x: torch.as_tensor(x)[:, 0] != hidden, "shard_bytes": shard_bytes}
        return cache_activations(TakesArrays(), "inner", batches, tmp_path, **options)

    assert cache(x).n_rows == cache(x).n_rows == 15
    with pytest.raises(ValueError, match="Use another folder"):
        cache(x, hidden=x[7, 0]) if what == "mask" else cache(x.index_fill(0, torch.tensor(7), 0))


def test_no_changed_bit_in_a_shard_goes_unnoticed(tmp_path):
    cache_activations(nn.Embedding(50, 2), "", [IDS[:2, :2]], tmp_path)
    path = tmp_path / "shard-000000.safetensors"
    content, expected = path.read_bytes(), [part.clone() for part in whole(ActivationCache(tmp_path))]
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(ValueError, match=path.name):
            whole(ActivationCache(tmp_path))
    path.write_bytes(content)
    assert all(map(torch.equal, whole(ActivationCache(tmp_path)), expected))


@pytest.mark.parametrize("source", ["other/shard-000001", "own/shard-000000"])
def test_a_shard_from_elsewhere_is_named(source, tmp_path):
    for name in ("other", "own"):
        cache = cache_activations(nn.Identity(), "", rows(6).split(2), tmp_path / name, shard_bytes=1)
    (tmp_path / "own/shard-000001.safetensors").write_bytes((tmp_path / f"{source}.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"shard-000001\.safetensors belongs to another"):
        ActivationCache(tmp_path / "own")
    with pytest.raises(ValueError, match=r"shard-000001\.safetensors is damaged"):
        cache.take(torch.tensor([2]))  # it was opened before the change


@pytest.mark.parametrize("after", [0, 1])
def test_a_second_writer_is_refused(after, tmp_path):
    """The second call starts when the first has taken `after` batches. Whichever writes first goes on."""
    own, other = rows(4).split(2), rows(4, seed=1).split(2)
    busy = pytest.raises(RuntimeError, match="Another call of cache_activations is writing")

    def batches():
        yield from own[:after]
        with busy if after else contextlib.nullcontext():
            cache_activations(nn.Identity(), "", other, tmp_path)
        yield from own[after:]

    with contextlib.nullcontext() if after else busy:
        cache_activations(nn.Identity(), "", batches(), tmp_path)
    assert torch.equal(*ActivationCache(tmp_path), torch.cat(own if after else other))


def test_masked_tokens_are_in_no_file(tmp_path):
    secret = 0x5EC4E7
    ids = torch.tensor([[1, secret, 2], [secret, 3, 4]])

    class Model(Wrapping):
        def forward(self, input_ids):
            return self.inner(input_ids[..., None].float())

    cache = cache_activations(Model(), "inner", [ids], tmp_path, mask=lambda ids: ids != secret)
    assert cache.tokens(0).tolist() == [1, -1, 2]
    assert not any(secret.to_bytes(4, "little") in path.read_bytes() for path in tmp_path.iterdir())
