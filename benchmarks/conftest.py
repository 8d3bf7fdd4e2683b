"""Options of the speed suite, the cases that they choose, and the record that a run fills."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.speed import contenders
from benchmarks.speed.cases import Case, cases, cases_in_dtype, cases_of_shape
from benchmarks.speed.record import Record
from fastatlas.checking import machine, timing
from fastatlas.ops import backends

_PEAK_TURNS = 8


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fastatlas").addoption
    add("--device", default="cpu", help="cpu or cuda")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="time the layers in this dtype alone")
    add("--shape", action="append", metavar="N,D,m,d[,k]", help="time this layer in place of the suite's")
    add("--cases-of", type=Path, metavar="BASELINE", help="time the cases that this baseline has")
    add("--smoke", action="store_true", help="tiny shapes, to rehearse the suite")
    add("--record", type=Path, help="write the results here as they come")
    add("--resume", action="store_true", help="keep what --record holds, and time the rest")
    add("--slow-kernel", metavar="NAME", help="launch this kernel twice, e.g. mix_forward")


def _chosen_cases(options: Any) -> list[Case]:
    if options.shape:
        return [case for text in options.shape for case in cases_of_shape(text, options.dtype or "float32")]
    suite = (
        Record.read(options.cases_of).planned() if options.cases_of else cases(options.device, options.smoke)
    )
    return cases_in_dtype(suite, options.dtype) if options.dtype else suite


def _opened_record(options: Any) -> Record:
    """With --benchmark-disable nothing is timed, so nothing is written."""
    record = Record.begin(options.device, None if options.benchmark_disable else options.record)
    if options.resume and options.record.exists():
        record.resume(Record.read(options.record))
    record.content["trial"] = bool(options.smoke or options.slow_kernel or record.content.get("trial"))
    return record


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    if options.resume and options.record is None:
        raise pytest.UsageError("--resume needs --record, the file to carry on from")
    kind = options.device.partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise pytest.UsageError(f"--device must be cpu or cuda, got {options.device!r}")
    if kind == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device {options.device} needs a GPU, and torch sees none")
    try:
        _chosen_cases(options)
        _opened_record(options)
    except (ValueError, OSError) as error:
        raise pytest.UsageError(str(error)) from error


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Every id starts with the device, so that saved runs never compare a CPU's time with a GPU's."""
    options = metafunc.config.option
    device, is_rehearsal = options.device, options.smoke or options.benchmark_disable
    if "case" not in metafunc.fixturenames:
        turns = range(1 if is_rehearsal else _PEAK_TURNS)
        metafunc.parametrize("turn", turns, ids=[f"{device}/{turn}" for turn in turns])
        return

    earlier = _opened_record(options)
    # In a case that was cut short, every contender takes the later turns, so that they still alternate.
    runs = [
        (case, name, turn)
        for case in _chosen_cases(options)
        if earlier.missing([case])
        for turn in range(timing.N_TURNS if device == "cpu" and not is_rehearsal else 1)
        for name in contenders.names(case, device)
        if turn > 0 or not earlier.has(case, name)
    ]
    runs.sort(key=lambda run: earlier.count_faults(*run[:2]))
    ids = [f"{device}/{case.name}/{name}/{turn}" for case, name, turn in runs]
    metafunc.parametrize(("case", "contender", "turn"), runs, ids=ids)


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: dict[str, Any]) -> None:
    machine_info.update(machine.describe(config.option.device))


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> str:
    return str(pytestconfig.option.device)


@pytest.fixture(scope="session")
def record(request: pytest.FixtureRequest) -> Record:
    record = _opened_record(request.config.option)
    chosen = (item.callspec.params.get("case") for item in request.session.items)
    record.plan(dict.fromkeys(case for case in chosen if isinstance(case, Case)))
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
