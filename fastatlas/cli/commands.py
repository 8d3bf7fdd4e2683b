"""The commands and their options. Results go to standard output, and all else to standard error."""

import json
import os
import platform
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from numpy.typing import NDArray

import fastatlas
from fastatlas._checks import ACTIVATIONS
from fastatlas.checking import benchmark
from fastatlas.checking.contenders import random_layer
from fastatlas.cli import folder
from fastatlas.cli.files import read_rows
from fastatlas.cli.layout import DELIMITERS
from fastatlas.cli.table import TextOptions
from fastatlas.ops.backends import BACKENDS
from fastatlas.ops.dispatch import explain

_DEMO_ROWS = 4000
_DTYPES = ("float32", "bfloat16", "float16")
_POSITIVE = click.IntRange(min=1)


class _Path(click.Path):
    """Also expands a ~ that the shell left alone, as in --out=~/results."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


_FOLDER = _Path(file_okay=False, path_type=Path)

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Default 0.")
_backend = click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="Default auto.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace earlier results in --out.")


@contextmanager
def _as_message(prefix: str = "") -> Iterator[None]:
    """Show the library's complaints about its input without a traceback."""
    try:
        yield
    except MemoryError as error:  # Python's own has no message
        raise click.ClickException(f"{prefix}out of memory. {error}".rstrip()) from error
    except (ValueError, TypeError, LookupError, RuntimeError, OSError) as error:
        raise click.ClickException(f"{prefix}{str(error) or type(error).__name__}") from error


def _device(_: click.Context, __: click.Parameter, name: str | None) -> torch.device | None:
    try:
        return None if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # a build without CUDA asserts
        raise click.BadParameter(f"{name!r} is not available: {str(error).splitlines()[0]}") from error


def _fit_and_report(
    rows: NDArray[Any],
    notes: list[str],
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    uniform_angles: bool = False,
    **options: Any,
) -> None:
    from fastatlas.cli import results  # loads GUDHI, which --help and info can do without

    with _as_message():
        result = fastatlas.fit(rows, **options)
        summary = results.summarise(result, options["seed"], notes, options["chart_dim"] is None)
        if not as_json:
            click.echo(results.as_text(summary))
        if out is not None:
            # Being terminated unwinds as Ctrl-C does, which removes the scratch folder.
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            try:
                with folder.staged(out, overwrite) as stage:
                    results.save(result, rows, summary, uniform_angles, stage)
            finally:
                signal.signal(signal.SIGTERM, previous)
            click.echo(f"Wrote the summary, the pictures and the layer to {out}", err=True)
        if as_json:
            click.echo(json.dumps(summary))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(fastatlas.__version__, prog_name="fastatlas")
def main() -> None:
    """Fit an atlas of charts to data, and read the data's shape from how they overlap."""


@main.command()
@click.argument("file", type=_Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--chart-dim", type=_POSITIVE, help="1 for a curve, 2 for a surface. Default: chosen from the data."
)
@click.option("--out", type=_FOLDER, help="Folder for the summary, the pictures and the layer.")
@_overwrite
@click.option("--uniform-angles", is_flag=True, help="Spread the rows evenly around each loop, in --out.")
@click.option("--n-charts", type=_POSITIVE, help="Number of charts. Default: chosen from the data.")
@click.option("--steps", type=click.IntRange(min=0), help="Training steps. Default: chosen from the data.")
@click.option("--top-k", type=_POSITIVE, help="Route each row to this many charts. Default: all.")
@_seed
@click.option("--device", callback=_device, help="Such as cuda. Default cpu.")
@_backend
@click.option("--tensor", metavar="NAME", help="Which tensor of a .safetensors file to read.")
@click.option("--columns", help="Text: names, numbers from 1, or ranges, such as x,y,z or 2-4 or 2-.")
@click.option("--delimiter", type=click.Choice(list(DELIMITERS)), help="Text. Default: found in the file.")
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="Text: decimal mark. Default: found in the file."
)
@click.option(
    "--skip-lines", type=click.IntRange(min=0), default=0, help="Text: lines to pass over at the top."
)
@click.option("--no-header", is_flag=True, help="Text: the first row of numbers is data, whatever it holds.")
@click.option("--encoding", default=TextOptions.encoding, help="Text. Default UTF-8.")
@_json
def fit(
    file: Path, out: Path | None, overwrite: bool, tensor: str | None, as_json: bool, **options: Any
) -> None:
    """Fit FILE and print its Betti numbers.

    FILE holds one point in each row. It is .npy, .safetensors, or text that is delimited by commas,
    semicolons, tabs or spaces, with or without a header.
    """
    if options["uniform_angles"] and out is None:
        raise click.UsageError("--uniform-angles needs --out, where the angles are written.")
    text = TextOptions(**{name: options.pop(name) for name in vars(TextOptions())})
    if out is not None:
        with _as_message():
            folder.check(out, overwrite)
    with _as_message(f"{click.format_filename(file)}: "):
        rows, notes = read_rows(file, tensor, text)
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    _fit_and_report(rows, notes, out, overwrite, as_json, **options)


