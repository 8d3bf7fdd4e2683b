"""Run the speed suite, compare it with a baseline, or write the baselines into the docs."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import pytest

from benchmarks import machine
from benchmarks.speed import report
from benchmarks.speed.cases import cases
from benchmarks.speed.record import BASELINES, Record, regressions

_LATEST = machine.ROOT / ".benchmarks" / "speed.json"
_FILE = click.Path(dir_okay=False, path_type=Path)
_Command = Callable[..., None]


def _options(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    def add_all(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


_choosing = _options(
    click.option("--device", default="cpu", show_default=True, help="cpu or cuda."),
    click.option("--only", metavar="EXPR", help="The cases that match, as for pytest -k."),
    click.option("--dtype", help="The layers in this dtype alone."),
    click.option(
        "--shape", metavar="N,D,m,d[,k]", multiple=True, help="This layer, in place of the suite's."
    ),
    click.option("--smoke", is_flag=True, help="Tiny shapes, to rehearse the suite."),
)
_recording = _options(
    click.option("--resume", is_flag=True, help="Keep what --out holds, and time the rest."),
    click.option("--slow-kernel", metavar="NAME", help="Launch this kernel twice, e.g. mix_forward."),
    click.option("--out", type=_FILE, default=_LATEST, help="Rewritten as results come."),
)
_baseline = click.option(
    "--baseline", type=_FILE, help="Default: this hardware's, in benchmarks/results/speed."
)


def _pytest(
    extra: Sequence[str], device: str, only: str | None, dtype: str | None, shape: Sequence[str], smoke: bool
) -> int:
    """Run the chosen cases. Returns pytest's exit status."""
    arguments = [f"--device={device}", "-q", *extra, *(f"--shape={text}" for text in shape)]
    arguments += ["-k", only] if only else []
    arguments += [f"--dtype={dtype}"] if dtype else []
    arguments += ["--smoke"] if smoke else []
    command = [sys.executable, "-m", "pytest", "benchmarks/speed", *arguments]
    return subprocess.run(command, cwd=machine.ROOT).returncode


def _run(
    resume: bool,
    slow_kernel: str | None,
    out: Path,
    only: str | None,
    extra: Sequence[str] = (),
    **choice: Any,
) -> Record:
    arguments = [f"--record={out.resolve()}", "--benchmark-quiet", "--benchmark-columns=min,median,rounds"]
    arguments += ["--resume"] if resume else []
    arguments += [f"--slow-kernel={slow_kernel}"] if slow_kernel else []
    if _pytest([*arguments, *extra], only=only and f"test_peak or ({only})", **choice):
        raise click.ClickException(f"the suite failed; what it finished is in {out}")
    record = Record.read(out)
    click.echo(f"{report.full_table(record)}\n\n{report.derived_table(record)}")
    return record


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@_choosing
def warm(only: str | None, **choice: Any) -> None:
    """Fill torch.compile's cache, and time nothing. Use the number of threads that `run` will."""
    status = _pytest(["--benchmark-disable"], only=f"compiled and ({only})" if only else "compiled", **choice)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise click.ClickException("a compiled peer failed")


@main.command()
@_choosing
@_recording
def run(**suite: Any) -> None:
    """Time fastatlas and its peers."""
    _run(**suite)


@main.command()
@_choosing
@_recording
@_baseline
@click.option("--tolerance", default=0.3, show_default=True, help="The share by which a ratio may fall.")
def compare(baseline: Path | None, tolerance: float, **suite: Any) -> None:
    """Run a baseline's cases, and fail if a ratio has fallen."""
    own_path = Record.begin(suite["device"], None).baseline_path
    path = baseline or own_path
    if not path.exists():
        raise click.ClickException(f"there is no baseline {path}: make one with `run`, then `keep`")
    before = Record.read(path)
    if before.baseline_path != own_path:
        raise click.ClickException(f"{path} is from {before.baseline_path.stem}, and this is {own_path.stem}")
    try:
        found = regressions(_run(extra=[f"--cases-of={path.resolve()}"], **suite), before, tolerance)
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    if found:
        raise click.ClickException("\n  ".join(["regressions:", *found]))
    click.echo("No regression.")


def _check_fit_to_keep(record: Record) -> None:
    if record.content["trial"]:
        raise click.ClickException("a run with --smoke or --slow-kernel cannot be a baseline")
    if missing := record.missing():
        raise click.ClickException(
            f"the run lacks {len(missing)} cases, such as {missing[0]}. Finish it with --resume"
        )
    if not record.results():
        raise click.ClickException("the run timed no case")
    if len(commits := record.content["commits"]) > 1:
        raise click.ClickException(f"a baseline is of one commit, got a run of {' and '.join(commits)}")


@main.command()
@click.argument("result", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=_LATEST)
@_baseline
def keep(result: Path, baseline: Path | None) -> None:
    """Make a finished run a baseline. One of the whole suite is also written into the docs."""
    record = Record.read(result)
    _check_fit_to_keep(record)
    is_whole = not record.missing(cases(record.content["device"], smoke=False))
    path = baseline or record.baseline_path
    if not (baseline or is_whole) and path.exists():
        lost = Record.read(path).results().keys() - record.results().keys()
        if lost:
            raise click.ClickException(
                f"{path} has {len(lost)} cases more. Name another file with --baseline"
            )
    record.write(path)
    click.echo(f"Wrote {path}")
    if is_whole and not baseline:
        _write_docs()


def _write_docs() -> None:
    report.write_docs([Record.read(path) for path in sorted(BASELINES.glob("*.json"))])


@main.command()
def tables() -> None:
    """Write every baseline in benchmarks/results/speed into the docs, whole or not."""
    _write_docs()


if __name__ == "__main__":
    main()
