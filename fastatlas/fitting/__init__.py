"""Fitting an atlas to data so that its topology can be trusted."""

from fastatlas.fitting.pipeline import fit
from fastatlas.fitting.result import Checkpoint, FitResult

__all__ = ["Checkpoint", "FitResult", "fit"]
