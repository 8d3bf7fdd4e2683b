"""The docs' examples run and print what the page shows, links lead somewhere, and the reference is whole.

A page's `python` blocks run in order, in one namespace. A `text` block right after one is what it prints,
and a block without one prints nothing. In that output, `...` stands for any text, and all runs of blanks
count as equal. A `py` block needs what the tests lack, such as a GPU, so it is only compiled.
"""

import doctest
import functools
import io
import re
from pathlib import Path

import pytest

import fastatlas
from fastatlas.ops import backends

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
EXAMPLE = re.compile(
    r"^```(?P<language>python|py)\n(?P<source>.*?)^```\n(\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)


def run_examples(text, page):
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        lines_before = text.count("\n", 0, example.start("source"))
        # The padding gives a traceback the page's own line numbers.
        code = compile("\n" * lines_before + example["source"], ROOT / page, "exec")
        if example["language"] == "py":
            continue
        printed = io.StringIO()  # only the page's own calls, and not the logs of other libraries
        namespace["print"] = functools.partial(print, file=printed)
        exec(code, namespace)
        shown = example["output"] or ""
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        matches = doctest.OutputChecker().check_output(shown, printed.getvalue(), flags)
        assert matches, f"{page}:{lines_before} shows\n{shown}but prints\n{printed.getvalue()}"


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```py" in text])
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    assert len(EXAMPLE.findall(PAGES[page])) == PAGES[page].count("```py"), "a block would be skipped"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(backends.MISSING, "triton", "a reader does not have Triton's interpreter on")
    run_examples(PAGES[page], page)


@pytest.mark.parametrize("output", ["", "\n```text\n3\n```\n"], ids=["missing", "wrong"])
def test_an_output_that_is_missing_or_wrong_fails(output):
    with pytest.raises(AssertionError, match=r"but prints\s+2"):
        run_examples("```python\nprint(1 + 1)\n```\n" + output, "page.md")


def anchors(text):
    headings = re.findall(r"^#+ (.*)$", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_in_the_plain_files():
    broken = []
    for page, text in PAGES.items():
        prose = EXAMPLE.sub("", text)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
                broken.append(f"{page}: {path}#{anchor}")
    assert not broken


def test_the_pages_that_the_code_names_exist():
    folders = ("fastatlas", "kernels", "benchmarks", "examples")
    files = [ROOT / "pyproject.toml", *(file for name in folders for file in ROOT.glob(f"{name}/**/*.py"))]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and not named - set(PAGES)


def test_the_reference_has_every_public_name():
    reference = "".join(text for page, text in PAGES.items() if page.startswith("docs/reference/"))
    listed = re.findall(r"^::: fastatlas\.(\S+)$", reference, re.MULTILINE)
    public = {*fastatlas.__all__, "sklearn"}  # that module needs an import of its own
    assert not public - set(listed)
