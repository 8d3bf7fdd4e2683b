"""C++ vector kernels (`csrc/`), built once for each instruction set, and their launchers."""

from fastatlas_kernels.cpu.extension import available_isas, default_isa
from fastatlas_kernels.cpu.mix import mix_backward, mix_forward, mix_outputs
from fastatlas_kernels.cpu.overlap import overlap_backward, overlap_forward

__all__ = [
    "available_isas",
    "default_isa",
    "mix_backward",
    "mix_forward",
    "mix_outputs",
    "overlap_backward",
    "overlap_forward",
]
