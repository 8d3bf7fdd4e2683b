"""The rows of one fit: a bounded sample, split and cleared of outliers, and further passes over the rest."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastatlas._torch import float64_device, median, without_autocast
from fastatlas.fitting.outliers import Outliers
from fastatlas.fitting.source import MIN_ROWS, Sample, Source
from fastatlas.geometry import Cover, join_blocks, row_blocks
from fastatlas.geometry.copies import Thinning, label_copies, without_copies
from fastatlas.geometry.neighbours import NEIGHBOURS, find_neighbours
from fastatlas.geometry.regions import MANY_NEIGHBOURS, split_into_regions
from fastatlas.geometry.support import Support
from fastatlas.layer import AtlasAutoencoder

# The sample that a fit holds has at most so many rows, and so many values (128 MB).
_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 1 << 17, 1 << 25
# But whatever memory they take, it has enough rows to estimate W from: in all, and for each chart.
_OVERLAP_ROWS, _OVERLAP_ROWS_PER_CHART = 8192, 16
_MAX_HELD_OUT = 2048
_SUPPORT_ROWS = 4096  # from which outliers are judged. Their neighbours cost the square of this
_COVERED_ROWS = 1 << 15  # searched for copies, and split into regions
_SYMMETRY_ROWS = 512
_EPOCHS_PER_SAMPLE = 2
_MAX_OUTLIER_SHARE = 0.25  # more rows than this are no outliers, but the data itself
_MAX_WEIGHTS = 1 << 30  # m d D: with gradients and Adam's state, 32 GB
_FLOAT32_DIGITS_LEFT = 2e-5  # the data's spread over its size, below which rounding shows


class Dataset:
    """Reads the data once, and holds what the fit needs of it.

    Its *frame* is the coordinates in which the rows have a mean of 0 and an rms radius of 1.

    Attributes:
        layer_device: where the layer trains.
        device: where the rows are held and covered. That needs float64, so it may have to be the CPU.
        held_out: rows that the layer is not placed or trained on, outliers included.
        validation: the inliers among `held_out`.
        training: the sample's other inliers.
        overlap_rows: inliers of both kinds, enough to estimate W from.
        regions: some tens of thousands of inliers in the frame, split where their neighbour graph is split.
        n_distinct: how many rows differ, among some tens of thousands. None unless most of those are copies.
        lacks_digits: whether the rows came so rounded that they hardly differ.
        needs_float64: whether the rows lie so far from the origin that float32 cannot tell them apart.
        outliers: those of all the data, once `all_inliers` has been read.
    """

    def __init__(
        self,
        source: Source,
        chart_dim: int,
        min_charts: int,
        device: torch.device | str | None,
        rng: np.random.Generator,
    ) -> None:
        self._source = source
        least_rows = max(_OVERLAP_ROWS_PER_CHART * min_charts, _OVERLAP_ROWS)
        self._sample_size = (_SAMPLE_ROWS, _SAMPLE_ELEMENTS, least_rows)
        rows, positions = source.sample(*self._sample_size, rng)
        self.n_rows, self.dim = source.n_rows, source.dim
        self.layer_device = source.device if device is None else torch.device(device)
        self.device = float64_device(self.layer_device)
        _check_sizes(self.n_rows, self.dim, chart_dim, min_charts)
        self._fits_in_sample = len(rows) == self.n_rows
        self.looks_like_distances = self.n_rows == self.dim and _look_like_distances(rows, positions)

        rows = rows.to(self.device)
        self._thinning = Thinning(rows, 2 * min_charts)
        if not (kept := self._thinning.keeps(rows, positions)).all():
            rows, positions = rows[kept], positions[kept.cpu().numpy()]
        n_held_out = min(len(rows) // 10, _MAX_HELD_OUT)
        self._held_out_positions = positions[:n_held_out]

        with without_autocast(self.device):
            self._centre, self._scale = _robust_frame(rows[n_held_out:][:_OVERLAP_ROWS])
            inside = self._find_inliers_and_regions(rows)
        self.lacks_digits = self._scale < _FLOAT32_DIGITS_LEFT * float(self._centre.norm())
        origin = source.origin
        self.needs_float64 = origin is not None and self._scale < _FLOAT32_DIGITS_LEFT * float(origin.norm())
        self.outliers = Outliers(Sample(rows, positions), inside, self._scale, source.loader)

        self.held_out = rows[:n_held_out].clone()
        self.validation = self.held_out[inside[:n_held_out]] if inside[:n_held_out].any() else self.held_out
        self.training = rows[n_held_out:][inside[n_held_out:]]
        n_overlap_rows = max(least_rows, 2 * _OVERLAP_ROWS)
        self.overlap_rows = rows[:n_overlap_rows][inside[:n_overlap_rows]]
        _check_training_rows(self.training, min_charts)

    def _find_inliers_and_regions(self, rows: Tensor) -> Tensor:
        """Set the support, `n_distinct` and `regions`. Returns which of `rows` [n, D] are inliers."""
        labels = label_copies(self.in_frame(rows[:_COVERED_ROWS]))
        n_distinct = int(labels.max()) + 1
        self.n_distinct = n_distinct if n_distinct < len(labels) / 2 else None
        distinct = torch.from_numpy(without_copies(labels)).to(self.device)
        neighbours = find_neighbours(self.in_frame(rows[distinct[:_SUPPORT_ROWS]]), MANY_NEIGHBOURS)

        self._support: Support | None = Support(neighbours.nearest(NEIGHBOURS))
        inside = self._is_inlier(rows)
        if inside.float().mean() < 1 - _MAX_OUTLIER_SHARE:
            self._support, inside = None, torch.ones_like(inside)

        inliers = self.in_frame(rows[:_COVERED_ROWS][inside[:_COVERED_ROWS]])
        self.regions = split_into_regions(inliers, neighbours, inside[distinct[:_SUPPORT_ROWS]])
        return inside

    def move_to_origin(self, layer: AtlasAutoencoder) -> None:
        """Make a layer that was fitted to these rows take the data as it came: in float64, if need be."""
        if self.needs_float64:
            layer.to(self.device).double()
        if (origin := self._source.origin) is not None:
            for buffer in (layer.centre, layer.shift):
                buffer.copy_((buffer.cpu() + origin).to(buffer.dtype))

    def variance(self, rows: Tensor) -> float:
        """The error of the training rows' mean on `rows`."""
        return _variance(rows, self.training.mean(0))

    def in_frame(self, rows: Tensor) -> Tensor:
        """`rows` [n, D] of the data, in the frame."""
        return (rows - self._centre).div_(self._scale)

    def in_data_units(self, cover: Cover) -> Cover:
        """A `cover` of rows in the frame, as the same cover of the data."""
        centres = cover.centres.double() * self._scale + self._centre
        return cover._replace(centres=centres, temperature=cover.temperature * self._scale**2)

    def _is_inlier(self, rows: Tensor) -> Tensor:
        if self._support is None:
            return torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        found = ([self._support.contains(self.in_frame(block))] for block in row_blocks(rows, self.dim))
        return join_blocks(found, len(rows))[0]

    def batches(self, batch_rows: int, rng: np.random.Generator) -> Iterator[Tensor]:
        """Training batches without end. Data larger than the sample is sampled afresh every few epochs."""
        rows = self.training
        while True:
            for _ in range(_EPOCHS_PER_SAMPLE):
                order = torch.from_numpy(rng.permutation(len(rows))).to(self.device)
                for chosen in order.tensor_split(max(round(len(rows) / batch_rows), 1)):
                    yield rows[chosen]
            if not self._fits_in_sample:
                rows = self._training_rows(self._source.sample(*self._sample_size, rng))

    def _training_rows(self, sample: Sample) -> Tensor:
        rows = sample.rows.to(self.device)
        unseen = torch.from_numpy(np.isin(sample.positions, self._held_out_positions)).to(self.device)
        return rows[self._is_inlier(rows) & ~unseen & self._thinning.keeps(rows, sample.positions)]

    def all_inliers(self) -> Iterator[Tensor]:
        """A fresh pass over all the data, which fills in `outliers`."""
        start = 0
        for batch in self._source:
            batch = batch.to(self.device)
            inside = self._is_inlier(batch)
            self.outliers.add(batch, inside, start)
            yield batch[inside & self._thinning.keeps(batch, start + np.arange(len(batch)))]
            start += len(batch)


