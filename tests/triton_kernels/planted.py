"""Kernels with one fault each, which the emulator must catch. test_emulated.py runs this file.

With FAULTY false each kernel is right, and must pass.
"""

import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
import ttsem

from benchmarks.gpu import emulated
from benchmarks.gpu.emulator import emulate
from benchmarks.gpu.warp_races import Race


@triton.jit
def read_past_the_end(x, out, SIZE: tl.constexpr, FAULTY: tl.constexpr):
    places = tl.arange(0, 2 * SIZE)
    values = tl.load(x + places, places <= SIZE if FAULTY else places < SIZE)
    tl.store(out + places, 2 * values, places < SIZE)


@triton.jit
def write_before_the_start(x, out, SIZE: tl.constexpr, FAULTY: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(out + places - (1 if FAULTY else 0), 2 * tl.load(x + places))


@triton.jit
def programs_share_an_output(x, out, SIZE: tl.constexpr, FAULTY: tl.constexpr):
    """The second program starts one place early."""
    places = tl.program_id(0) * (SIZE // 2) + tl.arange(0, SIZE // 2)
    shift = tl.program_id(0) if FAULTY else 0
    tl.store(out + places - shift, 2 * tl.load(x + places))


@triton.jit
def read_another_warps_store(x, out, SIZE: tl.constexpr, FAULTY: tl.constexpr):
    """As `forward` would be without the barrier after its codes."""
    places = tl.arange(0, SIZE)
    tl.store(x + places, 2 * tl.load(x + places))
    if not FAULTY:
        tl.debug_barrier()
    opposite = (places + SIZE // 2) % SIZE
    tl.store(out + opposite, tl.load(x + opposite))


@triton.jit
def overwrite_what_other_warps_load(x, out, SIZE: tl.constexpr, FAULTY: tl.constexpr):
    """As `leave` would be without its barriers: all four warps load a tile this small."""
    places = tl.arange(0, SIZE)
    doubled = 2 * tl.load(x + places)
    if not FAULTY:
        tl.debug_barrier()
    tl.store(x + places, doubled)
    tl.store(out + places, doubled)


def double(kernel, programs, size, faulty):
    """x and out lie inside larger storages, so that only their own bounds can stop an access."""
    x, out = torch.arange(3.0 * size)[size : 2 * size], torch.zeros(3 * size)[size : 2 * size]
    expected = 2 * x
    with emulate("sm_90"):
        kernel[(programs,)](x, out, size, faulty)
    assert torch.equal(out, expected)


def main():
    for kernel, programs, size, error, message in (
        (read_past_the_end, 1, 512, ttsem.MemoryFault, "unmapped"),
        (write_before_the_start, 1, 512, ttsem.MemoryFault, "unmapped"),
        (programs_share_an_output, 2, 512, Race, "between programs"),
        (read_another_warps_store, 1, 512, Race, "between warps"),
        (overwrite_what_other_warps_load, 1, 16, Race, "between warps"),
    ):
        double(kernel, programs, size, faulty=False)
        with pytest.raises(error, match=message):
            double(kernel, programs, size, faulty=True)

    # A kernel that no check runs is a failure too.
    with (
        mock.patch.object(emulated, "CHECKS", {"overlap": emulated.CHECKS["overlap"]}),
        mock.patch.object(sys, "argv", ["emulated"]),
        pytest.raises(SystemExit, match=r"No check ran .*leave_kernel"),
    ):
        emulated.main()


if __name__ == "__main__":
    main()
