"""Finds races in global memory between the warps of one program, while `ttsem` executes it.

Triton puts barriers around shared memory by itself, but global memory is left to the kernel. Two warps race
if they touch one address, one of them writes it, and no barrier lies between. That is easy to miss, since a
tile that is smaller than the program is loaded by several warps, and stored by only the first.

A set of warps is an integer with one bit for each.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import ttsem
from ttsem import layouts, races

_BARRIERS = ("ttg.barrier", "gpu.barrier")
# The operations that touch global memory, and the place of the mask among their operands.
_MASK_OPERAND = {"tt.load": 1, "tt.store": 2, "ttg.async_copy_global_to_local": 2}


class Race(Exception):
    """Two accesses whose order the GPU does not fix."""


class _Access(NamedTuple):
    op: ttsem.Op
    addresses: np.ndarray
    warps: np.ndarray  # the set for each address
    lowest: int
    highest: int

    @property
    def writes(self) -> bool:
        return bool(self.op.name == "tt.store")


@functools.cache
def _holders(encoding: str | None, shape: tuple[int, ...] | None, n_warps: int) -> np.ndarray:
    """For each element of a tensor, the set of warps that hold it. Every warp holds a scalar."""
    if not shape:
        return np.array((1 << n_warps) - 1)
    layout = layouts.to_linear_layout(layouts.parse_encoding(encoding), shape, n_warps, 32)
    registers, lanes = np.ogrid[: layout.get_in_dim_size("register"), :32]
    holders = np.zeros(shape, np.int64)
    for warp in range(n_warps):
        indices = races.apply_many(layout, {"register": registers, "lane": lanes, "warp": warp})
        holders[tuple(indices[f"dim{axis}"] for axis in range(len(shape)))] |= 1 << warp
    return holders


def _conflict(earlier: _Access, later: _Access) -> bool:
    if not (earlier.writes or later.writes):
        return False
    if earlier.highest < later.lowest or later.highest < earlier.lowest:
        return False
    write, other = (later, earlier) if later.writes else (earlier, later)
    order = np.argsort(write.addresses)
    nearest = order[np.searchsorted(write.addresses, other.addresses, sorter=order) % len(order)]
    same_address = write.addresses[nearest] == other.addresses
    return bool((same_address & (write.warps[nearest] != other.warps)).any())


class WarpChecker(ttsem.Interp):
    """ttsem's executor, which also raises `Race`."""

    def __init__(self, module: ttsem.Module, memory: ttsem.Memory, grid: Any, n_warps: int) -> None:
        super().__init__(module, memory, grid)
        self.n_warps = n_warps
        self.since_barrier: list[_Access] = []

    def run(self, *arguments: Any) -> Any:
        """Run one program."""
        self.since_barrier.clear()
        return super().run(*arguments)

    def eval_op(self, op: ttsem.Op) -> None:
        if op.name in _BARRIERS or self._moves_between_warps(op):
            self.since_barrier.clear()
        elif op.name in _MASK_OPERAND:
            self._note_access(op)
        super().eval_op(op)

    def _holders_of(self, kind: ttsem.Type) -> np.ndarray:
        return _holders(kind.encoding, kind.shape, self.n_warps)

    def _moves_between_warps(self, op: ttsem.Op) -> bool:
        """Whether this is a change of layout that goes through shared memory, and so has a barrier."""
        if op.name != "ttg.convert_layout":
            return False
        before, after = self._holders_of(op.operand_types[0]), self._holders_of(op.result_types[0])
        return bool((after & ~before).any())

    def _note_access(self, op: ttsem.Op) -> None:
        pointers, mask_at = np.asarray(self.value(op.operands[0])), _MASK_OPERAND[op.name]
        mask = self.value(op.operands[mask_at]) if len(op.operands) > mask_at else True
        mask = np.broadcast_to(np.asarray(mask, bool), pointers.shape)
        addresses, warps = pointers[mask], self._holders_of(op.operand_types[0])[mask]
        if addresses.size == 0:
            return
        if op.name == "tt.store":
            warps = warps & -warps  # the lowest bit: of the warps that hold an element, the first stores it
        access = _Access(op, addresses, warps, addresses.min(), addresses.max())
        for earlier in self.since_barrier:
            if _conflict(earlier, access):
                raise Race(
                    f"a race between warps: {earlier.op.name} at {earlier.op.loc}, {op.name} at {op.loc}"
                )
        self.since_barrier.append(access)
