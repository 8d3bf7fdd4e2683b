"""Delimited text as an array. Every line must fit the layout, and what can be read in two ways is refused."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import isfinite
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastatlas.cli import header, suspects
from fastatlas.cli.layout import DELIMITERS, NUMBER, THOUSANDS, Layout, is_number

MAX_LINE = 1 << 24  # characters, which hold some 600,000 numbers at full precision


@dataclass(frozen=True)
class TextOptions:
    """What the user has said about a text file. None leaves it to the file."""

    columns: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int = 0
    encoding: str = "utf-8"
    no_header: bool = False


def read_table(path: Path, options: TextOptions) -> tuple[NDArray[np.float64], list[str]]:
    """The numbers [N, D] in a text file, and notes on whatever was left out."""
    layout = Layout(_read_lines(path, options), DELIMITERS.get(options.delimiter or ""))

    # Names for all columns suggest that the next row is data. The upper of two levels of names repeats some.
    is_below_names = len(set(layout.header)) >= layout.width
    (_, first), *below = islice(layout.rows(), 2)
    may_be_header = bool(below) and not options.no_header
    if may_be_header and not is_below_names and header.is_header(first, below[0][1], layout):
        layout.start, layout.header = below[0][0], first
        may_be_header = False

    names = header.column_names(layout)
    if options.columns is None:
        columns = header.default_columns(layout, names)
    else:
        columns = header.chosen_columns(options.columns, names)
    table = _parse(layout, columns, names, options.decimal or _decimal_mark(layout, columns, names))

    notes = []
    if layout.header:
        notes.append(f"The data starts at line {layout.start}; what is above was taken for a header.")
    if options.columns is None:
        place, ask = header.place(columns[0], names), header.ASK.format(columns[0] + 2, columns[0] + 1)
        if suspects.starts_with_labels(table, names[columns[0]]):
            raise ValueError(f"{place} holds values that look like row labels. {ask}")
        if columns[0]:
            notes.append(f"The first {columns[0]} column(s) hold row labels or nothing, and were left out.")
        if len(table) > 2 and (np.diff(table[:, 0]) > 0).all():
            notes.append(f"The values in {place} all rise, and were kept. {ask}")
    if may_be_header:
        counts = not is_below_names and (first == ["0"] or suspects.counts(first))
        cells = [first[column] for column in columns if column < len(first)]
        if counts or suspects.starts_with_header(table, cells, is_below_names):
            raise ValueError(
                f"line {layout.start} may be a header of numbers, or the first row of data. "
                f"If it is a header, pass --skip-lines {layout.start}, and otherwise --no-header"
            )
    if suspects.ends_with_total(table):
        raise ValueError("the last row is the sum of the others. Remove it, or move it up if it is data")
    if n_passed := len(layout.lines) - layout.start - len(table):
        notes.append(f"{n_passed:,} line(s) among the data are blank, comments or headers, and not rows.")
    return table, notes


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
            line = line.rstrip().lstrip("\ufeff").replace("\N{MINUS SIGN}", "-")
            lines.append(line if len(lines) > options.skip_lines else "")
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _decimal_mark(layout: Layout, columns: list[int], names: list[str]) -> str:
    """The first cell that is a number with only one of the marks settles it."""
    # To save a pass over the cells. Between commas, only a cell in quotes can hold a comma.
    signs = {",": '"', ";": ".,", "\t": ".,"}.get(layout.delimiter, ",")
    if not any(sign in line for line in layout.lines[layout.start :] for sign in signs):
        return "."
    doubt, has_integers = "", set()
    for number, cells in _chosen_cells(layout, columns, names):
        for column, cell in enumerate(cells):
            if "." not in cell and "," not in cell:
                has_integers.add(column)
                continue
            marks = [mark for mark in ".," if NUMBER[mark].fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            # Spreadsheets that write 1.234 for 1234 delimit by semicolons or tabs.
            may_group = layout.delimiter == ";" or (layout.delimiter == "\t" and column in has_integers)
            if marks and not doubt and ("," in cell or may_group):
                doubt = f"line {number}: the {'comma' if ',' in cell else 'point'} in {cell!r}"
    if doubt:
        raise ValueError(f"{doubt} may mark decimals or thousands. Pass --decimal ',' or --decimal '.'")
    return "."


def _parse(layout: Layout, columns: list[int], names: list[str], mark: str) -> NDArray[np.float64]:
    """The chosen columns. Most files hold plain numbers, and need no look at each cell."""
    if mark == ".":
        with suppress(ValueError):
            lines = (";".join(cells) or "nan" for _, cells in _chosen_cells(layout, columns, names))
            table = np.loadtxt(lines, delimiter=";", comments=None, ndmin=2)
            if table.shape[1] == len(columns) and np.isfinite(table).all():
                return table
    return np.loadtxt(_plain_lines(layout, columns, names, mark), ndmin=2)


def _chosen_cells(layout: Layout, columns: list[int], names: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The number of each line of data, and its cells in `columns`."""
    takes_all = columns == list(range(len(names)))
    for number, cells in layout.rows():
        if cells == layout.header and not all(map(is_number, cells)):
            continue  # files that were joined end to end
        if len(cells) != len(names):
            # With spaces, a missing value shifts the rest, so even a column that isn't read must be there.
            if len(cells) > len(names) or layout.delimiter == " ":
                problem = f"a ragged row, with {len(cells)} values where others have {len(names)}"
                raise ValueError(f"line {number}: {problem}{_hint(layout, number)}")
            cells += [""] * (len(names) - len(cells))
        yield number, cells if takes_all else [cells[column] for column in columns]


def _plain_lines(layout: Layout, columns: list[int], names: list[str], mark: str) -> Iterator[str]:
    """The chosen cells of each row, checked and rewritten for NumPy."""
    for number, cells in _chosen_cells(layout, columns, names):
        for position, column in enumerate(columns):
            try:
                cells[position] = _plain_number(cells[position], mark)
            except ValueError as error:
                place = header.place(column, names)
                raise ValueError(f"line {number}, {place}: {error}{_hint(layout, number)}") from None
        yield " ".join(cells)


def _plain_number(cell: str, mark: str) -> str:
    """A cell with a decimal point, and no thousands separators. ValueError says what is wrong with it."""
    if not cell:
        raise ValueError("the value is missing, or this is a ragged row. Fill it in, or remove the row")
    if not NUMBER[mark].fullmatch(cell):
        cure = "Choose the numeric columns with --columns, or correct the line"
        if is_number(cell):
            cure = f"Earlier numbers have {mark!r} for their decimal mark"
        raise ValueError(f"expected a number, got the text {cell[:40]!r}. {cure}")
    value = float(THOUSANDS[mark].sub("", cell).replace(",", "."))
    if not isfinite(value):
        raise ValueError(f"expected a finite number, got {cell[:40]!r}. Replace it, or remove the row")
    return repr(value)


def _hint(layout: Layout, number: int) -> str:
    """The likely cause of a faulty line, to end its message."""
    if layout.lines[number].count('"') % 2:
        return ". A cell in quotes must end on the line where it starts"
    if number == layout.start and len(layout.header) < layout.width:
        return f". If it is a title or a header, pass --skip-lines {number}"
    return ""
