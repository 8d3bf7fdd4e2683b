"""The layout of delimited text: its delimiter, and which lines are rows, comments, titles or the header."""

import csv
import re
from collections.abc import Iterator
from statistics import mode

# In order of preference, when several make equal sense of the lines.
DELIMITERS = {"tab": "\t", "semicolon": ";", "space": " ", "comma": ",", "pipe": "|"}
MISSING = re.compile(r"(?i)na|n/a|null|none|#N/A|#[A-Z/0]+[!?]")
# For each decimal mark: the thousands separators, and a number that has them or doesn't.
THOUSANDS = {".": re.compile(r"[,'\u2019\s]"), ",": re.compile(r"[.'\u2019\s]")}
NUMBER = {
    mark: re.compile(
        rf"(?i)[-+]?([1-9]\d{{0,2}}({THOUSANDS[mark].pattern}\d{{3}})+({decimals})?"
        rf"|(\d+({decimals})?|[{mark}]\d+)(e[-+]?\d+)?|nan|inf)"
    )
    for mark, decimals in ((".", r"\.\d*"), (",", r",\d+"))
}
_COMMENT = re.compile(r"\s*#+\s")
_SAMPLE_LINES = 100  # enough to outvote a few faulty ones


def is_number(cell: str) -> bool:
    return any(number.fullmatch(cell) for number in NUMBER.values())


def _split(line: str, delimiter: str) -> list[str]:
    """A line's cells, without the empty ones at its end."""
    if '"' in line:
        line = " ".join(line.split()) if delimiter == " " else line
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    elif delimiter == " ":
        return line.split()
    else:
        cells = line.split(delimiter)
    cells = list(map(str.strip, cells))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_delimiter(lines: list[str]) -> str:
    """Of those that cut about the most lines into several numbers, the one that leaves the least text."""
    # Nobody writes the integers 05 or -0. So these lines are one column, with decimal commas.
    if all(NUMBER[","].fullmatch(line) for line in lines) and re.search(r",0\d|-0,", " ".join(lines)):
        return ";"
    score, n_texts = {}, {}
    for delimiter in DELIMITERS.values():
        rows = [[is_number(cell) for cell in _split(line[:1000], delimiter) if cell] for line in lines]
        score[delimiter] = sum(min(sum(row), 2) for row in rows)
        n_texts[delimiter] = sum(row.count(False) for row in rows if sum(row) > 1)
    best = [delimiter for delimiter in score if score[delimiter] >= 0.8 * max(score.values())]
    return min(best, key=lambda delimiter: n_texts[delimiter])


def _sample(lines: list[str]) -> list[str]:
    """Lines from all over the lower half, which holds no titles. They propose what every row must fit."""
    step = len(lines) // (2 * _SAMPLE_LINES) + 1
    return lines[(len(lines) - 1) // 2 :: step]


class Layout:
    """Where the rows are: most have `width` cells, and the first is `lines[start]`, below any `header`."""

    def __init__(self, lines: list[str], delimiter: str | None) -> None:
        self.lines = lines
        filled = [line for line in lines if line and not ("#" in line and _COMMENT.match(line))]
        self.delimiter = delimiter or _find_delimiter(_sample(filled))
        rows = [_split(line, self.delimiter) for line in _sample(filled)]
        self.width = mode([len(cells) for cells in rows if any(map(is_number, cells))] or [0])

        # Lines that start with # say nothing about the labels, unless all rows do.
        rows = [_split(line, self.delimiter) for line in _sample([line for line in filled if line[0] != "#"])]
        firsts = [cells[0] for cells in rows if len(cells) == self.width and any(map(is_number, cells))]
        self._has_text_labels = not firsts or not all(map(is_number, firsts))

        self.start = 1  # so that the search below reads from the top
        self.start, self.header = self._find_start()
        comment = _split(lines[self.start - 1].removeprefix("#"), self.delimiter)
        if not self.header and len(comment) == self.width:  # as numpy.savetxt writes a header
            self.header = comment

    def _find_start(self) -> tuple[int, list[str]]:
        """The number of the first line that may be a row, and the cells of the last line of text above it."""
        start, header = 0, list[str]()
        for number, cells in self.rows():
            has_numbers = any(map(is_number, cells))
            is_whole = has_numbers and len(cells) == self.width
            if is_number(cells[0]) or (is_whole and self._has_text_labels):  # surely a row
                return start or number, header
            if is_whole or (has_numbers and self._has_text_labels) or all(map(MISSING.fullmatch, cells)):
                start = start or number  # a faulty row, unless a line of text follows
            else:
                start, header = 0, cells
        raise ValueError("the file has no rows: expected lines of numbers, and found none")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each line from `start` on, but for blank lines and comments."""
        for number in range(self.start, len(self.lines)):
            cells = _split(self.lines[number], self.delimiter)
            if cells and not ("#" in cells[0] and self._is_comment(cells)):
                yield number, cells

    def column(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows()]

    def _is_comment(self, cells: list[str]) -> bool:
        """A row may start with # too: with a label such as "##ing", or with a spreadsheet's "#N/A"."""
        if not cells[0].startswith("#") or MISSING.fullmatch(cells[0]):
            return False
        is_row = self._has_text_labels and len(cells) <= self.width and any(map(is_number, cells[1:]))
        return bool(_COMMENT.match(cells[0])) or not is_row
