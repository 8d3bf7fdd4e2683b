"""What the commands say and save about a fit."""

import json
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from fastatlas import __version__
from fastatlas.analysis import circular_coordinates, layout, orientable, pieces
from fastatlas.analysis.rows import main_charts
from fastatlas.cli import folder
from fastatlas.fitting import FitResult

_ORIENTABLE = {
    True: "yes",
    False: "no",
    None: "can't tell: the charts are too few, or their planes don't line up",
}


@contextmanager
def _optional(what: str) -> Iterator[None]:
    """For a part whose refusal must not cost the fit. That, and its warnings, become notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "The topology is not reliable")  # as the summary says
        try:
            yield
        except ValueError as error:
            click.echo(f"Note: no {what}: {error}", err=True)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        click.echo(f"Note: {message}", err=True)


def summarise(result: FitResult, seed: int, notes: list[str], is_chart_dim_chosen: bool) -> dict[str, Any]:
    layer, topology = result.layer, result.topology
    is_orientable = None
    with _optional("orientation"):
        is_orientable = orientable(layer, topology)
    return {
        "betti": list(topology.betti),
        "reliable": topology.reliable,
        "n_agreeing": topology.n_agreeing,
        "n_resamples": topology.n_resamples,
        "margin": topology.margin,
        "orientable": is_orientable,
        "warnings": list(topology.warnings),
        "notes": notes,
        "unexplained_variance": result.unexplained_variance,
        "inlier_unexplained_variance": result.inlier_unexplained_variance,
        "backend": result.backend,
        "n_rows": result.n_rows,
        "n_outliers": result.n_outliers,
        "dim": layer.dim,
        "n_charts": layer.n_charts,
        "chart_dim": layer.chart_dim,
        "chart_dim_chosen": is_chart_dim_chosen,
        "top_k": layer.top_k,
        "dead_share": result.dead_share,
        "steps": result.history[-1].step,
        "kept_step": result.history[result.kept_checkpoint].step,
        "seed": seed,
        "relative_tau": topology.relative_tau,
        "window": list(topology.window),
        "loops": topology.nerve.loops(),
        "version": __version__,
    }


def as_text(summary: dict[str, Any]) -> str:
    atlas = f"{summary['n_charts']} charts of dimension {summary['chart_dim']}"
    if summary["chart_dim_chosen"]:
        atlas += " (chosen from the data)"
    atlas += f", {summary['steps']:,} steps"
    if summary["top_k"]:
        atlas += f", top {summary['top_k']} for each row"
    unexplained = f"{summary['unexplained_variance']:.3g} of held-out rows"
    if summary["inlier_unexplained_variance"] != summary["unexplained_variance"]:
        unexplained += f", {summary['inlier_unexplained_variance']:.3g} without the outliers"
    lines = [
        ("Betti numbers", f"{tuple(summary['betti'])}: pieces, loops, voids"),
        ("Reliable", "yes" if summary["reliable"] else "no"),
        ("Orientable", _ORIENTABLE[summary["orientable"]]),
        ("Unexplained variance", unexplained),
        (
            "Data",
            "{n_rows:,} rows of {dim:,} columns, {n_outliers:,} set aside as outliers".format(**summary),
        ),
        ("Atlas", atlas),
        ("Backend", summary["backend"]),
        *(("Warning", warning) for warning in summary["warnings"]),
    ]
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"{name:22}", subsequent_indent=" " * 22)
        for name, text in lines
    )


def save(
    result: FitResult, rows: NDArray[Any], summary: dict[str, Any], uniform_angles: bool, out: Path
) -> None:
    from fastatlas import plots  # matplotlib is slow to load, and only this needs it

    layer, topology, outliers = result.layer, result.topology, result.outliers
    assert layer.overlap is not None and outliers is not None

    def save_for_rows(name: str, values: NDArray[Any]) -> None:
        values[outliers] = -1 if values.dtype.kind == "i" else np.nan
        np.save(out / name, values)

    layer.save_pretrained(out / folder.LAYER)
    save_for_rows(folder.ROW_CHARTS, main_charts(layer, rows))
    figures = (
        plots.nerve(layer, rows, topology, outliers=outliers),
        plots.barcode(topology),
        plots.overlap(layer.overlap.compute()),
        plots.coordinates(layer, rows, outliers=outliers),
        plots.history(result.history),
    )
    for name, figure in zip(folder.PICTURES, figures, strict=True):
        figure.savefig(out / name)

    with _optional("map"):
        save_for_rows(folder.ROW_PIECES, pieces(layer, topology, rows).numpy())
        save_for_rows(folder.ROW_LAYOUT, layout(layer, topology, rows).numpy())
        plots.layout(layer, rows, topology, outliers=outliers).savefig(out / folder.LAYOUT_PICTURE)
    if topology.betti[1]:
        with _optional("angles"):
            angles = circular_coordinates(layer, topology, rows, uniform=uniform_angles)
            save_for_rows(folder.ROW_ANGLES, angles.numpy())
            for name, draw in ((folder.ANGLES_PICTURE, plots.angles), (folder.LOOPS_PICTURE, plots.loops)):
                draw(layer, rows, topology, outliers=outliers, uniform=uniform_angles).savefig(out / name)
    (out / folder.SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
