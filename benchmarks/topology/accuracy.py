"""Every shape, under every condition, with `fit`'s defaults and after training."""

import collections
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import fastatlas
from benchmarks import docs
from benchmarks.topology.records import Record
from benchmarks.topology.shapes import GAUSSIANS, OTHERS, SHAPES, TEN, THIN_TORI, cloud

# No constant of the library was chosen by looking at these.
HELD_OUT_SEEDS = (9001, 9002, 9003, 9004, 9005)


class Group(NamedTuple):
    shapes: Sequence[str]
    conditions: dict[str, Any]
    top_k: int | None = None


GROUPS = {
    "ten shapes, 2% noise": Group(list(TEN), {}),
    "ten shapes in R^64, 20% noise": Group(list(TEN), {"noise": 0.2, "dim": 64}),
    "twelve other shapes, 2% noise": Group(list(OTHERS), {}),
    "ten shapes, 5% outliers": Group(list(TEN), {"outliers": 0.05}),
    "ten shapes, 1,000 rows": Group(list(TEN), {"rows": 1000}),
    "torus, 25% noise": Group(["torus"], {"noise": 0.25}),
    "Gaussians in 2 to 64 dimensions": Group(list(GAUSSIANS), {}),
    "ten shapes, top_k=8": Group(list(TEN), {}, top_k=8),
}
THIN_GROUPS = {
    f"tori from 6:1 to 25:1, {rows:,} rows": Group(list(THIN_TORI), {"rows": rows, "noise": 0})
    for rows in (4000, 20_000)
}


def _fit_one(case: tuple[str, str, int]) -> Record:
    title, name, seed = case
    group, shape = (GROUPS | THIN_GROUPS)[title], SHAPES[name]
    rows = cloud(shape, seed, **group.conditions)
    result = fastatlas.fit(rows, shape.chart_dim, top_k=group.top_k, seed=seed, progress=False)
    start, end = result.history[0].reconstruction, result.history[result.kept_checkpoint].reconstruction
    return {
        "group": title,
        "shape": name,
        "seed": seed,
        "betti": result.topology.betti,
        "right": result.topology.betti == shape.betti,
        "reliable": result.topology.reliable,
        "n_charts": result.layer.n_charts,
        "n_outliers": result.n_outliers,
        "error_ratio": end / start if start else 1.0,
    }


def run(titles: Sequence[str], seeds: Sequence[int], jobs: int) -> Iterator[Record]:
    groups = GROUPS | THIN_GROUPS
    cases = [(title, name, seed) for seed in seeds for title in titles for name in groups[title].shapes]
    return in_parallel(_fit_one, cases, jobs)


def in_parallel(measure: Callable[[Any], Record], cases: Sequence[Any], jobs: int) -> Iterator[Record]:
    with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, (1,)) as pool:
        yield from tqdm(pool.imap(measure, cases), total=len(cases))


def summary(records: list[Record]) -> str:
    def line(title: str, fits: list[Record]) -> list[object]:
        return [
            title,
            len(fits),
            sum(fit["right"] for fit in fits),
            sum(fit["reliable"] for fit in fits),
            sum(fit["reliable"] and not fit["right"] for fit in fits),
            f"{statistics.median(fit['error_ratio'] for fit in fits):.2f}",
        ]

    by_group = collections.defaultdict(list)
    for record in records:
        by_group[record["group"]].append(record)
    header = [
        "Data",
        "Fits",
        "Right",
        "Marked reliable",
        "Wrong and marked reliable",
        "Median error, trained / placed",
    ]
    table = docs.table(header, [*(line(*item) for item in by_group.items()), line("all", records)])
    misses = collections.Counter(f"{fit['shape']} ({fit['group']})" for fit in records if not fit["right"])
    listed = "; ".join(f"{count} x {what}" for what, count in misses.items()) or "none"
    return f"{table}\n\nWrong: {listed}."
