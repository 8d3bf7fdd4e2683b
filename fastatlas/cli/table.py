"""Delimited text as an array. Every line must fit the layout, and what can be read in two ways is refused."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import isfinite
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastatlas.cli import suspects
from fastatlas.cli.layout import DELIMITERS, MISSING, NUMBER, Layout, is_number

MAX_LINE = 1 << 24  # characters, which hold some 600,000 numbers at full precision
_LABELS_NAME = re.compile(r"|Unnamed: [\d.]+|index|level_\d+|\.\.\.\d+")  # none, or made up by pandas or R
_MOST_LABELS = 8  # columns, each of which takes a pass over the file
_ASK = "If it holds row labels, an index or a time, pass --columns {}-, and otherwise --columns {}-"
_PLAIN = re.compile(r"[-+]?[0-9]{1,99}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")  # finite, and ready for NumPy


@dataclass(frozen=True)
class TextOptions:
    """What the user has said about a text file. None leaves it to the file."""

    columns: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int = 0
    encoding: str = "utf-8"
    no_header: bool = False


def _read_lines(path: Path, options: TextOptions) -> list[str]:
    """Each line at its own number, counted from 1. Those that the user skips are empty."""
    lines = [""]
    # A byte that doesn't decode can only spoil a name: in a number, it is reported as text.
    with path.open(encoding=options.encoding, errors="replace") as file:
        while line := file.readline(MAX_LINE + 1):
            if "\0" in line:
                raise ValueError(f"line {len(lines)} is not text. If this is UTF-16, pass --encoding utf-16")
            if len(line) > MAX_LINE:
                raise ValueError(f"line {len(lines)} is over {MAX_LINE:,} characters. Write one row a line")
            is_skipped = len(lines) <= options.skip_lines or line.isspace()
            lines.append("" if is_skipped else line.lstrip("\ufeff").replace("\N{MINUS SIGN}", "-"))
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _may_be_labels(cells: list[str]) -> bool:
    """Row labels are integers or text."""
    return all(re.fullmatch(r"-?\d+", cell) or (cell and not is_number(cell)) for cell in cells)


def _are_labels(cells: list[str]) -> bool:
    """Integers that repeat are as likely to be data, unless they count from 0."""
    differ = len(set(cells)) == len(cells) or cells[:3] == ["0", "1", "2"]
    return _may_be_labels(cells) and (differ or not all(map(is_number, cells)))


def _is_header(first: list[str], second: list[str], counts: bool, layout: Layout) -> bool:
    """Whether the row labels or a name show that a first row with numbers in it is a header."""
    leaves_room = bool(_LABELS_NAME.fullmatch(first[0]) and second[0])  # for the labels
    if not counts:
        return leaves_room and _are_labels(layout.column(0)[1:])
    names = [name for name, cell in zip(first, second, strict=False) if is_number(cell) > is_number(name)]
    return leaves_room or len(first) == layout.width - 1 or any(n and not MISSING.fullmatch(n) for n in names)


def _place(column: int, names: list[str]) -> str:
    return f"column {column + 1}" + (f" ({names[column][:40]!r})" if names[column] else "")


def _chosen_columns(selection: str, names: list[str]) -> list[int]:
    columns: list[int] = []
    for item in map(str.strip, selection.split(",")):
        if span := re.fullmatch(r"(\d+)(-(\d*))?", item):
            first, last = int(span[1]), int(span[3] or len(names)) if span[2] else int(span[1])
            if not 1 <= first <= last <= len(names):
                raise ValueError(f"--columns must be between 1 and {len(names)}, got {item!r}")
            columns += range(first - 1, last)
        elif item and names.count(item) == 1:
            columns.append(names.index(item))
        else:
            known = ", ".join(repr(name) for name in names[:20] if name) or "no names"
            raise ValueError(f"--columns must name exactly one column with {item!r}; the header has {known}")
    return columns


def _default_columns(layout: Layout, names: list[str], notes: list[str]) -> list[int]:
    """All columns but a margin of empty ones, and the row labels that pandas and R write."""
    first = next((column for column, name in enumerate(names) if name), len(names))
    for _, cells in layout.rows():  # narrow the margin to the columns with neither a name nor a value
        first = next((column for column, cell in enumerate(cells[:first]) if cell), first)
        if not first:
            break
    if first:
        notes.append(f"The first {first} column(s) are empty and were left out.")

    # A header that is short may leave room for labels, or be a title.
    short = layout.width - len(layout.header)
    if layout.header and not first and 0 < short < len(names) - 1:
        labels = layout.column(0)
        if (short == 1 and not _are_labels(labels)) or (short > 1 and _may_be_labels(labels)):
            raise ValueError(f"the header has no name for {short} column(s). {_ASK.format(short + 1, 1)}")

    n_made_up = next((c for c, name in enumerate(names) if not _LABELS_NAME.fullmatch(name)), 0)
    for name in names[first:n_made_up][:_MOST_LABELS]:
        if name and (not _may_be_labels(layout.column(first)) or (name[0] == "l" and "level_0" not in names)):
            break  # a measurement that happens to have such a name
        notes.append(f"The values in {_place(first, names)} were taken for row labels and left out.")
        first += 1
    return list(range(first, len(names)))


def _decimal_mark(layout: Layout, columns: list[int]) -> str:
    """The first cell that is a number with only one of the marks settles it."""
    ask = ""
    for number, cells in layout.rows():
        for cell in (cells[c] for c in columns if c < len(cells) and not cells[c].isdigit()):
            marks = [mark for mark in ".," if NUMBER[mark].fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and not ask and ("," in cell or ("." in cell and layout.delimiter == ";")):
                ask = f"line {number}: the {'comma' if ',' in cell else 'point'} in {cell!r} may mark"
    if ask:
        raise ValueError(
            f"{ask} decimals or thousands. Name the decimal mark: --decimal ',' or --decimal '.'"
        )
    return "."


def _plain(cell: str, mark: str) -> str:
    """A cell as NumPy reads it. ValueError says what is wrong with it."""
    if not cell:
        raise ValueError("the value is missing, or this is a ragged row. Fill it in, or remove the row")
    if not NUMBER[mark].fullmatch(cell):
        cure = f"Earlier numbers have {mark!r} for their decimal mark"
        cure = cure if is_number(cell) else "Choose the numeric columns with --columns, or correct the line"
        raise ValueError(f"expected a number, got the text {cell[:40]!r}. {cure}")
    value = float(re.sub(rf"(?!{re.escape(mark)})[.,'\s]", "", cell).replace(",", "."))
    if not isfinite(value):
        raise ValueError(f"expected a finite number, got {cell[:40]!r}. Replace it, or remove the row")
    return repr(value)


def _plain_rows(layout: Layout, columns: list[int], names: list[str], mark: str) -> Iterator[str]:
    """The chosen cells of each row, checked, and joined by spaces."""
    for number, cells in layout.rows():
        if cells == layout.header and not all(map(is_number, cells)):
            continue  # files that were joined end to end
        may_be_title = number == layout.start and len(layout.header) < layout.width
        cure = f". If it is a title or a header, pass --skip-lines {number}" if may_be_title else ""
        if layout.lines[number].count('"') % 2:
            cure = ". A cell in quotes must end on the line where it starts"
        # With spaces, a missing value shifts the rest, so even a column that isn't read must be there.
        if len(cells) > len(names) or (layout.delimiter == " " and len(cells) < len(names)):
            raise ValueError(
                f"line {number}: a ragged row, with {len(cells)} values where others have {len(names)}{cure}"
            )
        cells += [""] * (len(names) - len(cells))
        for column in columns:
            if mark == "," or not _PLAIN.fullmatch(cells[column]):
                try:
                    cells[column] = _plain(cells[column], mark)
                except ValueError as error:
                    raise ValueError(f"line {number}, {_place(column, names)}: {error}{cure}") from None
        yield " ".join([cells[column] for column in columns])


def read_table(path: Path, options: TextOptions) -> tuple[NDArray[np.float64], list[str]]:
    """The numbers [N, D] in a text file, and notes on whatever was left out."""
    layout = Layout(_read_lines(path, options), DELIMITERS.get(options.delimiter or ""))

    # Names for all columns show that the next row is data. The upper of two levels of names repeats some.
    in_doubt = not options.no_header and len(set(layout.header)) < layout.width
    top = list(islice(layout.rows(), 2))
    first, (second_line, second) = top[0][1], top[-1]
    counts = in_doubt and len(top) > 1 and suspects.counts(list(filter(is_number, first)))
    if in_doubt and len(top) > 1 and _is_header(first, second, counts, layout):
        layout.start, layout.header, in_doubt = second_line, first, False

    # R gives row labels no name. Between spaces, a surplus of names means that some hold a space.
    names = ["", *layout.header] if 1 < len(layout.header) == layout.width - 1 else layout.header
    if len(names) < layout.width or (len(names) > layout.width and layout.delimiter == " "):
        names = [""] * layout.width
    notes: list[str] = []
    choose = options.columns
    columns = _default_columns(layout, names, notes) if choose is None else _chosen_columns(choose, names)
    mark = options.decimal or _decimal_mark(layout, columns)
    table = np.loadtxt(_plain_rows(layout, columns, names, mark), ndmin=2)

    if in_doubt and counts and re.search(r"\d[.,]\d", " ".join(second)) and not suspects.fits_in(table):
        layout.start, layout.header, table = second_line, first, table[1:]
        in_doubt = False
    if choose is None:
        place, ask = _place(columns[0], names), _ASK.format(columns[0] + 2, columns[0] + 1)
        if suspects.starts_with_labels(table, names[columns[0]]):
            raise ValueError(f"{place} holds values that look like row labels. {ask}")
        if len(table) > 2 and (np.diff(table[:, 0]) > 0).all():
            notes.append(f"The values in {place} all rise, and were kept. {ask}")
    if in_doubt and (counts or suspects.stands_apart(table)):
        raise ValueError(
            f"line {layout.start} may be a header of numbers, or the first row of data. "
            f"If it is a header, pass --skip-lines {layout.start}, and otherwise --no-header"
        )
    if suspects.ends_with_total(table):
        raise ValueError("the last row is the sum of the others. Remove it, or move it up if it is data")
    if layout.header:
        notes.insert(0, f"The data starts at line {layout.start}; what is above was taken for a header.")
    if passed := len(layout.lines) - layout.start - len(table):
        notes.append(f"{passed:,} line(s) among the data are blank, comments or headers, and not rows.")
    return table, notes
