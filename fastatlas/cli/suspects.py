"""Numbers in a table that may be no data: a header above them, row labels beside them, a total below."""

import re

import numpy as np
from numpy.typing import NDArray

_FEW_ROWS = 10  # in which any pattern may well be chance
_TIME = re.compile(r"(?i)t|(time|date|frame|index|id)(stamp|s)?([\W_].*)?")  # such as "Time (s)"


def counts(numbers: list[str]) -> bool:
    """Whether these are 0, 1, 2, ..., as pandas names columns, or 1, 2, 3, ..."""
    return any(len(numbers) > s + 1 and numbers == [str(s + i) for i in range(len(numbers))] for s in (0, 1))


def fits_in(table: NDArray[np.float64]) -> bool:
    """Whether another row lies within 1 of the first, in every column."""
    return bool((abs(table[1:] - table[0]) <= 1).all(1).any())


def stands_apart(table: NDArray[np.float64]) -> bool:
    """Whether the first row has a trait of a header, such as wavelengths, that no other row has."""
    first, rest = table[0], table[1:]
    if len(rest) < _FEW_ROWS or len(set(first)) < max(len(first), 2) or list(first) == [1, 0]:
        return False  # names differ from one another, and (1, 0) is where a circle starts
    steps = np.diff(table)
    in_order = (steps > 0).all(1) | (steps < 0).all(1)
    evenly_spaced = np.ptp(steps, axis=1) <= 0.02 * abs(steps[:, 0])
    integers = (table % 1 == 0).all(1)
    far_off = np.mean(abs(first - rest.mean(0)) > np.ptp(rest, axis=0)) >= 0.5
    traits = np.column_stack([in_order, evenly_spaced, integers])  # [N, 3]
    only_in_first = traits[0] & ~traits[1:].any(0)
    return bool(only_in_first.any() or (traits[0, 0] and far_off))


def starts_with_labels(table: NDArray[np.float64], name: str) -> bool:
    """Whether the first column, which is called `name`, looks like row labels, an index or a time."""
    labels, rest = table[:, 0], table[:, 1:]
    if len(table) <= _FEW_ROWS or not rest.size:
        return False
    drowns = labels.var() > 100 * rest.var(0).sum()
    if (np.diff(labels) > 0).all() and (drowns or _TIME.fullmatch(name)):
        return True
    if (labels % 1).any():
        return False
    integers = [column for column in rest.T[:3] if not (column % 1).any()]
    is_grid = any(np.mean(np.diff(column) == 0) > 0.75 for column in integers)
    counts_up = np.mean(np.diff(labels) == 1) > 0.75 and not is_grid
    # Large integers all differ by chance, and then so do those of about that size beside them.
    alike = [len(np.unique(each)) == len(each) and np.ptp(each) < 10 * np.ptp(labels) for each in integers]
    all_differ = len(np.unique(labels)) == len(labels) and sum(alike) < len(rest.T[:3])
    return bool(counts_up or all_differ or (drowns and (rest % 1).any()))


def ends_with_total(table: NDArray[np.float64]) -> bool:
    """Whether the last row is the sum of the others, as spreadsheets and pivot tables add one."""
    is_telling = len(table) > _FEW_ROWS and np.count_nonzero(table[-1]) > 1
    return bool(is_telling and np.allclose(table[-1], table[:-1].sum(0), rtol=1e-3, atol=0))