def _torus(seed: int) -> NDArray[np.float64]:
    """Radii 2 and 1, with a little noise."""
    rng = np.random.default_rng(seed)
    around, through = rng.uniform(0, 2 * np.pi, (2, _DEMO_ROWS))
    radius = 2 + np.cos(through)
    points = np.column_stack([radius * np.cos(around), radius * np.sin(around), np.sin(through)])
    return rng.normal(points, 0.025)


@main.command()
@click.option("--out", type=_FOLDER, help="Folder for the summary, the pictures and the layer.")
@_overwrite
@_seed
@_backend
@_json
def demo(out: Path | None, overwrite: bool, seed: int, backend: str, as_json: bool) -> None:
    """Fit a torus, whose Betti numbers are (1, 2, 1)."""
    if out is not None:
        with _as_message():
            folder.check(out, overwrite)
    click.echo(f"Fitting {_DEMO_ROWS:,} noisy points on a torus.", err=True)
    _fit_and_report(_torus(seed), [], out, overwrite, as_json, chart_dim=2, seed=seed, backend=backend)


@main.command()
@click.option("--rows", type=_POSITIVE, default=2048, help="N, the rows in a batch. Default 2048.")
@click.option("--dim", type=_POSITIVE, default=768, help="D, the width of a row. Default 768.")
@click.option("--n-charts", type=_POSITIVE, default=32, help="m, the number of charts. Default 32.")
@click.option("--chart-dim", type=_POSITIVE, default=16, help="d, a chart's coordinates. Default 16.")
@click.option("--top-k", type=_POSITIVE, help="Route each row to this many charts. Default: all.")
@click.option("--hidden-dim", type=_POSITIVE, help="Curve the charts by a hidden layer. Default: flat.")
@click.option("--n-features", type=_POSITIVE, help="Add this many features. Default: none.")
@click.option("--feature-k", type=_POSITIVE, help="How many features a row uses.")
@click.option("--decoder-activation", type=click.Choice(ACTIVATIONS), default="relu", help="Default relu.")
@click.option("--dtype", type=click.Choice(_DTYPES), default="float32", help="Default float32.")
@click.option("--device", callback=_device, help="Such as cuda. Default cpu.")
@_backend
@click.option("--no-compile", is_flag=True, help="Leave out the peers that torch.compile builds.")
@_json
def bench(rows: int, dtype: str, no_compile: bool, as_json: bool, **options: Any) -> None:
    """Check a random layer against float64, and time it beside the best plain PyTorch."""
    torch.manual_seed(0)
    with _as_message():
        layer, x = random_layer(rows, dtype=getattr(torch, dtype), **options)
        try:
            report = benchmark(layer, x, compile_peers=not no_compile)
        except AssertionError as wrong:
            raise click.ClickException(str(wrong)) from wrong
    click.echo(json.dumps(report.to_dict()) if as_json else report)


@main.command()
@_json
def info(as_json: bool) -> None:
    """Show the versions, each backend's state, what "auto" takes, and the rules that it follows."""
    versions = {
        "fastatlas": fastatlas.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    report = {"versions": versions, **explain()}
    if as_json:
        click.echo(json.dumps(report))
        return
    headings = {
        "versions": "Versions",
        "backends": "Backends",
        "auto": 'On each device, "auto" takes',
        "rules": "How a call is dispatched",
    }
    for section, entries in report.items():
        click.echo(headings[section])
        for name, text in entries.items():
            label = f"  {name:11}"
            click.echo(
                click.wrap_text(text, width=110, initial_indent=label, subsequent_indent=" " * len(label))
            )
