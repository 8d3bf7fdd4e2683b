"""The layout of delimited text: its delimiter, and which lines are rows, comments, titles or the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator

# In order of preference, when several make equal sense of the lines.
DELIMITERS = {"tab": "\t", "semicolon": ";", "space": " ", "comma": ",", "pipe": "|"}
MISSING = re.compile(r"(?i)na|n/a|null|none|#N/A|#[A-Z/0]+[!?]")
NUMBER = {  # for each decimal mark: with thousands separators, or without
    mark: re.compile(
        rf"(?i)[-+]?([1-9]\d{{0,2}}([{group}'\s]\d{{3}})+({decimals})?"
        rf"|(\d+({decimals})?|[{mark}]\d+)(e[-+]?\d+)?|nan|inf)"
    )
    for mark, group, decimals in ((".", ",", r"\.\d*"), (",", ".", r",\d+"))
}
_COMMENT = re.compile(r"\s*#+\s")
_SAMPLE_LINES = 100  # spread over the file: enough to outvote its titles


def is_number(cell: str) -> bool:
    return any(number.fullmatch(cell) for number in NUMBER.values())


def _split(line: str, delimiter: str) -> list[str]:
    """A line's cells, without the empty ones at its end."""
    if '"' in line:
        line = " ".join(line.split()) if delimiter == " " else line
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(None if delimiter == " " else delimiter)
    cells = list(map(str.strip, cells))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_delimiter(lines: list[str]) -> str:
    """Of those that cut about the most lines into several numbers, the one that leaves the least text."""
    n_rows, n_texts = {}, {}
    for each in DELIMITERS.values():
        rows = [[is_number(cell) for cell in _split(line[:1000], each) if cell] for line in lines]
        n_rows[each] = sum(min(sum(row), 2) for row in rows)
        n_texts[each] = sum(row.count(False) for row in rows if sum(row) > 1)
    return min(
        (each for each in n_rows if n_rows[each] >= 0.8 * max(n_rows.values())), key=n_texts.__getitem__
    )


class Layout:
    """Where the rows are: most have `width` cells, and the first is `lines[start]`, below any `header`."""

    def __init__(self, lines: list[str], delimiter: str | None) -> None:
        filled = [line for line in lines if line and not _COMMENT.match(line)]
        sample = filled[:: len(filled) // _SAMPLE_LINES + 1]
        self.delimiter = delimiter or _find_delimiter(sample)
        rows = (_split(line, self.delimiter) for line in sample)
        shapes = [(len(cells), cells[0]) for cells in rows if any(map(is_number, cells))]
        self.width = Counter(width for width, _ in shapes).most_common(1)[0][0] if shapes else 0
        firsts = [cell for width, cell in shapes if width == self.width and not cell.startswith("#")]
        # Whether rows start with a label of text. A few such cells may be titles or faults.
        self._starts_with_text = sum(not is_number(cell) for cell in firsts) > len(firsts) / 10 or not firsts

        self.lines, self.start, self.header = lines, 0, list[str]()
        for number, cells in self.rows():  # until one is surely a row
            is_whole = len(cells) == self.width
            has_values = any(map(is_number, cells)) and (is_whole or self._starts_with_text)
            is_sure = is_number(cells[0]) or (has_values and is_whole and self._starts_with_text)
            if is_sure or has_values or all(map(MISSING.fullmatch, cells)):
                self.start = self.start or number
            else:  # text, and so what came before it was a title
                self.start, self.header = 0, cells
            if is_sure:
                break
        if not self.start:
            raise ValueError("the file has no rows: expected lines of numbers, and found none")
        comment = _split(lines[self.start - 1].removeprefix("#"), self.delimiter)  # numpy.savetxt's header
        self.header = self.header or (comment if len(comment) == self.width else [])

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each line from `start` on, but for blank lines and comments."""
        for number in range(self.start, len(self.lines)):
            cells = _split(self.lines[number], self.delimiter)
            if cells and not (cells[0].startswith("#") and self._is_comment(cells)):
                yield number, cells

    def _is_comment(self, cells: list[str]) -> bool:
        """A row may start with # too: with a label such as "##ing", or with a spreadsheet's "#N/A"."""
        is_row = self._starts_with_text and len(cells) <= self.width and any(map(is_number, cells[1:]))
        return bool(_COMMENT.match(cells[0])) or not (is_row or MISSING.fullmatch(cells[0]))

    def column(self, column: int) -> list[str]:
        return ["".join(cells[column : column + 1]) for _, cells in self.rows()]
