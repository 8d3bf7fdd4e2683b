"""`fit`: from data to a trained atlas and its Betti numbers."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastatlas import _checks
from fastatlas._torch import without_autocast, without_tf32
from fastatlas.fitting.dataset import Dataset
from fastatlas.fitting.gate_choice import choose_gate
from fastatlas.fitting.result import FitResult
from fastatlas.fitting.source import Source
from fastatlas.fitting.survey import Survey
from fastatlas.fitting.training import default_steps, train_charts
from fastatlas.geometry import row_blocks
from fastatlas.layer import AtlasAutoencoder, OverlapTracker
from fastatlas.ops import backends, dispatch
from fastatlas.topology.plateaus import FLOOR
from fastatlas.topology.reading import Filtration, Topology
from fastatlas.training import Data, mean_losses
from fastatlas_kernels import interface

_NOTABLE_OUTLIER_SHARE = 0.02
_DOMINANT_SHARE = 0.99
_MAX_CHARTS = 1 << 15  # whose W takes 8 GB
_MAX_STEPS = 10**9  # weeks of training


def fit(
    data: Data,
    chart_dim: int,
    *,
    n_charts: int | None = None,
    steps: int | None = None,
    top_k: int | None = None,
    seed: int = 0,
    progress: bool = True,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> FitResult:
    """Fit an atlas to `data`, and read the data's Betti numbers from how its charts overlap.

    Args:
        data: an array, tensor, data frame or sparse matrix [..., D], or a re-iterable stream of them.
        chart_dim: d, the dimension of the manifold. Take the largest if its pieces differ.
        n_charts: m. By default, as few as show the shape that finer covers find.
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
        >>> result = fastatlas.fit(circle, chart_dim=1, steps=0, progress=False)
        >>> result.topology.betti  # one piece, with one loop
        (1, 1, 0)
    """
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

    rng = np.random.default_rng(seed)
    source = Source(data, int(rng.spawn(1)[0].integers(2**62)))
    with torch.inference_mode(False), without_tf32():
        with tqdm(desc="Reading", bar_format="{desc}", disable=not progress, leave=False) as bar:
            dataset = Dataset(source, chart_dim, n_charts or top_k or 1, device, rng)
            # Rows that are too wide for the kernels get one warning below, and not one from each op and size.
            running = "reference" if backend == "auto" and dataset.dim > interface.MAX_DIM else backend
            bar.set_description_str("Covering")
            with torch.no_grad(), without_autocast(dataset.device):
                survey = Survey(dataset, chart_dim, running, rng)
                cover = choose_gate(dataset, survey, chart_dim, n_charts, top_k, running, rng)
                layer = _blank_layer(dataset, len(cover.centres), chart_dim, top_k, backend)
                layer.backend = running
                layer.initialize(dataset.training, cover=dataset.in_data_units(cover))
                layer.to(dataset.layer_device)

        def read() -> Topology:
            return Filtration(_overlaps(layer, [dataset.witnesses]).compute(), FLOOR).read(insist=True)

        steps = default_steps(dataset.n_rows, layer) if steps is None else steps
        sizes = (layer.n_charts, chart_dim, dataset.dim)
        chosen = dispatch.choose(backend, layer.enc_weight, *sizes, routed=top_k is not None)
        with torch.enable_grad(), without_autocast(dataset.device), without_autocast(dataset.layer_device):
            tracker, layer.overlap = layer.overlap, None  # W comes from a pass of its own
            history, kept = train_charts(layer, dataset, steps, chosen, read, survey.wanted, progress, rng)
            overlaps = _overlaps(layer, dataset.all_inliers())
            unexplained, unexplained_in_inliers = (
                mean_losses(layer, rows.to(dataset.layer_device))[0] / dataset.variance(rows)
                for rows in (dataset.held_out, dataset.validation)
            )
        assert tracker is not None
        tracker.load_state_dict(overlaps.state_dict())
        layer.overlap, layer.backend = tracker, backend
        topology = survey.judged(Filtration(tracker.compute()).read(insist=True), layer)
        dataset.move_to_origin(layer)

    outliers = dataset.outliers.positions()
    n_outliers = len(dataset.outliers if outliers is None else outliers)
    warnings = (*topology.warnings, *_warnings_about(dataset, n_outliers, are_found=outliers is not None))
    return FitResult(
        layer=layer,
        topology=dataclasses.replace(topology, warnings=warnings),
        unexplained_variance=unexplained,
        inlier_unexplained_variance=unexplained_in_inliers,
        history=history,
        kept_checkpoint=kept,
        n_rows=dataset.n_rows,
        outliers=outliers,
        n_outliers=n_outliers,
        dead_share=1 - len(topology.charts) / layer.n_charts,
        backend=chosen,
    )


def _warnings_about(dataset: Dataset, n_outliers: int, are_found: bool) -> Iterator[str]:
    if dataset.looks_like_distances:
        yield (
            "The data is square and symmetric with a zero diagonal, so it looks like distances. `fit` takes "
            "each row for a point's coordinates: pass those, or embed the distances first, as by MDS."
        )
    if dataset.needs_float64 and dataset.device != dataset.layer_device:
        yield (
            "The layer is on the CPU. The rows lie so far from the origin that it needs float64, which "
            f"{dataset.layer_device} lacks. To keep it there, subtract the rows' mean first."
        )
    if n_outliers > _NOTABLE_OUTLIER_SHARE * dataset.n_rows:
        yield (
            f"{n_outliers:,} of {dataset.n_rows:,} rows were set aside as outliers. Look at them: a real "
            "part of the data goes the same way if it has very few rows."
        )
    if not are_found:
        yield (
            "`outliers` is None, since the rows come in a new order on each pass, or cannot be traced to the "
            "data set. To find the outliers, give `fit` the rows in a fixed order."
        )
    variances = dataset.in_frame(dataset.witnesses).var(0)
    share, column = (variances / variances.sum()).max(0)
    if dataset.dim > 1 and share > _DOMINANT_SHARE:
        yield (
            f"Column {int(column)} (from 0) holds {float(share):.1%} of the variance, so the others barely "
            "count. If it is an index or has other units, leave it out or rescale it."
        )


def _blank_layer(
    dataset: Dataset, n_charts: int, chart_dim: int, top_k: int | None, backend: str
) -> AtlasAutoencoder:
    # `initialize` replaces every value that the constructor draws, so the caller gets the draws back.
    with torch.random.fork_rng(devices=[]):
        layer = AtlasAutoencoder(
            dataset.dim, n_charts, chart_dim, top_k=top_k, track_overlap=True, backend=backend, device="cpu"
        )
    return layer.to(dataset.device, torch.float32).eval()


@torch.no_grad()
def _overlaps(layer: AtlasAutoencoder, batches: Iterable[Tensor]) -> OverlapTracker:
    tracker = OverlapTracker(layer.n_charts, backend=layer.backend, device=layer.scale.device)
    for batch in batches:
        for block in row_blocks(batch, layer.n_charts):
            alpha, charts = layer._overlap_weights(block.to(layer.scale.device))
            tracker.update(alpha, charts=charts)
    return tracker
