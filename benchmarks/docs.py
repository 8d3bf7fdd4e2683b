"""Writes recorded results into the README and the manual."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.machine import ROOT


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def page_with(name: str, root: Path = ROOT) -> Path:
    """The one page that has a section between `<!-- name -->` and `<!-- /name -->`."""
    found = []
    for page in (root / "README.md", *root.glob("docs/**/*.md")):
        after_start = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->")[2]
        if f"<!-- /{name} -->" in after_start:
            found.append(page)
    if len(found) != 1:
        raise ValueError(f"one page must have <!-- {name} --> and then <!-- /{name} -->, but {found} do")
    return found[0]


def replace_section(name: str, markdown: str, root: Path = ROOT) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`, on whichever page that is."""
    page = page_with(name, root)
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    after = rest.partition(end)[2]
    page.write_text(f"{before}{start}\n{markdown.strip()}\n{end}{after}", encoding="utf-8")
