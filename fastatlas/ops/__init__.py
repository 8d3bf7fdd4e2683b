"""The fused functions that the layer is built from.

A row has width D, and rows may have any leading dimensions `...`. There are m charts. Each encodes a row as a
code of width d. A *routed* call uses only k charts for each row.

Each function has a twin in `fastatlas.reference`, in plain PyTorch, that takes the same arguments except
`backend`. These hold for all of them:

- The kernels take D up to 16,384, d up to 128, and m up to 4,096, or 32,768 when routed. Past those limits,
  and in float64, `backend="auto"` uses the reference.
- The kernels have first derivatives only. A second derivative needs `backend="reference"`.
- The kernels accept any strides, and accumulate in float32. Their results repeat bit for bit on one machine.
- A wrong shape or device raises `ValueError`, and a wrong dtype `TypeError`. NaN spreads as in PyTorch.
"""

from fastatlas.ops._decode_mix import decode_mix
from fastatlas.ops._features import top_features
from fastatlas.ops._gate import gate
from fastatlas.ops._mix import atlas_mix, atlas_mix_with_error, routed_mix, routed_mix_with_error
from fastatlas.ops._overlap import overlap

__all__ = [
    "atlas_mix",
    "atlas_mix_with_error",
    "decode_mix",
    "gate",
    "overlap",
    "routed_mix",
    "routed_mix_with_error",
    "top_features",
]
