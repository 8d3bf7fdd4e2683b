"""The page in Chromium, opened from a file, as a reader uses it."""

import collections
import dataclasses
import itertools
import re
import shutil
import types

import numpy as np
import pytest
import tokenizers
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

from fastatlas import AtlasAutoencoder, cache_activations, describe
from fastatlas.analysis.description.page import contents
from tests.layer.helpers import formula

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

MARKUP = ["</script>", "<b>", "&amp;", "<img src=x onerror=alert(1)>", "<!--", "$data", "שלום"]
WORDS = [
    " the",
    "the",
    " list",
    " class",
    " tuple",
    " tuples",
    " tu",
    "ring",
    *MARKUP,
    "\n",
    "\u202e",
    "\ud800",
]
WORDS += [f" word{number}" for number in range(150)]
DIM, CHARTS, CHART_DIM, FEATURES = 12, 8, 6, 16
DEAD_CHART = DEAD_FEATURE = 5


class Words:
    def decode(self, ids):
        return "".join(WORDS[token_id] for token_id in ids)


class Model(nn.Module):
    """A row is its token's vector, and a part of the one before it. So a token lies in several charts."""

    def __init__(self, n_tokens):
        super().__init__()
        self.table, self.out = torch.randn(n_tokens, DIM), nn.Identity()

    def forward(self, input_ids):
        vectors = self.table[input_ids]
        return self.out(vectors + 0.5 * vectors.roll(1, 1))


def saved(description, folder):
    description.save_html(folder / "atlas.html")
    return (folder / "atlas.html").as_uri()


@pytest.fixture(scope="module")
@torch.no_grad()
def atlas(tmp_path_factory):
    """A page, with the truth about its rows."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("page"), Model(len(WORDS))
    ids = torch.multinomial(1 / torch.arange(8.0, 8 + len(WORDS)), 3000, replacement=True).view(-1, 30)
    ids[0, 10:12] = torch.tensor([WORDS.index(" tu"), WORDS.index("ring")])
    ids[ids == WORDS.index(" tuple")] = 0
    ids[1, 5] = WORDS.index(" tuple")  # too rare to be among any chart's commonest
    rows = model(ids).flatten(0, 1)
    layer = AtlasAutoencoder(DIM, CHARTS, CHART_DIM, n_features=FEATURES, feature_k=2)
    layer.initialize(rows)
    layer.gate.centres[DEAD_CHART] += 100
    layer.dictionary.enc_bias[DEAD_FEATURE] = -100
    cache = cache_activations(model, "out", [ids], folder / "cache")
    description = describe(layer, cache, tokenizer=Words(), model_name="<i>tiny</i>")
    words = [WORDS[token_id] for token_id in ids.flatten()]
    main = formula(layer, rows)[1].argmax(1).tolist()
    truth = {"rows": rows, "words": words, "main": main, "layer": layer, "cache": cache}
    return types.SimpleNamespace(url=saved(description, folder), description=description, **truth)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A tab in which an error, a dialog, or a request for anything but the page fails the test."""
    tab, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("console", lambda message: faults.append(message))
    tab.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    tab.on("request", lambda request: request.is_navigation_request() or faults.append(request))
    yield tab
    tab.context.close()
    assert not faults


def visit(page, url, title):
    page.goto(url)
    expect(page.locator("h1")).to_contain_text(title)
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def n_overlapping(labels):
    boxes = labels.evaluate_all("(labels) => labels.map((label) => label.getBoundingClientRect().toJSON())")
    return sum(
        a["left"] < b["right"]
        and b["left"] < a["right"]
        and a["top"] < b["bottom"]
        and b["top"] < a["bottom"]
        for a, b in itertools.combinations(boxes, 2)
    )


def charts_of(atlas, *words):
    return collections.Counter(c for c, word in zip(atlas.main, atlas.words, strict=True) if word in words)


