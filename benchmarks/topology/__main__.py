"""`python -m benchmarks.topology [noise | real FOLDER | thin | ripser | scale]`."""

from pathlib import Path
from typing import NamedTuple

import click
from tqdm import tqdm

from benchmarks import machine
from benchmarks.topology import accuracy, comparison, costs, records


class Options(NamedTuple):
    jobs: int
    seeds: tuple[int, ...]
    out: Path


@click.group(invoke_without_command=True)
@click.option("--jobs", default=2, show_default=True, help="Processes, of one thread each.")
@click.option("--seed", "seeds", type=int, multiple=True, default=accuracy.HELD_OUT_SEEDS)
@click.option(
    "--group", "groups", type=click.Choice(accuracy.GROUPS), multiple=True, default=list(accuracy.GROUPS)
)
@click.option(
    "--out", type=click.Path(path_type=Path), default=machine.RESULTS, help="Elsewhere, the docs stay."
)
@click.pass_context
def main(
    context: click.Context, jobs: int, seeds: tuple[int, ...], groups: tuple[str, ...], out: Path
) -> None:
    """Count how often `fit` is right, and how often it is wrong and says that it is reliable."""
    context.obj = Options(jobs, seeds, out)
    if context.invoked_subcommand is None:
        fits = records.collect("topology", accuracy.run(groups, seeds, jobs), out)
        records.publish("topology", accuracy.summary(fits), out)


@main.command()
@click.pass_obj
def thin(options: Options) -> None:
    """Noiseless tori whose tube is so thin that they look like rings."""
    fits = accuracy.run(list(accuracy.THIN_GROUPS), options.seeds, options.jobs)
    found = records.collect("topology-thin", fits, options.out)
    records.publish("topology-thin", accuracy.summary(found), options.out)


def _compare(name: str, cases: list[comparison.Case], options: Options) -> None:
    found = records.collect(name, accuracy.in_parallel(comparison.measure, cases, options.jobs), options.out)
    records.publish(name, comparison.summary(found), options.out)


peer_seeds = click.option("--peer-seeds", default=1, show_default=True, help="How many Ripser runs on too.")


@main.command()
@peer_seeds
@click.pass_obj
def noise(options: Options, peer_seeds: int) -> None:
    """The noise benchmark, beside Ripser."""
    _compare("topology-noise", list(comparison.noise_cases(options.seeds, peer_seeds)), options)


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--shapes", type=click.Path(exists=True, path_type=Path), default=comparison.REAL_SHAPES)
@peer_seeds
@click.pass_obj
def real(options: Options, folder: Path, shapes: Path, peer_seeds: int) -> None:
    """FOLDER's NAME.npy for each entry of the JSON file --shapes, whole and shuffled, beside Ripser."""
    _compare("topology-real", list(comparison.real_cases(folder, shapes, options.seeds, peer_seeds)), options)


@main.command()
@click.option("--limit", default=30.0, show_default=True, help="Seconds for each call.")
@click.option("--rows", default=4000, show_default=True)
@click.pass_obj
def ripser(options: Options, limit: float, rows: int) -> None:
    """Time, memory and answer beside Ripser's."""
    found = records.collect("topology-ripser", tqdm(costs.beside_ripser(limit, rows)), options.out)
    records.publish("topology-ripser", costs.summary(found), options.out)


@main.command()
@click.option("--limit", default=120.0, show_default=True, help="Seconds for each call.")
@click.option("--rows", default=1_000_000, show_default=True, help="Of the largest cloud.")
@click.pass_obj
def scale(options: Options, limit: float, rows: int) -> None:
    """Time, memory and answer for many rows, and for many charts."""
    found = records.collect("topology-scale", tqdm(costs.at_scale(limit, rows)), options.out)
    records.publish("topology-scale", costs.summary(found), options.out)


if __name__ == "__main__":
    main()
