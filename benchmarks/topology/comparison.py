"""`fit` beside Ripser, on the noise benchmark and on a folder of real files."""

import collections
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import fastatlas
from benchmarks import docs
from benchmarks.topology import peers
from benchmarks.topology.noisy_shapes import NOISY, SIGMAS, noisy_cloud
from benchmarks.topology.records import Record

REAL_SHAPES = Path(__file__).with_name("real.json")


class Case(NamedTuple):
    """Shuffled columns leave no shape to know, so `betti` is None, and only a loop or void is wrong."""

    group: str
    name: str
    seed: int
    load: Callable[[], NDArray[np.float32]]
    chart_dim: int | None
    betti: tuple[int, int, int] | None
    with_peers: bool


def _draw(name: str, seed: int, sigma: float, bent: bool) -> NDArray[np.float32]:
    return noisy_cloud(NOISY[name], seed, sigma, bent)  # by name, as a shape cannot go to another process


def noise_cases(seeds: Sequence[int], peer_seeds: int) -> Iterator[Case]:
    for index, seed in enumerate(seeds):
        for name, shape in NOISY.items():
            for sigma in SIGMAS:
                for bent in (False, True):
                    load = functools.partial(_draw, name, seed, sigma, bent)
                    group, with_peers = f"sigma {sigma}" + ", bent" * bent, index < peer_seeds and not bent
                    yield Case(group, name, seed, load, shape.chart_dim, shape.betti, with_peers)


def _load(path: Path, shuffle: int | None) -> NDArray[np.float32]:
    rows = np.load(path)
    return rows if shuffle is None else np.random.default_rng(shuffle).permuted(rows, axis=0)


def real_cases(folder: Path, shapes: Path, seeds: Sequence[int], peer_seeds: int) -> Iterator[Case]:
    for name, shape in json.loads(shapes.read_text(encoding="utf-8")).items():
        load = functools.partial(_load, folder / f"{name}.npy")
        for index, seed in enumerate(seeds):
            dim, betti = shape.get("chart_dim"), tuple(shape["betti"])
            yield Case(name, name, seed, functools.partial(load, None), dim, betti, index < peer_seeds)
            yield Case("columns shuffled", name, seed, functools.partial(load, seed), dim, None, False)


def measure(case: Case) -> Record:
    rows = case.load()
    topology = fastatlas.fit(rows, case.chart_dim, seed=case.seed, progress=False).topology
    found = {}
    if case.with_peers and case.betti:
        sample = np.random.default_rng(case.seed).permutation(rows)[: peers.ROWS].astype(float)
        found = {name: peers.finds(of(sample), case.betti) for name, of in peers.DISTANCES.items()}
    return {
        "group": case.group,
        "shape": case.name,
        "seed": case.seed,
        "betti": topology.betti,
        "right": topology.betti == case.betti if case.betti else not any(topology.betti[1:]),
        "reliable": topology.reliable,
        "peers": found,
    }


def summary(records: list[Record]) -> str:
    def line(title: str, fits: list[Record]) -> list[object]:
        compared = [fit["peers"] for fit in fits if fit["peers"]]
        return [
            title,
            f"{sum(fit['right'] for fit in fits)} of {len(fits)}",
            sum(fit["reliable"] for fit in fits),
            sum(fit["reliable"] and not fit["right"] for fit in fits),
            *(
                f"{sum(each[name] for each in compared)} of {len(compared)}" if compared else ""
                for name in peers.DISTANCES
            ),
        ]

    by_group = collections.defaultdict(list)
    for record in records:
        by_group[record["group"]].append(record)
    controls = [title for title in by_group if title.endswith(("bent", "shuffled"))]
    proper = [record for record in records if record["group"] not in controls]
    lines = [line(title, fits) for title, fits in by_group.items() if title not in controls]
    lines += [line("**all of these**", proper), *(line(title, by_group[title]) for title in controls)]
    header = ["Data", "`fit` is right", "Marked reliable", "Wrong and marked reliable"]
    table = docs.table([*header, *(f"Ripser, {name}" for name in peers.DISTANCES)], lines)
    misses = collections.Counter(
        fit["shape"] + f" ({fit['group']})" * (fit["group"] != fit["shape"])
        for fit in proper
        if not fit["right"]
    )
    listed = "; ".join(f"{count} x {what}" for what, count in sorted(misses.items())) or "none"
    return f"{table}\n\nWrong: {listed}."
