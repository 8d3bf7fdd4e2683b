import collections
import html.parser
import json
import os
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastatlas import cache_activations, describe, read_topology
from fastatlas.analysis.description import tallies
from tests.layer.helpers import CHARTS, DIM, formula, make, overlap_of, routing, rows

WORDS = ["</script>", "<b>", "&amp;", "\n", "שלום", "<!--", "$data", '"\\', "\u202e", "\ud800", " cat", "😀"]
IDS = torch.randint(len(WORDS), (40, 20), generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(20) < torch.arange(40)[:, None] % 15 + 6


class Words:
    def decode(self, ids):
        return "".join(WORDS[token_id] for token_id in ids)


class Model(nn.Module):
    """A row is its token's vector, and a little of all the earlier ones."""

    def __init__(self, n_tokens=None):
        super().__init__()
        self.table, self.out = rows(n_tokens or len(WORDS)), nn.Identity()

    def forward(self, input_ids, attention_mask=None):
        vectors = self.table[input_ids]
        return self.out(vectors + 0.1 * vectors.cumsum(1))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    batches = [
        {"input_ids": i, "attention_mask": m} for i, m in zip(IDS.split(8), PADDING.split(8), strict=True)
    ]
    return cache_activations(Model(), "out", batches, tmp_path_factory.mktemp("cache"), shard_bytes=4000)


X, TOKENS, PLACES = Model()(IDS)[PADDING], IDS[PADDING], PADDING.nonzero()


def check_entry(entry, own, values, coordinates):
    """`own` flags its rows, and the lowest of `values` is its best example."""
    assert (entry.n_rows, entry.share) == (own.sum(), int(own.sum()) / len(X))
    counts = collections.Counter(WORDS[token] for token in TOKENS[own])
    assert dict(entry.tokens) == counts and [n for _, n in entry.tokens] == sorted(counts.values())[::-1]
    if own.any():
        assert abs(entry.examples[0].value) == pytest.approx(abs(float(values[own].min())), rel=1e-4)
    for before, token, after, sequence, position, value in entry.examples:
        row = PLACES.tolist().index([sequence, position])
        words = [WORDS[token] for token in IDS[sequence][PADDING[sequence]]]
        assert own[row] and value == pytest.approx(abs(float(values[row])), rel=1e-4)
        assert token == words[position] and "".join(words[:position]).endswith(before)
        assert after == "".join(words[position + 1 : position + 5])
    assert len({example[:3] for example in entry.examples}) == len(entry.examples)
    for point, label in zip(entry.coordinates, entry.labels, strict=True):
        distances = (coordinates[own] - torch.from_numpy(point)).norm(dim=1)
        assert label in [WORDS[token] for token in TOKENS[own][distances < 1e-4]]


@routing
@torch.no_grad()
def test_charts_match_a_plain_count(cache, top_k):
    layer = make(top_k=top_k, track_overlap=True)
    description = describe(layer, cache, tokenizer=Words())
    assert layer.training and layer.overlap.count == 0 and description.features == ()
    main, W = formula(layer, X)[1].argmax(1), overlap_of(layer, X)
    nerve = read_topology(W).nerve
    assert len(description.charts) == CHARTS
    for chart, entry in enumerate(description.charts):
        codes = layer.encode(X)[:, chart]
        check_entry(entry, main == chart, (layer.decode(codes, chart) - X).norm(dim=1), codes)
        assert len(entry.labels) == min(entry.n_rows, 128)
        relative = W[chart] / W.diagonal().clamp(max=W[chart, chart])
        others = {other: float(r) for other, r in enumerate(relative) if other != chart and r > 1e-3}
        assert dict(entry.neighbours) == pytest.approx(others, rel=1e-4)
        live = [sorted([chart, other]) for other in others if {chart, other} <= set(nerve.charts)]
        assert all(edge in nerve.edges.tolist() for edge in live)


@torch.no_grad()
def test_features_match_a_plain_count(cache):
    layer = make(n_features=16, feature_k=3)
    values, indices = layer.features(X)
    dense, main = torch.zeros(len(X), 16).scatter(1, indices, values), layer.route(X).main
    for entry, column in zip(describe(layer, cache, tokenizer=Words()).features, dense.T, strict=True):
        check_entry(entry, column > 0, -column, column[:, None])
        homes = collections.Counter(main[column > 0].tolist())
        assert dict(entry.neighbours) == {chart: n / entry.n_rows for chart, n in homes.items()}


def test_without_a_tokenizer_or_without_tokens(cache, tmp_path):
    example = describe(make().bfloat16(), cache).charts[0].examples[0]
    assert int(example.token) == IDS[example.sequence, example.position]
    description = describe(make(), cache_activations(nn.Identity(), "", [rows(30, 2)], tmp_path / "cache"))
    assert sum(chart.n_rows for chart in description.charts) == 60
    assert all(not c.tokens and len(c.examples) == min(c.n_rows, 6) for c in description.charts)


def test_a_character_of_several_tokens_stays_whole(tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a"], show_progress=False)
    ids = torch.tensor([tokenizer.encode("é😀").ids])
    cache = cache_activations(Model(300), "out", [ids], tmp_path)
    examples = [e for chart in describe(make(), cache, tokenizer=tokenizer).charts for e in chart.examples]
    assert {e.token for e in examples if e.position >= 2} == {"😀"}
    assert {"".join(e[:3]) for e in examples if e.position >= 1} == {"é😀"}


@given(st.integers(0, 1000), st.integers(1, 12), st.integers(1, 300))
def test_tallies_keep_their_bounds(seed, capacity, batch):
    rng = np.random.default_rng(seed)
    owners, items, scores = rng.integers(4, size=2000), rng.zipf(1.5, 2000) % 999, rng.random(2000)
    records = np.rec.fromarrays([np.arange(2000)], names="row")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tallies, "_WAITING", 64)
        commonest, best = tallies.Commonest(5, capacity), tallies.Best(5, capacity)
        for start in range(0, 2000, batch):
            part = slice(start, start + batch)
            commonest.add(owners[part], items[part])
            best.add(owners[part], scores[part], records[part])
    for owner, (found, kept) in enumerate(zip(commonest.top(999), best.by_owner(), strict=True)):
        own = np.flatnonzero(owners == owner)
        for item, count in collections.Counter(items[own].tolist()).items():
            assert count - len(own) / (capacity + 1) <= dict(found).get(item, 0) <= count
        assert kept["row"].tolist() == own[np.argsort(-scores[own])[:capacity]].tolist()


def test_memory_does_not_grow_with_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tallies, "_WAITING", 4096)
    peaks = []
    for n_batches in (4, 4, 40):
        batches = torch.randint(50_000, (n_batches, 100, 50))
        cache = cache_activations(
            Model(50_000), "out", list(batches), tmp_path / str(len(peaks)), shard_bytes=1
        )
        tracemalloc.start()
        describe(make(), cache)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_bad_input(cache, tmp_path):
    with pytest.raises(TypeError, match=r"cache must be an ActivationCache.*got Tensor"):
        describe(make(), X)
    with pytest.raises(TypeError, match="tokenizer must have a decode method, got str"):
        describe(make(), cache, tokenizer="gpt2")
    with pytest.raises(ValueError, match=f"width, {DIM}, got 2"):
        describe(make(), cache_activations(nn.Identity(), "", [torch.ones(3, 2)], tmp_path / "narrow"))
    with pytest.raises(IsADirectoryError, match="path must name a file"):
        describe(make(), cache).save_html(tmp_path)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = collections.Counter(), collections.defaultdict(list)
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        assert all(value.startswith("#") for name, value in attributes if name in ("src", "href"))

    def handle_data(self, text):
        self.texts[self.lasttag].append(text)


@pytest.fixture
def saved(cache, tmp_path):
    description = describe(make(n_features=16, feature_k=3), cache, tokenizer=Words())
    path = tmp_path / "new" / "atlas.html"
    for _ in range(2):
        description.save_html(path)
    assert [*tmp_path.rglob("*")] == [path.parent, path]
    return description, path


def test_the_page_holds_tokens_as_data(saved):
    description, path = saved
    page = Page(path.read_text(encoding="utf-8"))
    assert page.tags["script"] == 2 and not page.tags["b"]
    data = json.loads(page.texts["script"][0])
    assert [dict(c["tokens"]) for c in data["chart"]] == [dict(c.tokens) for c in description.charts]
    assert {text for chart in data["chart"] for text, _ in chart["tokens"]} == set(WORDS)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_tokens_as_text(saved, tmp_path):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    command += [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(
        [*command, "--dump-dom", f"{saved[1].as_uri()}#feature-3"], capture_output=True, timeout=120
    )
    page = Page(shown.stdout.decode(errors="replace"))
    assert page.texts["h2"] == ["Feature 3"] and page.tags["script"] == 2 and not page.tags["b"]
    assert {"</script>", "<b>", "&amp;", "↵", "שלום"} <= set(page.texts["bdi"])
