"""What the header says: the names of the columns, and which of them hold row labels."""

import re

from fastatlas.cli import suspects
from fastatlas.cli.layout import MISSING, Layout, is_number

ASK = "If it holds row labels, an index or a time, pass --columns {}-, and otherwise --columns {}-"
_LABELS_NAME = re.compile(r"|Unnamed: [\d.]+|index|level_\d+|\.\.\.\d+")  # none, or made up by pandas or R


def _may_be_label(cell: str) -> bool:
    """A row label is an integer or text."""
    return cell.removeprefix("-").isdigit() or (cell != "" and not is_number(cell))


def _has_labels(column: list[str]) -> bool:
    """Integers that repeat are as likely to be data, unless they count from 0."""
    is_index = len(set(column)) == len(column) or column[:3] == ["0", "1", "2"]
    return all(map(_may_be_label, column)) and (is_index or not all(map(is_number, column)))


def is_header(first: list[str], second: list[str], layout: Layout) -> bool:
    """Whether the row labels or a name show that a first row with numbers in it is a header."""
    is_above_labels = bool(_LABELS_NAME.fullmatch(first[0]) and second[0])
    if suspects.counts(first):
        above_numbers = [name for name, cell in zip(first, second, strict=False) if name and is_number(cell)]
        has_name = any(not is_number(name) and not MISSING.fullmatch(name) for name in above_numbers)
        return is_above_labels or has_name or len(first) == layout.width - 1
    if not is_above_labels:
        return False
    # Other numbers may be a row whose first value is missing, if the next column looks no less like labels.
    labels, beside = layout.column(0)[1:], layout.column(1)[1:]
    is_sure = bool(first[0]) or min(labels) in ("0", "1") or not all(map(is_number, labels))
    return _has_labels(labels) and (is_sure or not _has_labels(beside))


def column_names(layout: Layout) -> list[str]:
    """A name for each column, or empty ones where the header does not line up with the rows."""
    names = layout.header
    if 1 < len(names) == layout.width - 1:  # R gives row labels no name
        return ["", *names]
    # Between spaces, a surplus of names means that some hold a space.
    if len(names) < layout.width or (len(names) > layout.width and layout.delimiter == " "):
        return [""] * layout.width
    return names


def place(column: int, names: list[str]) -> str:
    """A column as a message names it."""
    return f"column {column + 1}" + (f" ({names[column][:40]!r})" if names[column] else "")


def chosen_columns(selection: str, names: list[str]) -> list[int]:
    """The columns, counted from 0, that the user has chosen with --columns."""
    columns: list[int] = []
    for item in map(str.strip, selection.split(",")):
        if span := re.fullmatch(r"(\d+)(-(\d*))?", item):
            first = int(span[1])
            last = int(span[3] or len(names)) if span[2] else first
            if not 1 <= first <= last <= len(names):
                raise ValueError(f"--columns must be between 1 and {len(names)}, got {item!r}")
            columns += range(first - 1, last)
        elif item and names.count(item) == 1:
            columns.append(names.index(item))
        else:
            known = ", ".join(repr(name) for name in names[:20] if name) or "no names"
            raise ValueError(f"--columns must name exactly one column with {item!r}; the header has {known}")
    return columns


def default_columns(layout: Layout, names: list[str]) -> list[int]:
    """All columns but an empty margin, and the row labels that pandas and R write."""
    n_unnamed = layout.width - len(layout.header)
    if len(layout.header) > 1 and n_unnamed > 0:  # the header leaves room for labels, or is a title
        firsts = layout.column(0)
        is_clear = _has_labels(firsts) if n_unnamed == 1 else not all(map(_may_be_label, firsts))
        if any(firsts) and not is_clear:
            ask = ASK.format(n_unnamed + 1, 1)
            raise ValueError(f"the header has no name for {n_unnamed} column(s). {ask}")

    # Start at the first name that a person chose. The level_1 that pandas makes up follows a level_0.
    is_chosen = [not _LABELS_NAME.fullmatch(n) or (n == "level_1" and "level_0" not in names) for n in names]
    has_names = any(is_chosen)
    first = is_chosen.index(True) if has_names else len(names)
    for _, cells in layout.rows():  # and move left to any column that holds data
        for column, cell in enumerate(cells[:first]):
            is_label = has_names and (not names[column] or _may_be_label(cell))
            if cell and not is_label:
                first = min(first, column)
        if first == 0 or (has_names and not any(names[:first])):
            break  # no later row can move it
    return list(range(first, len(names)))
