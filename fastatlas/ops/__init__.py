"""The fused ops. Each has a twin in `fastatlas.reference` that takes the same arguments but `backend`."""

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
