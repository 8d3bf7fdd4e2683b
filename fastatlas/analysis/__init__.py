"""What a fitted atlas can tell: angles around its loops, its orientation, and what its charts stand for."""

from fastatlas.analysis.angles import circular_coordinates
from fastatlas.analysis.orientation import orientable

__all__ = ["circular_coordinates", "orientable"]
