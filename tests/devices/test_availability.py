"""A backend counts as available only if it can start. Each obstacle names its cure."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import fastatlas
import fastatlas_kernels
from fastatlas.ops import backends
from fastatlas_kernels.cpu import extension

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None or shutil.which("gcc") is None, reason="needs Triton and gcc"
)
RUN_A_LAYER = """
import torch, fastatlas
from fastatlas_kernels.cpu.extension import default_isa
assert fastatlas.AtlasAutoencoder(8, 4, 2).eval()(torch.randn(5, 8)).isfinite().all()
print(default_isa())
"""


@pytest.fixture
def compiled_triton(monkeypatch):
    """Triton as on a GPU, and not yet tried."""
    importlib.import_module("triton")  # which reads the variable that the other tests need
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    backends._why_triton_cannot_start.cache_clear()
    yield
    backends._why_triton_cannot_start.cache_clear()


@needs_triton
def test_triton_is_available_with_a_compiler_and_headers(compiled_triton):
    assert backends.why_missing("triton") is None


@needs_triton
@pytest.mark.parametrize(
    ("variable", "value", "cure"),
    [("PATH", "", "install gcc"), ("CC", "false", "set CC"), ("CC", "no-such-compiler", "set CC")],
)
def test_triton_is_not_without_a_working_compiler(compiled_triton, monkeypatch, variable, value, cure):
    monkeypatch.setenv(variable, value)
    assert cure in backends.why_missing("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # the interpreter compiles nothing
    assert backends.why_missing("triton") is None


@needs_triton
def test_nor_without_pythons_headers(compiled_triton, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert "python3-dev" in backends.why_missing("triton")


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU driver")
def test_nor_if_it_finds_no_driver_for_torchs_gpu(compiled_triton, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "Triton fails to start" in backends.why_missing("triton")


def test_without_gudhi_reading_a_topology_names_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "gudhi", None)
    monkeypatch.delitem(sys.modules, "fastatlas.topology._gudhi", raising=False)
    with pytest.raises(ModuleNotFoundError, match="needs GUDHI"):
        fastatlas.read_topology(torch.full((3, 3), 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("intact", ["baseline", None])
def test_builds_that_do_not_load_are_passed_over(tmp_path, intact):
    if intact and intact not in extension.available_isas():
        pytest.skip("the C++ kernels are not built")
    package = shutil.copytree(Path(fastatlas_kernels.__file__).parent, tmp_path / "fastatlas_kernels")
    for build in {"avx512", "avx2", "baseline"} - {intact}:
        (package / "cpu" / f"_{build}.abi3.so").write_bytes(b"not a library" * 100)

    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", RUN_A_LAYER],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == str(intact), done.stderr
    assert ("do not load" in done.stderr) == (intact is None)
