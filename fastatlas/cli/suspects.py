"""Numbers in a table that may be no data: a header above them, row labels beside them, a total below.

These tests never change what is read. They only decide whether the command stops and asks.
"""

import re

import numpy as np
from numpy.typing import NDArray

from fastatlas.cli.layout import is_number

_FEW_ROWS = 10  # in which a pattern may well be chance
_FEW_COLUMNS = 5  # which may well be in order by chance
_TIME = re.compile(r"(?i)t|(time|date|frame|index|id)(stamp|s)?([\W_].*)?")  # such as "Time (s)"


def counts(cells: list[str]) -> bool:
    """Whether the numbers among these are 0, 1, 2, ..., as pandas names columns, or 1, 2, 3, ..."""
    numbers = list(filter(is_number, cells))
    start = 0 if "0" in numbers else 1
    expected = [str(start + step) for step in range(len(numbers))]
    return len(numbers) > start + 1 and numbers == expected


def starts_with_header(table: NDArray[np.float64], cells: list[str], is_below_names: bool) -> bool:
    """Whether the first row, written as `cells`, has a trait of wavelengths that no other row has."""
    first, rest = table[0], table[1:]
    # Names differ from one another. A pair that falls, such as (1, 0), is where a circle starts.
    if len(set(first)) < len(first) or (len(first) < 3 and first[0] >= first[-1]):
        return False
    is_integers = len(rest) >= 3 and all(map(str.isdigit, cells))
    if is_integers and not is_below_names and not (rest == rest.round()).all(1).any():
        return True
    if not _in_order(table[:1]).all():
        return False

    is_long, is_wide = len(rest) >= _FEW_ROWS, len(first) > _FEW_COLUMNS
    is_far = is_long and np.mean(abs(first - rest.mean(0)) > np.ptp(rest, axis=0)) >= 0.5
    steps = np.diff(table)
    is_even = np.ptp(steps, axis=1) <= 0.02 * abs(steps[:, 0])
    is_alone = not _in_order(rest).any() or (is_even[0] and not is_even[1:].any())
    if is_below_names:  # where a second header is rare, and takes more proof
        return bool((is_far and len(first) > 2) or (is_alone and is_long and is_wide))
    return bool(is_far or (is_alone and (is_long or is_wide)))


def _in_order(rows: NDArray[np.float64]) -> NDArray[np.bool_]:
    steps = np.diff(rows)
    return np.asarray((steps > 0).all(1) | (steps < 0).all(1))


def starts_with_labels(table: NDArray[np.float64], name: str) -> bool:
    """Whether the first column, which is called `name`, looks like row labels, an index or a time."""
    labels, rest = table[:, 0], table[:, 1:]
    if len(table) <= 3 or not rest.size:
        return False
    if len(table) <= _FEW_ROWS:
        return counts([f"{label:g}" for label in labels])
    drowns = labels.var() > 100 * rest.var(0).sum()
    if (np.diff(labels) > 0).all() and (drowns or _TIME.fullmatch(name)):
        return True
    if (labels % 1).any():
        return False

    # Integers are labels if they count up or all differ, unless the next columns explain that.
    neighbours = rest.T[:3]
    integers = [column for column in neighbours if not (column % 1).any()]
    is_grid = any(np.mean(np.diff(column) == 0) > 0.75 for column in integers)
    if np.mean(np.diff(labels) == 1) > 0.75 and not is_grid:
        return True
    alike = [column for column in integers if _all_differ(column) and np.ptp(column) < 10 * np.ptp(labels)]
    if _all_differ(labels) and len(alike) < len(neighbours):
        return True
    return bool(drowns and (rest % 1).any())


def _all_differ(column: NDArray[np.float64]) -> bool:
    return len(np.unique(column)) == len(column)


def ends_with_total(table: NDArray[np.float64]) -> bool:
    """Whether the last row is the sum of the others, as spreadsheets and pivot tables add one."""
    is_telling = len(table) > _FEW_ROWS and np.count_nonzero(table[-1]) > 1
    return bool(is_telling and np.allclose(table[-1], table[:-1].sum(0), rtol=1e-3, atol=0))
