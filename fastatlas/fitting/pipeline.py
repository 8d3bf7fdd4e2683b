"""`fit`: from data to its Betti numbers, and a trained atlas that shows them.

The steps are: read and clean the rows (`dataset`), cover them many times and count the votes (`survey`), look
for reasons to doubt the answer (`doubts`), find a gate that shows it (`gate_choice`), and train (`training`).
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from tqdm.auto import tqdm

from fastatlas import _checks
from fastatlas._torch import without_autocast, without_tf32
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.doubts import find_doubts, layer_differs
from fastatlas.fitting.gate_choice import choose_gate
from fastatlas.fitting.gate_reading import layer_overlaps
from fastatlas.fitting.notes import notes_about
from fastatlas.fitting.region import Region
from fastatlas.fitting.result import FitResult
from fastatlas.fitting.source import Source
from fastatlas.fitting.survey import Survey, total_betti
from fastatlas.fitting.training import default_steps, train_charts
from fastatlas.geometry import Cover
from fastatlas.layer import AtlasAutoencoder
from fastatlas.ops import backends, dispatch
from fastatlas.topology.reading import Filtration, Topology
from fastatlas.training import Data, mean_losses
from fastatlas_kernels import interface

_MAX_CHARTS = 1 << 15  # whose W takes 8 GB
_MAX_STEPS = 10**9  # weeks of training


def fit(
    data: Data,
    chart_dim: int | None = None,
    *,
    n_charts: int | None = None,
    steps: int | None = None,
    top_k: int | None = None,
    seed: int = 0,
    progress: bool = True,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> FitResult:
    """Read the Betti numbers of `data` from how charts overlap on it, and fit an atlas that shows them.

    Args:
        data: an array, tensor, data frame or sparse matrix [..., D], or a re-iterable stream of them.
        chart_dim: d, the dimension of the manifold, or the largest if its pieces differ. By default `fit`
            chooses it. The Betti numbers do not depend on it.
        n_charts: m, the layer's number of charts. By default, a number that shows the shape.
        steps: training steps. By default, from the data's size. 0 only places the charts.
        top_k: route each row to this many charts.
        seed: the same seed and data give the same result. The global random state is left alone.
        progress: show a progress bar on standard error.
        device: where to fit. By default, where the data is.
        backend: as for `AtlasAutoencoder`.

    Returns:
        A `FitResult`, which holds the fitted `layer` and its `topology`.

    Example:
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1)
        >>> result = fastatlas.fit(circle, steps=0, progress=False)
        >>> result.topology.betti  # one piece, with one loop
        (1, 1, 0)
    """
    _check_options(chart_dim, n_charts, steps, top_k, seed, backend)
    rng = np.random.default_rng(seed)
    source_rng, doubt_rng, gate_rng = rng.spawn(3)  # so that no option changes the covers, or the doubts
    source = Source(data, int(source_rng.integers(2**62)))

    with torch.inference_mode(False), without_tf32():
        with tqdm(desc="Reading", bar_format="{desc}", disable=not progress, leave=False) as bar:
            dataset = Dataset(source, chart_dim or 1, n_charts or top_k or 1, device, rng)
            # Rows that are too wide for the kernels get one warning below, and not one from each op and size.
            running = "reference" if backend == "auto" and dataset.dim > interface.MAX_DIM else backend

            bar.set_description_str("Covering")
            with torch.no_grad(), without_autocast(dataset.device):
                surveys = [Survey(Region(rows), running, rng) for rows in dataset.regions.rows]
                doubts = find_doubts(surveys, dataset, chart_dim, doubt_rng)
                chart_dim = chart_dim or max(survey.dimension() for survey in surveys)
                cover = choose_gate(dataset, surveys, chart_dim, n_charts, top_k, running, gate_rng)
                layer = _placed_layer(dataset, cover, chart_dim, top_k, backend, running)

        steps = default_steps(dataset.n_rows, layer) if steps is None else steps
        sizes = (layer.n_charts, chart_dim, dataset.dim)
        chosen = dispatch.choose(backend, layer.enc_weight, *sizes, routed=top_k is not None)
        with torch.enable_grad(), without_autocast(dataset.device), without_autocast(dataset.layer_device):
            tracker, layer.overlap = layer.overlap, None  # W comes from a pass of its own
            history, kept = train_charts(layer, dataset, steps, chosen, surveys, progress, rng)
            overlaps = layer_overlaps(layer, dataset.all_inliers())
            unexplained, unexplained_in_inliers = (
                mean_losses(layer, rows.to(dataset.layer_device))[0] / dataset.variance(rows)
                for rows in (dataset.held_out, dataset.validation)
            )
        assert tracker is not None
        tracker.load_state_dict(overlaps.state_dict())
        layer.overlap, layer.backend = tracker, backend
        reading = Filtration(tracker.compute()).read(insist=True)
        dataset.move_to_origin(layer)

    if reading.betti != total_betti(surveys):
        doubts.append(layer_differs(reading.betti, total_betti(surveys), n_charts, top_k))
    outliers = dataset.outliers.positions()
    n_outliers = len(dataset.outliers if outliers is None else outliers)
    notes = list(notes_about(dataset, n_outliers, outliers_are_found=outliers is not None))
    return FitResult(
        layer=layer,
        topology=_with_the_answer(reading, surveys, doubts, notes),
        unexplained_variance=unexplained,
        inlier_unexplained_variance=unexplained_in_inliers,
        history=history,
        kept_checkpoint=kept,
        chart_dim=chart_dim,
        n_rows=dataset.n_rows,
        outliers=outliers,
        n_outliers=n_outliers,
        dead_share=1 - len(reading.charts) / layer.n_charts,
        backend=chosen,
    )


def _check_options(
    chart_dim: int | None, n_charts: int | None, steps: int | None, top_k: int | None, seed: int, backend: str
) -> None:
    if chart_dim is not None:
        _checks.positive_int("chart_dim", chart_dim)
    for name, size, least, most in (
        ("n_charts", n_charts, 1, _MAX_CHARTS),
        ("top_k", top_k, 1, _MAX_CHARTS),
        ("steps", steps, 0, _MAX_STEPS),
    ):
        if size is not None:
            _checks.count(name, size, least)
            if size > most:
                raise ValueError(f"{name} must be at most {most:,}, got {size}")
    _checks.count("seed", seed)
    if n_charts is not None and top_k is not None and top_k > n_charts:
        raise ValueError(f"top_k must be at most n_charts = {n_charts}, got {top_k}")
    _checks.one_of("backend", backend, backends.BACKENDS)


def _placed_layer(
    dataset: Dataset, cover: Cover, chart_dim: int, top_k: int | None, backend: str, running: str
) -> AtlasAutoencoder:
    """A layer with the gate of `cover`. It is built for `backend`, and for now it runs on `running`."""
    # `initialize` replaces every value that the constructor draws, so the caller gets the draws back.
    with torch.random.fork_rng(devices=[]):
        sizes = dataset.dim, len(cover.centres), chart_dim
        layer = AtlasAutoencoder(*sizes, top_k=top_k, track_overlap=True, backend=backend, device="cpu")
    layer.to(dataset.device, torch.float32).eval()
    layer.backend = running
    layer.initialize(dataset.training, cover=dataset.in_data_units(cover))
    return layer.to(dataset.layer_device)


def _with_the_answer(
    reading: Topology, surveys: Sequence[Survey], doubts: Sequence[str], notes: Sequence[str]
) -> Topology:
    """The layer's `reading`, with the covers' answer, and its support in the region where that is weakest."""
    voting = [survey for survey in surveys if survey.ladder is not None]
    weakest = min(voting or surveys, key=lambda survey: survey.margin)
    return dataclasses.replace(
        reading,
        betti=total_betti(surveys),
        reliable=not doubts,
        warnings=(*doubts, *reading.warnings, *notes),
        n_agreeing=len(weakest.agreeing),
        n_resamples=len(weakest.votes),
        margin=weakest.margin,
    )
