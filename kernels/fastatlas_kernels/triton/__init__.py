"""The GPU backend. `gate.py`, `mix.py`, `features.py` and `overlap.py` say which kernels run.

`blocks.py` defines the words that the kernels share, and `config.py` their arguments `P` and `T`.
"""

from fastatlas_kernels.triton.features import features_backward, features_forward
from fastatlas_kernels.triton.gate import gate_backward, gate_forward
from fastatlas_kernels.triton.mix import mix_backward, mix_forward, mix_outputs
from fastatlas_kernels.triton.overlap import overlap_backward, overlap_forward

__all__ = [
    "features_backward",
    "features_forward",
    "gate_backward",
    "gate_forward",
    "mix_backward",
    "mix_forward",
    "mix_outputs",
    "overlap_backward",
    "overlap_forward",
]