def test_it_opens_on_a_labelled_map_and_defines_its_words(atlas, page):
    visit(page, atlas.url, "An atlas of <i>tiny</i>")
    assert {"Row", "Chart", "Coordinate", "Overlap", "Feature"} <= set(page.locator("dt").all_inner_texts())
    expect(page.locator(".map circle")).to_have_count(CHARTS - 1)
    expect(page.locator(".map .label")).to_have_count(CHARTS - 1)
    expect(page.locator("figcaption")).to_contain_text("Not drawn: 1 chart with no rows")
    assert n_overlapping(page.locator(".map .label")) == 0

    chart = charts_of(atlas, " the").most_common(1)[0][0]
    node = page.locator(f".map a[href='#chart-{chart}']")
    expect(node).to_contain_text("·the")
    node.locator("circle").click()
    expect(page.locator("h1")).to_contain_text(f"Chart {chart}")


def test_nothing_covers_the_charts_in_the_corners_of_the_map(atlas, page, tmp_path, monkeypatch):
    places = np.array([(0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0), (0.5, 0.5), (0.5, 1)])
    monkeypatch.setattr(contents, "map_positions", lambda _: places)
    visit(page, saved(atlas.description, tmp_path), "An atlas")
    expect(page.locator(".map circle")).to_have_count(len(places))
    assert n_overlapping(page.locator(".map circle, .map .label, button")) == 0


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("list", [" list"]),
        ("TUPLE", [" tuple"]),
        ("the", [" the", "the"]),
        ("·the", [" the"]),
        ("lass", [" class"]),
    ],
)
def test_a_search_ranks_the_charts_that_hold_a_word_and_marks_it(atlas, page, query, words):
    visit(page, atlas.url, "An atlas")
    page.get_by_role("searchbox").fill(query)
    truth, listed = charts_of(atlas, *words), []
    for result in section(page, "Charts that hold it").locator(".result").all():
        count = truth[int(result.locator("h3 a").inner_text().removeprefix("Chart "))]
        expect(result).to_contain_text(f"({count} of {truth.total()})")
        assert set(result.locator("mark").all_inner_texts()) == {words[0].strip()}
        assert all(quote in "".join(atlas.words) for quote in unspelled(result.locator(".quote")))
        listed.append(count)
    assert listed == sorted(truth.values(), reverse=True)[:5]


def unspelled(quotes):
    texts = quotes.all_text_contents()
    return [text.replace("↵", "\n").replace("‹202E›", "\u202e").replace("‹D800›", "\ud800") for text in texts]  # noqa: RUF001


def test_a_search_for_a_number_for_several_tokens_and_for_nothing(atlas, page):
    visit(page, atlas.url, "An atlas")
    box, first = page.get_by_role("searchbox"), page.locator(".result").first
    for query, found in [("chart 2", "Chart 2"), ("2", "Chart 2"), ("Feature 3", "Feature 3")]:
        box.fill(query)
        expect(first.locator("h3 a")).to_have_text(found)
    box.fill("turing")
    expect(first.locator(".quote").first).to_contain_text("turing")
    for query, answer in [("chart 999", "No such chart"), ("zebra", "Nothing matches")]:
        box.fill(query)
        expect(page.locator("main")).to_contain_text(answer)


def test_a_search_finds_line_breaks_and_indented_text_as_the_page_shows_them(page, tmp_path):
    text = "if ready:\nx    = start()\nstop()"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text] * 2, show_progress=False)
    ids = torch.tensor([tokenizer.encode(text).ids])
    cache = cache_activations(Model(tokenizer.get_vocab_size()), "out", [ids], tmp_path / "cache")
    description = describe(AtlasAutoencoder(DIM, 1, 1), cache, tokenizer=tokenizer)
    visit(page, saved(description, tmp_path), "An atlas")
    assert r"\x20" * 3 in dict(description.charts[0].tokens)
    expect(page.locator(".glossary")).to_contain_text(r"\x20 is a space")
    box = page.get_by_role("searchbox")
    for query in ("↵", r"\n"):
        box.fill(query)
        expect(section(page, "Charts that hold it")).to_contain_text("(2 of 2)")
    for query in ("()↵stop", "x = start", "x    = start"):
        box.fill(query)
        expect(section(page, "Charts that hold a part of it")).to_be_visible()
    expect(page.locator("mark", has_text="·")).to_have_text("···")


