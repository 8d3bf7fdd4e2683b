"""The benchmarks measure memory as `fastatlas.benchmark` does."""

from fastatlas.checking.memory import peak_bytes

__all__ = ["peak_bytes"]
