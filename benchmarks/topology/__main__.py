"""`python -m benchmarks.topology [ripser | scale]`."""

from pathlib import Path

import click
from tqdm import tqdm

from benchmarks import machine
from benchmarks.topology import accuracy, costs, records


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
    context.obj = out
    if context.invoked_subcommand is None:
        total = len(seeds) * sum(len(accuracy.GROUPS[title].shapes) for title in groups)
        fits = records.collect("topology", tqdm(accuracy.run(groups, seeds, jobs), total=total), out)
        records.publish("topology", accuracy.summary(fits), out)


@main.command()
@click.option("--limit", default=30.0, show_default=True, help="Seconds for each call.")
@click.option("--rows", default=4000, show_default=True)
@click.pass_obj
def ripser(out: Path, limit: float, rows: int) -> None:
    """Time, memory and answer beside Ripser's."""
    found = records.collect("topology-ripser", tqdm(costs.beside_ripser(limit, rows)), out)
    records.publish("topology-ripser", costs.summary(found), out)


@main.command()
@click.option("--limit", default=120.0, show_default=True, help="Seconds for each call.")
@click.option("--rows", default=1_000_000, show_default=True, help="Of the largest cloud.")
@click.pass_obj
def scale(out: Path, limit: float, rows: int) -> None:
    """Time, memory and answer for many rows, and for many charts."""
    found = records.collect("topology-scale", tqdm(costs.at_scale(limit, rows)), out)
    records.publish("topology-scale", costs.summary(found), out)


if __name__ == "__main__":
    main()
