"""Checking a user's own layer: that its kernels are right, and how fast they are.

parity          `assert_parity` and `check_parity`, over the ways of calling a layer in `paths`
benchmarking    `benchmark`, which returns a `report`
contenders      the calls that it times: the layer's, and those of a `plain_layer` around each of the `peers`
selection       which peers suit a problem
timing, memory, machine, inputs     what those measure with
"""

from fastatlas.checking.benchmarking import benchmark
from fastatlas.checking.parity import ParityReport, assert_parity, check_parity
from fastatlas.checking.report import BenchmarkReport

__all__ = ["BenchmarkReport", "ParityReport", "assert_parity", "benchmark", "check_parity"]
