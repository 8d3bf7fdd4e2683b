"""Fixtures that run a test on each backend, and on each build of the C++ kernels."""

import importlib.util
from typing import NamedTuple

import pytest
import torch

from benchmarks.gpu.interpreter import repair_interpreter
from fastatlas_kernels.cpu import extension


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_on_triton: `slow` on the Triton backend, and quick on others")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_triton"):
            parameters = item.callspec.params
            if parameters.get("kernels", parameters.get("fused")) == "triton":
                item.add_marker(pytest.mark.slow)


def slow_on_triton(*values):
    """One case of a parametrised test, which takes seconds in Triton's interpreter."""
    return pytest.param(*values, marks=pytest.mark.slow_on_triton)


def slow(*values):
    """One slow case of a parametrised test."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def triton_target():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        return Target("triton", "cuda")
    repair_interpreter()
    return Target("triton", "cpu")


def select(request, monkeypatch):
    if request.param == "triton":
        return request.getfixturevalue("triton_target")
    isa = extension.default_isa() if request.param == "cpu" else request.param
    if isa not in extension.available_isas():
        pytest.skip(f"the {request.param} kernels are not built, or this processor cannot run them")
    monkeypatch.setattr(extension, "available_isas", lambda: (isa,))
    return Target("cpu", "cpu")


@pytest.fixture(params=["avx512", "avx2", "baseline", "triton"])
def kernels(request, monkeypatch):
    """Every build of every kernel."""
    return select(request, monkeypatch)


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def cpu_kernels(request, monkeypatch):
    return select(request, monkeypatch)


@pytest.fixture(params=["cpu", "triton"])
def fused(request, monkeypatch):
    """Each fused backend once."""
    return select(request, monkeypatch)


@pytest.fixture
def poisoned_memory():
    """In this mode torch.empty returns NaN, so an output that a kernel skips cannot pass by luck."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public switch imports the compiler
    yield
    torch._C._set_deterministic_algorithms(False)
