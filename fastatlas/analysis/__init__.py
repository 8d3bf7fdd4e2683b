"""What a fitted atlas can tell: angles around its loops, its orientation, and what its charts stand for."""

from fastatlas.analysis.description import Description, Entry, Example, describe
from fastatlas.analysis.shape.angles import circular_coordinates
from fastatlas.analysis.shape.orientation import orientable

__all__ = ["Description", "Entry", "Example", "circular_coordinates", "describe", "orientable"]
