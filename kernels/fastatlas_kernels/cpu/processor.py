"""What this processor can multiply quickly."""

import functools

import torch


@functools.cache
def has_bfloat16_units() -> bool:
    """Whether torch's bfloat16 matmul runs on units made for it: AMX, AVX512-BF16, or Arm's.

    Without them it is several times slower than float32. Like torch, this obeys ATEN_CPU_CAPABILITY.
    """
    if not torch.backends.mkldnn.is_available():  # oneDNN is what drives those units
        return False
    capabilities = torch.cpu.get_capabilities()
    on_arm = capabilities.get("bf16", False)
    return bool(on_arm or (_runs_avx512() and capabilities.get("avx512_bf16", False)))


@functools.cache
def has_vnni() -> bool:
    """Whether one AVX-512 instruction both multiplies and adds 16-bit integers."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni", False))


@functools.cache
def has_quick_int16() -> bool:
    """Whether a matrix product of 16-bit integers takes fewer cycles than one of float32.

    An x86 multiplies twice as many of them at a time. But AVX-512 has only two vector units, so without VNNI
    the separate additions use up that gain. NEON multiplies no more of them than of floats.
    """
    if _runs_avx512():
        return has_vnni()
    return bool(torch.cpu.get_capabilities().get("sse2", False))


def _runs_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
