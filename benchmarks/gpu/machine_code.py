"""Reads a compiled kernel: its registers, its spills and its instructions."""

import re
import subprocess
from functools import cached_property
from pathlib import Path

import triton


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


class AmdCode:
    """`NvidiaCode`'s attributes, from an AMD kernel's assembly."""

    def __init__(self, assembly: Path) -> None:
        text = assembly.read_text()
        self.registers = _number(r"\.vgpr_count:\s+(\d+)", text)
        self.spilled = _number(r"\.private_segment_fixed_size:\s+(\d+)", text)
        self.matrix = "MFMA" if "v_mfma" in text else ""
        self.serialised = False
        self.loop: list[str] = []


class NvidiaCode:
    """`serialised` and `loop` disassemble the kernel, which takes about as long as compiling it.

    Attributes:
        registers: for each thread.
        spilled: bytes for each thread.
        matrix: the tensor-core instruction, or "".
    """

    # Each PTX instruction for the tensor cores, and the machine instruction that it becomes.
    _MATRIX = (("tcgen05.mma", "UTCMMA"), ("wgmma.mma_async", "HGMMA"), ("mma.sync", "HMMA"))

    def __init__(self, cubin: Path) -> None:
        self._cubin = cubin
        usage, ptx = self._dump("-res-usage"), cubin.with_suffix(".ptx").read_text()
        self.registers = _number(r"REG:(\d+)", usage)
        self.spilled = _number(r"STACK:(\d+)", usage)
        self.matrix = next((name for instruction, name in self._MATRIX if instruction in ptx), "")

    def _dump(self, option: str) -> str:
        command = [triton.knobs.nvidia.cuobjdump.path, option, str(self._cubin)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def _instructions(self) -> dict[int, str]:
        """By address."""
        found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", self._dump("-sass"))
        return {int(address, 16): instruction for address, instruction in found}

    @property
    def serialised(self) -> bool:
        """Whether every wgmma is awaited before the next starts."""
        if self.matrix != "HGMMA":
            return False
        wgmma = [line for line in self._instructions.values() if line.startswith("HGMMA")]
        return len(wgmma) > 1 and all("gsb0" in line for line in wgmma)

    @property
    def loop(self) -> list[str]:
        """The instructions of the last innermost loop that does arithmetic."""
        loops = {}  # by first and last address
        for last, instruction in self._instructions.items():
            jump = re.match(r"BRA.* 0x([0-9a-f]+)", instruction)
            if jump and (first := int(jump[1], 16)) < last:
                body = [line for address, line in self._instructions.items() if first <= address <= last]
                if any(line.startswith(("FFMA", "FADD", "H")) for line in body):
                    loops[first, last] = body
        innermost = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
        return loops[innermost[-1]] if innermost else []
