"""What a fitted atlas can tell: each row's place on the data's shape, and what its charts stand for."""

from fastatlas.analysis.description import Description, Entry, Example, TokenInChart, describe
from fastatlas.analysis.shape.angles import circular_coordinates
from fastatlas.analysis.shape.layout import layout
from fastatlas.analysis.shape.orientation import orientable
from fastatlas.analysis.shape.pieces import pieces

__all__ = [
    "Description",
    "Entry",
    "Example",
    "TokenInChart",
    "circular_coordinates",
    "describe",
    "layout",
    "orientable",
    "pieces",
]
