"""Builds the C++ kernels, once for each instruction set. They are optional: no compiler, no kernels."""

import os
import platform
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("kernels/fastatlas_kernels/cpu/csrc")
# Python's own flags make signed overflow wrap, which costs an instruction for each address in the epilogues.
FLAGS = [
    "-fno-wrapv",
    "-fstrict-overflow",
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
]


def builds_for_x86() -> bool:
    """Whether the target is x86-64 alone. In a cross-compilation, `platform.machine()` is not the target."""
    if sys.platform == "darwin":
        # Left alone, a universal Python builds for both processors at once, and Arm refuses x86's flags.
        flags = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
        return flags.split() == ["-arch", "x86_64"]
    return sysconfig.get_platform().endswith(("x86_64", "amd64"))


class BuildKernels(build_ext):
    """An assembler before binutils 2.36 has no AMX instructions. The rest of the AVX-512 build needs none."""

    def build_extension(self, extension: Extension) -> None:
        try:
            super().build_extension(extension)
        except CompileError:
            if not extension.name.endswith("_avx512"):
                raise
            extension.define_macros.append(("WITHOUT_AMX", None))
            super().build_extension(extension)


ISAS: dict[str, list[str]] = {"baseline": []}  # SSE2 on x86-64, and NEON on Arm
if builds_for_x86():
    ISAS |= {
        "avx2": ["-mavx2", "-mfma", "-mf16c"],
        "avx512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"],
    }

setup(
    packages=find_packages(include=["fastatlas", "fastatlas.*"]) + find_packages("kernels"),
    ext_modules=[
        Extension(
            f"fastatlas_kernels.cpu._{isa}",
            [(SOURCES / "module.cpp").as_posix()],
            depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
            define_macros=[("MODULE", f"_{isa}")],
            extra_compile_args=FLAGS + flags,
            py_limited_api=True,
            optional=True,
        )
        for isa, flags in ISAS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
