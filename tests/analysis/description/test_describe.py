import collections
import html.parser
import json
import tracemalloc
import types

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from torch import nn

from fastatlas import AtlasAutoencoder, cache_activations, describe, read_topology
from fastatlas.analysis.description import summaries, tallies
from fastatlas.analysis.description.page.positions import map_positions
from tests.layer.helpers import CHARTS, DIM, formula, make, overlap_of, ring, routing, rows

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


def row_of(example):
    return PLACES.tolist().index([example.sequence, example.position])


def check_entry(entry, own, values, coordinates):
    """`own` flags its rows, and the lowest of `values` is its best example."""
    assert (entry.n_rows, entry.share) == (own.sum(), int(own.sum()) / len(X))
    counts = collections.Counter(WORDS[token] for token in TOKENS[own])
    assert dict(entry.tokens) == counts and [n for _, n in entry.tokens] == sorted(counts.values())[::-1]
    if own.any():
        assert abs(entry.examples[0].value) == pytest.approx(abs(float(values[own].min())), rel=1e-4)
        assert entry.ranges == pytest.approx(
            torch.stack(coordinates[own].aminmax(dim=0), 1).numpy(), abs=1e-4
        )
    else:
        assert np.isnan(entry.ranges).all()
    for before, token, after, sequence, position, value in (*entry.examples, *entry.sample):
        row = PLACES.tolist().index([sequence, position])
        words = [WORDS[token] for token in IDS[sequence][PADDING[sequence]]]
        assert own[row] and value == pytest.approx(abs(float(values[row])), rel=1e-4)
        assert token == words[position] and "".join(words[:position]).endswith(before)
        assert after == "".join(words[position + 1 : position + 5])
    assert len({example[:3] for example in entry.examples}) == len(entry.examples)
    for example, point, label in zip(entry.sample, entry.coordinates, entry.labels, strict=True):
        row = row_of(example)
        assert label == WORDS[TOKENS[row]] and (coordinates[row] - torch.from_numpy(point)).norm() < 1e-4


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
        assert len({example.token for example in entry.examples}) == min(len(entry.tokens), 6)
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
        peaks = {WORDS[token]: float(column[token == TOKENS].max()) for token in TOKENS[column > 0]}
        assert {label: row.value for label, row in entry.strongest} == pytest.approx(peaks, rel=1e-4)
        assert [row.value for _, row in entry.strongest] == pytest.approx(
            sorted(peaks.values())[::-1], rel=1e-4
        )
        assert all(row.token == label for label, row in entry.strongest)
        homes = collections.Counter(main[column > 0].tolist())
        assert dict(entry.neighbours) == {chart: n / entry.n_rows for chart, n in homes.items()}


@torch.no_grad()
def test_a_charts_features_match_a_plain_count(cache):
    layer = make(n_features=64, feature_k=8)
    values, indices = layer.features(X)
    active, main = torch.zeros(len(X), 64).scatter(1, indices, values) > 0, layer.route(X).main
    for chart in describe(layer, cache).charts:
        counts = active[main == chart.index].sum(0).tolist()
        shares = {feature: count / chart.n_rows for feature, count in enumerate(counts) if count}
        assert dict(chart.features).items() <= shares.items()
        assert [share for _, share in chart.features] == sorted(shares.values(), reverse=True)[:16]


def test_tokens_match_a_plain_count(cache):
    layer = make()
    main = formula(layer, X)[1].argmax(1)
    counts = collections.Counter(zip([WORDS[token] for token in TOKENS], main.tolist(), strict=True))
    pairs = describe(layer, cache, tokenizer=Words()).tokens
    assert {(pair.token, pair.chart): pair.n_rows for pair in pairs} == counts
    assert [pair.n_rows for pair in pairs] == sorted(counts.values(), reverse=True)
    for pair in pairs:
        assert pair.n_token_rows == (WORDS.index(pair.token) == TOKENS).sum() and pair.examples
        assert all(row.token == pair.token and main[row_of(row)] == pair.chart for row in pair.examples)