def _check_sizes(n_rows: int, dim: int, chart_dim: int, min_charts: int) -> None:
    if n_rows < MIN_ROWS:
        raise ValueError(f"data must have at least {MIN_ROWS} rows, got {n_rows}")
    if chart_dim > dim:
        raise ValueError(f"chart_dim must be at most the data's width, D = {dim}, got {chart_dim}")
    if chart_dim > n_rows:
        raise ValueError(f"chart_dim must be at most the number of rows, {n_rows}, got {chart_dim}")
    if min_charts * chart_dim * dim > _MAX_WEIGHTS:
        raise ValueError(
            f"n_charts * chart_dim * D must be at most {_MAX_WEIGHTS:,}, "
            f"got {min_charts} * {chart_dim} * {dim}"
        )


def _check_training_rows(rows: Tensor, min_charts: int) -> None:
    if (rows == rows[:1]).all():
        raise ValueError("data must vary, got rows that are all the same but for a few outliers")
    if len(rows) < min_charts:
        raise ValueError(
            f"n_charts and top_k must be at most the {len(rows)} rows left for training, got {min_charts}"
        )


def _look_like_distances(rows: Tensor, positions: NDArray[np.int64]) -> bool:
    """Whether `rows` [n, N], at `positions` [n], are those of a symmetric matrix with a zero diagonal."""
    corner = rows[:_SYMMETRY_ROWS, positions[:_SYMMETRY_ROWS]]
    rounding = 1e-3 * float(corner.abs().max())
    return bool(corner.diagonal().abs().max() <= rounding) and torch.allclose(corner, corner.T, atol=rounding)


def _robust_frame(rows: Tensor) -> tuple[Tensor, float]:
    """The mean and the rms radius, leaving out rows so far away that they would decide both."""
    distances = (rows - median(rows, 0)).double().norm(dim=1)
    if not distances.any():
        raise ValueError("data must vary, got rows that are all the same in float32")
    near = rows[distances <= 4 * distances[distances > 0].quantile(0.75)]
    centre = near.mean(0)
    scale = _variance(near, centre) ** 0.5
    if scale < 1e-15:
        raise ValueError(f"data must vary by at least 1e-15 for float32 to hold its errors, got {scale:g}")
    return centre, scale


def _variance(rows: Tensor, centre: Tensor) -> float:
    return float((rows - centre).double().square().sum(1).mean())
