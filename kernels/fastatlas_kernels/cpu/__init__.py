"""C++ vector kernels. One source is built once for each instruction set; `launch.py` calls into it."""

from fastatlas_kernels.cpu.extension import available_isas, default_isa

__all__ = ["available_isas", "default_isa"]