def test_a_token_that_is_common_in_no_chart_is_found_in_a_long_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tallies, "_WAITING", 256)
    ids = torch.randint(1, 1000, (10, 20, 50), generator=torch.Generator().manual_seed(0))
    ids[0, 0, 7] = 0
    model, layer = Model(1000), make()
    cache = cache_activations(model, "out", list(ids), tmp_path, shard_bytes=1)
    (pair,) = (pair for pair in describe(layer, cache).tokens if pair.token == " 0")
    assert pair[1:4] == (layer.route(model(ids[0])[0, 7]).main, 1, 1)
    assert [(row.sequence, row.position) for row in pair.examples] == [(0, 7)]


def test_the_models_name(cache, tmp_path):
    tokenizer = Words()
    assert describe(make(), cache, tokenizer=tokenizer).model_name is None
    tokenizer.name_or_path = "someone/small-model"
    assert describe(make(), cache, tokenizer=tokenizer).model_name == "someone/small-model"
    assert describe(make(), cache, tokenizer=tokenizer, model_name="mine").model_name == "mine"
    tokenizer.name_or_path = str(tmp_path / "private" / "small-model")
    assert describe(make(), cache, tokenizer=tokenizer).model_name == "small-model"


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
    groups, items, scores = rng.integers(4, size=2000), rng.zipf(1.5, 2000) % 999, rng.random(2000)
    records = np.rec.fromarrays([np.arange(2000), items], names="row, item")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tallies, "_WAITING", 64)
        commonest, best = tallies.Commonest(capacity, n_examples=2), tallies.Best(capacity)
        best_items = tallies.Best(capacity, distinct="item")
        for start in range(0, 2000, batch):
            part = slice(start, start + batch)
            commonest.add(groups[part], items[part], records[part])
            best.add(groups[part], scores[part], records[part])
            best_items.add(groups[part], scores[part], records[part])
    for group in range(5):
        own, found = np.flatnonzero(groups == group), commonest.top(999).get(group, [])
        for item, count in collections.Counter(items[own].tolist()).items():
            assert count - len(own) / (capacity + 1) <= dict(found).get(item, 0) <= count
        for item, count in found:
            examples = commonest.examples(group, item)["row"]
            assert len(examples) == min(count, 2) and set(examples) <= set(own[items[own] == item])
        ranked = own[np.argsort(-scores[own])]
        assert best.of(group)["row"].tolist() == ranked[:capacity].tolist()
        firsts = np.sort(np.unique(items[ranked], return_index=True)[1])
        assert best_items.of(group)["row"].tolist() == ranked[firsts][:capacity].tolist()


@given(st.integers(0, 1000), st.integers(1, 60))
def test_groups_that_share_their_counters_keep_their_bound(seed, total_capacity):
    rng = np.random.default_rng(seed)
    groups, items = rng.zipf(1.5, (2, 2080)) % 999
    records = np.rec.fromarrays([groups, items], names="group, item")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tallies, "_WAITING", 64)
        commonest = tallies.Commonest(8, n_examples=1, total_capacity=total_capacity)
        for part in np.split(records, 32):  # so each part is merged at once
            commonest.add(part["group"], part["item"], part)
    found = {(group, item): count for group, top in commonest.top(999).items() for item, count in top}
    assert len(found) == total_capacity
    assert all(commonest.examples(*pair).tolist() == [pair] for pair in found)
    for pair, count in collections.Counter(records.tolist()).items():
        most_missed = (groups == pair[0]).sum() / 8 + len(records) / total_capacity
        assert count - most_missed <= found.get(pair, 0) <= count


@pytest.mark.slow
def test_memory_does_not_grow_with_the_cache(tmp_path, monkeypatch):
    """Each distinct token takes memory, so even the short cache has them all."""
    monkeypatch.setattr(tallies, "_WAITING", 4096)
    peaks = []
    for n_batches in (4, 4, 40):
        batches = torch.randint(600, (n_batches, 100, 50))
        cache = cache_activations(Model(600), "out", list(batches), tmp_path / str(len(peaks)), shard_bytes=1)
        tracemalloc.start()
        describe(make(), cache)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.slow
