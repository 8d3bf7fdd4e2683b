"""Rectangles side by side, in lines, as words fill a page."""

import numpy as np

from fastatlas.topology.persistence import Floats

_PAGE_ASPECT = 2.0  # the width over the height that the lines aim for


def pack(sizes: Floats) -> Floats:
    """The centres [n, 2] of rectangles with these widths and heights [n, 2], in order and without overlap."""
    page_width = np.sqrt(_PAGE_ASPECT * sizes.prod(1).sum())
    lines: list[list[int]] = [[]]
    for rectangle in range(len(sizes)):
        line = lines[-1]
        is_full = len(line) >= 2 and sizes[line, 0].sum() + sizes[rectangle, 0] / 2 > page_width
        if is_full:
            lines.append([])
        lines[-1].append(rectangle)

    centres = np.zeros_like(sizes)
    top = 0.0
    for line in lines:
        widths, height = sizes[line, 0], sizes[line, 1].max()
        centres[line, 0] = np.cumsum(widths) - widths / 2
        centres[line, 1] = top - height / 2
        top -= height
    return np.asarray(centres - centres.mean(0))
