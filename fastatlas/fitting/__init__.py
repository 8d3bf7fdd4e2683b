"""Fitting an atlas to data so that its topology can be trusted."""

from fastatlas.fitting.pipeline import fit
from fastatlas.fitting.result import FitResult

__all__ = ["FitResult", "fit"]