def test_a_longer_cache_takes_only_a_count_for_each_new_token(tmp_path, monkeypatch):
    """The vocabulary has a real size. The fixed allowances are cut, so that the short cache fills them."""
    monkeypatch.setattr(tallies, "_WAITING", 4096)
    monkeypatch.setattr(summaries, "_QUOTED_ROWS", 1024)
    torch.manual_seed(0)
    peaks, n_tokens = [], []
    for n_batches in (4, 4, 80):  # the first run pays for imports
        batches = torch.randint(50_000, (n_batches, 100, 50))
        folder = tmp_path / str(len(peaks))
        cache = cache_activations(Model(50_000), "out", list(batches), folder, shard_bytes=1)
        tracemalloc.start()
        describe(make(n_features=16, feature_k=3), cache).save_html(folder / "atlas.html")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        n_tokens.append(len(batches.unique()))
    assert peaks[2] - peaks[1] < 150 * (n_tokens[2] - n_tokens[1])


def test_bad_input(cache, tmp_path):
    with pytest.raises(TypeError, match=r"cache must be an ActivationCache.*got Tensor"):
        describe(make(), X)
    with pytest.raises(TypeError, match="tokenizer must have a decode method, got str"):
        describe(make(), cache, tokenizer="gpt2")
    with pytest.raises(ValueError, match=f"width, {DIM}, got 2"):
        describe(make(), cache_activations(nn.Identity(), "", [torch.ones(3, 2)], tmp_path / "narrow"))
    with pytest.raises(TypeError, match="model_name must be a string or None, got Model"):
        describe(make(), cache, model_name=Model())
    broken = make()
    broken.dec_bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"the layer's output must be finite.*position 0 of sequence 0"):
        describe(broken, cache)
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
    pairs = [(data["labels"][label], chart, n_rows) for label, chart, n_rows, *_ in data["pairs"]]
    assert pairs == [pair[:3] for pair in description.tokens]
    assert set(data["labels"]) == set(WORDS)


def test_the_page_holds_no_masked_token(tmp_path):
    class Tagged:
        def decode(self, ids):
            return "".join(f" word{token_id}x" for token_id in ids)

    cache = cache_activations(Model(), "out", [IDS], tmp_path / "cache", mask=lambda ids: ids % 3 > 0)
    description = describe(make(n_features=16, feature_k=3), cache, tokenizer=Tagged())
    description.save_html(tmp_path / "atlas.html")
    text = (tmp_path / "atlas.html").read_text(encoding="utf-8")
    assert [f"word{token_id}x" in text for token_id in range(12)] == [False, True, True] * 4


def test_the_map_draws_a_ring_of_charts_as_a_loop_that_never_crosses_itself(tmp_path):
    torch.manual_seed(0)
    points, layer = ring(2000), AtlasAutoencoder(3, 24, 1)
    layer.initialize(points)
    charts = describe(layer, cache_activations(nn.Identity(), "", [points], tmp_path)).charts
    main = layer.route(points).main
    means = torch.stack([points[main == chart].mean(0) for chart in range(24)])
    around = map_positions(charts)[torch.atan2(means[:, 1], means[:, 0]).argsort()] @ [1, 1j]
    steps = np.roll(around, -1) - around
    # [i, j]: on which side of step i chart j lies, and then whether step j crosses the line of step i
    sides = np.sign(((around - around[:, None]) / steps[:, None]).imag.round(9))
    crosses = sides * np.roll(sides, -1, axis=1) < 0
    assert not (crosses & crosses.T).any()
    assert np.abs(steps).max() < 0.35


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(0, 3))
def test_charts_lie_apart_on_the_map_however_few_overlap(seed, n_charts, n_neighbours):
    rng = np.random.default_rng(seed)
    charts = []
    for index in range(n_charts):
        others = set(rng.integers(n_charts + 2, size=n_neighbours).tolist()) - {index}  # some are not drawn
        charts.append(types.SimpleNamespace(index=index, neighbours=[(other, 0.1) for other in others]))
    positions = map_positions(charts)
    assert positions.shape == (n_charts, 2) and positions.min() >= 0 and positions.max() <= 1
    assert (pdist(positions) > 0.4 / n_charts**0.5).all()
