"""Checking a user's own layer: that its kernels are right."""

from fastatlas.checking.parity import ParityReport, assert_parity, check_parity

__all__ = ["ParityReport", "assert_parity", "check_parity"]
