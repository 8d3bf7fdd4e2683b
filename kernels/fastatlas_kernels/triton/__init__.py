"""The GPU backend. `mix.py` and `overlap.py` say which kernels run; each kernel has a file of its own."""

from fastatlas_kernels.triton.config import INTERPRETED
from fastatlas_kernels.triton.mix import mix_backward, mix_forward, mix_outputs
from fastatlas_kernels.triton.overlap import overlap_backward, overlap_forward

__all__ = ["INTERPRETED", "mix_backward", "mix_forward", "mix_outputs", "overlap_backward", "overlap_forward"]
