"""`setup.py`, run with a stand-in for the compiler."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

# It writes its arguments in place of an object file.
OLD_TOOLCHAIN = """#!/bin/sh
case "$*" in *-DWITHOUT_AMX*) ;; *-DMODULE=_avx512*) exit 1 ;; esac
all="$*"
while [ "$1" != -o ]; do shift; done
echo "$all" > "$2"
"""


@pytest.mark.skipif(sysconfig.get_platform() != "linux-x86_64", reason="AMX needs Linux on x86-64")
def test_an_assembler_without_amx_still_gives_the_avx512_build(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    compiler = tmp_path / "compiler"
    compiler.write_text(OLD_TOOLCHAIN)
    compiler.chmod(0o755)
    tools = dict.fromkeys(["CC", "CXX", "LDSHARED", "LDCXXSHARED"], str(compiler))
    folders = ["--build-lib", tmp_path / "lib", "--build-temp", tmp_path / "temp"]
    subprocess.run(
        [sys.executable, "setup.py", "build_ext", *folders],
        cwd=Path(__file__).parents[1],
        env=os.environ | tools,
        check=True,
    )
    built = {path.name.split(".")[0] for path in (tmp_path / "lib").rglob("*.so")}
    assert built == {"_avx512", "_avx2", "_baseline"}