def test_the_keyboard_reaches_a_chart_in_a_few_keys(atlas, page):
    visit(page, atlas.url, "An atlas")
    page.keyboard.type("/class")
    second = page.locator(".result h3 a").nth(1).inner_text()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(f"Chart {charts_of(atlas, ' class').most_common(1)[0][0]}")
    expect(page.locator("h1")).to_be_focused()
    page.keyboard.type("/class")
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_contain_text(second)


def test_back_and_a_copied_address_give_the_same_chart_search_and_axes(atlas, page):
    visit(page, atlas.url, "An atlas")
    page.keyboard.type("/class\n")
    page.get_by_label("Across").select_option(label="Coordinate 5")
    page.get_by_label("Up").select_option(label="Token contrast 1")
    address, title = page.url, page.locator("h1").text_content()

    def check():
        expect(page.locator("h1")).to_have_text(title)
        expect(page.get_by_role("searchbox")).to_have_value("class")
        expect(section(page, "“class” in this chart").locator("mark").first).to_have_text("class")
        expect(page.locator(".axis-name")).to_have_text(["Coordinate 5", "Token contrast 1"])

    neighbour = section(page, "Overlaps").locator("td a").first
    neighbour.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    neighbour.click()
    expect(page.locator("h1")).not_to_have_text(title)
    page.go_back()
    check()
    assert page.evaluate("scrollY") == scrolled > 0
    for earlier in ("Search for “class”", "An atlas"):
        page.go_back()
        expect(page.locator("h1")).to_contain_text(earlier)
    page.goto("about:blank")
    page.goto(address)
    check()


def test_forward_and_a_reload_keep_the_place_in_a_view(atlas, page):
    visit(page, atlas.url, "An atlas")
    page.keyboard.type("/chart 0\n")
    expect(page.locator("h1")).to_contain_text("Chart 0")
    page.evaluate("new Promise((done) => { onscrollend = () => done(); scrollTo(0, 500); })")
    page.go_back()
    expect(page.locator("h1")).to_contain_text("Search")
    for step in (page.go_forward, page.reload):
        step()
        expect(page.locator("h1")).to_contain_text("Chart 0")
        assert page.evaluate("scrollY") == 500


def test_a_search_finds_a_token_that_is_too_rare_to_be_counted(atlas, page, tmp_path):
    """A long cache has more tokens than the page counts, and the features and samples still show some."""
    counted = tuple(pair for pair in atlas.description.tokens if pair.token != " class")
    visit(page, saved(dataclasses.replace(atlas.description, tokens=counted), tmp_path), "An atlas")
    page.get_by_role("searchbox").fill("class")
    expect(page.locator("mark").first).to_have_text("class")
    expect(page.locator("main")).to_contain_text("It is not among the tokens that this page counts")


def test_an_address_that_names_nothing_says_so(atlas, page):
    for view, title in [
        ("chart-999", "chart"),
        ("feature-16", "feature"),
        ("%E0?x", "page"),
        ("chart-8", "chart"),
    ]:
        visit(page, f"{atlas.url}#{view}", f"No such {title}")
    visit(page, f"{atlas.url}#chart-0?x=99&y=constructor", "Chart 0")
    expect(page.locator(".axis-name")).to_have_text(["Coordinate 0", "Coordinate 1"])


@torch.no_grad()
def test_the_plot_has_every_coordinate_and_the_text_at_its_ends_and_under_a_point(atlas, page):
    visit(page, f"{atlas.url}#chart-0?x=5&y=4", "Chart 0")
    options = page.get_by_label("Across").locator("option").all_inner_texts()
    assert options[:CHART_DIM] == [f"Coordinate {number}" for number in range(CHART_DIM)]
    assert page.locator(".plot .label").count() >= 10
    assert n_overlapping(page.locator(".plot text")) == 0

    sample = atlas.description.charts[0].sample
    rows = atlas.rows[[30 * row.sequence + row.position for row in sample]]
    values = atlas.layer.encode(rows, 0)[:, 5]
    lowest, highest = ("".join(sample[row][:3]) for row in (values.argmin(), values.argmax()))
    quotes = unspelled(page.locator(".ends .quote"))
    assert lowest in quotes[:3] and highest in quotes[3:6]
    page.locator(".plot circle").nth(int(values.argmax())).hover(force=True)
    assert unspelled(page.locator(".readout .quote")) == [highest]
    page.locator(".plot svg").press("ArrowLeft")
    assert unspelled(page.locator(".readout .quote")) != [highest]
    expect(page.locator("details h3")).to_have_count(2 * CHART_DIM)


