"""C++ vector kernels (`csrc/`), built once for each instruction set, and their launchers."""

from fastatlas_kernels.cpu.features import features_backward, features_forward
from fastatlas_kernels.cpu.gate import gate_backward, gate_forward
from fastatlas_kernels.cpu.layer import layer_forward
from fastatlas_kernels.cpu.mix import mix_backward, mix_forward, mix_outputs
from fastatlas_kernels.cpu.overlap import overlap_backward, overlap_forward

__all__ = [
    "features_backward",
    "features_forward",
    "gate_backward",
    "gate_forward",
    "layer_forward",
    "mix_backward",
    "mix_forward",
    "mix_outputs",
    "overlap_backward",
    "overlap_forward",
]
