"""Options of the speed suite, and the record that it fills."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from benchmarks.speed import contenders
from benchmarks.speed.cases import cases
from benchmarks.speed.record import Record
from fastatlas.ops import backends

# A shared processor slows down for seconds at a time, so the contenders of a case take turns.
_CPU_TURNS = 4


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--smoke", action="store_true", help="tiny shapes, to rehearse the suite")
    parser.addoption("--record", type=Path, help="write the results here as they come")
    parser.addoption("--resume", action="store_true", help="keep what --record holds, and time the rest")
    parser.addoption("--slow-kernel", metavar="NAME", help="launch this kernel twice, e.g. mix_forward")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" in metafunc.fixturenames:
        chosen = cases(metafunc.config.option.device, metafunc.config.option.smoke)
        options = metafunc.config.option
        turns = range(_CPU_TURNS if options.device == "cpu" and not options.smoke else 1)
        runs = [(case, name, turn) for case in chosen for turn in turns for name in contenders.names(case)]
        if options.resume and options.record.exists():
            earlier = Record.read(options.record)
            runs = [run for run in runs if not earlier.has(*run[:2])]
            runs.sort(key=lambda run: earlier.count_faults(*run[:2]))
        ids = [f"{case.name}/{name}/{turn}" for case, name, turn in runs]
        metafunc.parametrize(("case", "contender", "turn"), runs, ids=ids)


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> str:
    return str(pytestconfig.option.device)


@pytest.fixture(scope="session")
def record(pytestconfig: pytest.Config, device: str) -> Record:
    options = pytestconfig.option
    record = Record.begin(device, options.record)
    if options.resume and options.record.exists():
        record.content = Record.read(options.record).content
    record.content["trial"] = bool(options.smoke or options.slow_kernel or record.content.get("trial"))
    return record


@pytest.fixture(autouse=True)
def slowed_kernel(pytestconfig: pytest.Config, device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """A regression made on purpose, to show that `compare` catches one."""
    if name := pytestconfig.option.slow_kernel:
        kernels = backends.load("cpu" if device == "cpu" else "triton")
        launch: Callable[..., Any] = getattr(kernels, name)

        def twice(call: Any) -> Any:
            launch(call)
            return launch(call)

        monkeypatch.setattr(kernels, name, twice)
