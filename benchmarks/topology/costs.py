"""Time, memory and answer: `fit` beside Ripser, and at scale. Each call gets a process with limits."""

import functools
import importlib
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import fastatlas
from benchmarks import docs
from benchmarks.memory import peak_bytes
from benchmarks.topology.accuracy import HELD_OUT_SEEDS
from benchmarks.topology.records import Record
from benchmarks.topology.shapes import SHAPES, Shape, cloud

Method = Callable[[NDArray[np.float32], Shape], str]

_MEMORY_LIMIT = 8 << 30
_LANDMARKS = 300


def _fit(rows: NDArray[np.float32], shape: Shape, **options: Any) -> str:
    topology = fastatlas.fit(rows, shape.chart_dim, progress=False, **options).topology
    return f"{topology.betti}, {'reliable' if topology.reliable else 'not reliable'}"


def _ripser(rows: NDArray[np.float32], shape: Shape, **options: Any) -> str:
    """Ripser gives bars and leaves the counting to a person, so it is judged in two ways."""
    diagrams = importlib.import_module("ripser").ripser(rows, coeff=3, **options)["dgms"]
    lengths = [bars[:, 1] - bars[:, 0] for bars in diagrams]
    finite = np.sort(np.concatenate(lengths))[:-1]
    cut = finite[np.diff(finite).argmax()]
    by_gap = tuple(int((length > cut).sum()) for length in lengths)
    radii = np.unique(np.concatenate(diagrams))[:-1]
    alive = [((bars[:, :1] <= radii) & (radii < bars[:, 1:])).sum(axis=0) for bars in diagrams]
    possible = (np.stack(alive, axis=1) == shape.betti[: len(diagrams)]).all(axis=1).any()
    return f"{by_gap}; {'some' if possible else 'no'} radius is right"


def _place_and_read(rows: NDArray[np.float32], shape: Shape, n_charts: int) -> str:
    sample = torch.from_numpy(rows)
    layer = fastatlas.AtlasAutoencoder(
        rows.shape[1], n_charts, shape.chart_dim, top_k=8, track_overlap=True, overlap_momentum=None
    )
    layer.initialize(sample[: 16 * n_charts])
    with torch.no_grad():
        for block in sample.split(4096):
            layer(block)
    assert layer.overlap is not None
    start = time.perf_counter()
    betti = fastatlas.read_topology(layer.overlap.compute()).betti
    return f"{betti}, of which reading took {time.perf_counter() - start:.1f} s"


def _prepare() -> None:
    """Imports are not part of any method's time."""
    importlib.import_module("ripser")
    importlib.import_module("fastatlas.fitting")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))


def _timed(method: Method, name: str, conditions: dict[str, Any]) -> Record:
    rows = cloud(SHAPES[name], HELD_OUT_SEEDS[0], **conditions)
    record: Record = {}

    def call() -> None:
        start = time.perf_counter()
        record["answer"] = method(rows, SHAPES[name])
        record["seconds"] = time.perf_counter() - start

    record["bytes"] = peak_bytes(call, "cpu")
    return record


def _measure(label: str, method: Method, name: str, conditions: dict[str, Any], limit: float) -> Record:
    data = ", ".join([name, *(f"{key}={value}" for key, value in conditions.items())])
    record = {"data": data, "truth": SHAPES[name].betti, "method": label}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_prepare)
        try:
            return record | pool.apply_async(_timed, (method, name, conditions)).get(limit)
        except multiprocessing.TimeoutError:
            return record | {"answer": f"none within {limit:g} s"}
        except MemoryError:
            return record | {"answer": f"none within {_MEMORY_LIMIT >> 30} GB"}


def beside_ripser(limit: float, rows: int) -> Iterator[Record]:
    methods: dict[str, Method] = {
        "`fit`": _fit,
        f"Ripser, {_LANDMARKS} landmarks": functools.partial(_ripser, maxdim=2, n_perm=_LANDMARKS),
        "Ripser, all rows, no b2": functools.partial(_ripser, maxdim=1),
        "Ripser, all rows": functools.partial(_ripser, maxdim=2),
    }
    clouds = [("sphere", {}), ("torus", {}), ("torus", {"outliers": 0.05}), ("torus", {"noise": 0.25})]
    for name, conditions in clouds:
        for label, method in methods.items():
            yield _measure(label, method, name, {"rows": rows, **conditions}, limit)


def at_scale(limit: float, largest: int) -> Iterator[Record]:
    for rows in (4000, largest // 10, largest):
        yield _measure("`fit`", _fit, "torus", {"rows": rows}, limit)
    label = "`initialize`, a pass and `read_topology`, m = 4,096, `top_k=8`"
    method = functools.partial(_place_and_read, n_charts=4096)
    yield _measure(label, method, "flat torus", {"rows": largest // 2, "noise": 0}, limit)


def summary(records: list[Record]) -> str:
    def line(record: Record) -> list[object]:
        cost = [f"{record['seconds']:.1f}", round(record["bytes"] / 2**20)] if "bytes" in record else ["", ""]
        return [record["data"], record["truth"], record["method"], *cost, record["answer"]]

    return docs.table(["Data", "Truth", "Method", "Seconds", "Peak MB", "Answer"], map(line, records))