def test_each_of_a_charts_tokens_has_its_own_examples(atlas, page):
    visit(page, f"{atlas.url}#chart-0", "Chart 0")
    rows = section(page, "Tokens").locator("tbody tr")
    expect(rows).to_have_count(6)
    for row in rows.all():
        token = row.locator(".token").inner_text()
        assert set(row.locator("mark").all_inner_texts()) == {token.removeprefix("·")}


@torch.no_grad()
def test_a_feature_has_its_true_range_and_is_listed_by_its_strongest_token(atlas, page):
    values, indices = atlas.layer.features(atlas.rows)
    column = (values * (indices == 3)).sum(1)
    visit(page, f"{atlas.url}#feature-3", "Feature 3")
    shown = re.search(r"from (\S+) to (\S+)\.", page.locator("main > p").inner_text()).groups()
    low, high = map(float, shown)
    assert (low, high) == pytest.approx((float(column[column > 0].min()), float(column.max())), rel=5e-3)
    examples = section(page, "Largest values").locator(".amount").all_inner_texts()
    assert float(examples[0]) == high and all(low <= float(value) <= high for value in examples)

    visit(page, f"{atlas.url}#features", "16 features")
    row = page.locator("tr", has=page.get_by_role("link", name="Feature 3", exact=True))
    expect(row.locator(".token").first).to_have_text(atlas.words[column.argmax()].replace(" ", "·"))


@torch.no_grad()
def test_a_small_chart_lists_the_features_that_are_active_most_often_in_it(atlas, page, tmp_path):
    """With so many charts, most of each feature's rows lie in others."""
    torch.manual_seed(0)
    layer = AtlasAutoencoder(DIM, 64, 2, n_features=FEATURES, feature_k=4)
    layer.initialize(atlas.rows)
    description = describe(layer, atlas.cache)
    chart = min((chart for chart in description.charts if chart.n_rows > 10), key=lambda chart: chart.n_rows)
    values, indices = layer.features(atlas.rows[layer.route(atlas.rows).main == chart.index])
    counts = collections.Counter(indices[values > 0].tolist())

    visit(page, f"{saved(description, tmp_path)}#chart-{chart.index}", f"Chart {chart.index}")
    names = section(page, "Features").locator("td a").all_inner_texts()
    listed = [counts[int(name.removeprefix("Feature "))] for name in names]
    assert listed == sorted(counts.values(), reverse=True)[:6]


def test_tokens_stay_text(atlas, page):
    visit(page, atlas.url, "An atlas")
    for shown in [*MARKUP, "↵"]:
        page.get_by_role("searchbox").fill(shown)
        expect(page.locator("mark").first).to_have_text(shown)
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text("Chart")
        assert page.locator("img, i, main script").count() == 0
        assert "\u202e" not in page.locator("main").inner_text()


VIEWS = {
    "map": "An atlas",
    "search?q=list": "Search",
    "chart-0": "Chart 0",
    "feature-3": "Feature 3",
    "charts": "8 charts",
}


def test_a_narrow_window(atlas, page):
    page.set_viewport_size({"width": 400, "height": 800})
    for view, title in VIEWS.items():
        visit(page, f"{atlas.url}#{view}", title)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        widths = page.locator(".quote:visible, .frame").evaluate_all(
            "(all) => all.map((one) => one.offsetWidth)"
        )
        assert all(width > 320 for width in widths)
        assert n_overlapping(page.locator(".plot text")) == 0


# For each piece of text, its colour and that of what lies behind it.
COLOURS = """() => [...document.querySelectorAll("body :not(script)")]
  .filter((node) => [...node.childNodes].some((child) => child instanceof Text && child.data.trim()))
  .map((node) => {
    let behind = node;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const style = getComputedStyle(node);
    return [node instanceof SVGElement ? style.fill : style.color, getComputedStyle(behind).backgroundColor];
  })"""


def luminance(colour):
    """As the Web Content Accessibility Guidelines define it."""
    channels = torch.tensor([float(part) for part in re.findall(r"\d+", colour)]) / 255
    linear = torch.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return float(linear @ torch.tensor([0.2126, 0.7152, 0.0722]))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(atlas, page, scheme):
    page.emulate_media(color_scheme=scheme)
    for view, title in VIEWS.items():
        visit(page, f"{atlas.url}#{view}", title)
        for text, background in set(map(tuple, page.evaluate(COLOURS))):
            darker, lighter = sorted([luminance(text), luminance(background)])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (view, text, background)
            assert (luminance(background) < 0.5) == (scheme == "dark")


def test_dead_charts_and_features(atlas, page):
    visit(page, f"{atlas.url}#chart-{DEAD_CHART}", f"Chart {DEAD_CHART}")
    expect(page.locator("main")).to_contain_text("This chart has no rows")
    visit(page, f"{atlas.url}#feature-{DEAD_FEATURE}", f"Feature {DEAD_FEATURE}")
    expect(page.locator("main")).to_contain_text("active on no row")
    visit(page, f"{atlas.url}#charts", "8 charts")
    expect(page.locator("tr").last).to_have_text(f"Chart {DEAD_CHART}no rows")


def test_no_features_and_no_tokenizer(atlas, page, tmp_path):
    layer = AtlasAutoencoder(DIM, 4, 2)
    layer.initialize(atlas.rows)
    url = saved(describe(layer, atlas.cache), tmp_path)
    visit(page, url, "An atlas of a model's activations")
    expect(page.locator("main")).to_contain_text("Tokens are shown as their ids")
    assert "feature" not in page.locator("body").inner_text().lower()
    page.keyboard.type("/12\n")
    expect(section(page, "“12” in this chart").locator("mark").first).to_have_text("12")
    for view in ("features", "feature-0"):
        visit(page, f"{url}#{view}", "No such feature")
        expect(page.locator("main")).to_contain_text("This atlas has no features")


def test_one_chart_of_one_coordinate_on_one_row_with_no_token(page, tmp_path):
    cache = cache_activations(nn.Identity(), "", [torch.ones(1, DIM)], tmp_path / "cache")
    visit(page, saved(describe(AtlasAutoencoder(DIM, 1, 1), cache), tmp_path), "An atlas")
    page.locator(".map circle").click()
    expect(section(page, "Examples")).to_contain_text("Sequence 0, position 0")
    expect(page.locator(".axis-name")).to_have_text(["Coordinate 0", "Reconstruction error"])
    page.get_by_role("searchbox").fill("list")
    expect(page.locator("main")).to_contain_text("These rows have no tokens")


@torch.no_grad()
def test_4096_charts_build_only_what_is_in_view(page, tmp_path):
    torch.manual_seed(0)
    model, ids = Model(len(WORDS)), torch.randint(len(WORDS), (256, 32))
    layer = AtlasAutoencoder(DIM, 4096, 2, top_k=4)
    layer.gate.centres.copy_(model(ids).flatten(0, 1)[::2])
    description = describe(
        layer, cache_activations(model, "out", [ids], tmp_path / "cache"), tokenizer=Words()
    )
    url = saved(description, tmp_path)

    visit(page, url, "An atlas")
    nodes, labels = page.locator(".map circle"), page.locator(".map .label")
    n_dots = page.locator(".map .dots").get_attribute("d").count("M")
    assert nodes.count() == 400 and 400 + n_dots == sum(chart.n_rows > 0 for chart in description.charts)
    assert labels.count() > 30 and n_overlapping(labels) == 0
    for _ in range(4):
        page.get_by_label("Zoom in").click()
    assert 0 < nodes.count() == labels.count() < 100
    in_view = nodes.first.get_attribute("cx")
    page.locator(".map").drag_to(page.locator(".map"), target_position={"x": 100, "y": 100})
    assert page.url == url and nodes.first.get_attribute("cx") != in_view

    visit(page, f"{url}#charts", "4,096 charts")
    expect(page.locator("tbody tr")).to_have_count(100)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("tbody tr")).to_have_count(200)
    page.keyboard.type("/chart 4095\n")
    expect(page.locator("h1")).to_contain_text("Chart 4095")
