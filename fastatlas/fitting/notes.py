"""Warnings about the data itself. Unlike the doubts, they leave an answer reliable."""

from collections.abc import Iterator

from fastatlas.fitting.dataset import Dataset

_NOTABLE_OUTLIER_SHARE = 0.02
_DOMINANT_SHARE = 0.99


def notes_about(dataset: Dataset, n_outliers: int, outliers_are_found: bool) -> Iterator[str]:
    """What the user should know of `dataset`, and may not have meant."""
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
    if not outliers_are_found:
        yield (
            "`outliers` is None, since the rows come in a new order on each pass, or cannot be traced to the "
            "data set. To find the outliers, give `fit` the rows in a fixed order."
        )
    variances = dataset.in_frame(dataset.overlap_rows).var(0)
    share, column = (variances / variances.sum()).max(0)
    if dataset.dim > 1 and share > _DOMINANT_SHARE:
        yield (
            f"Column {int(column)} (from 0) holds {float(share):.1%} of the variance, so the others barely "
            "count. If it is an index or has other units, leave it out or rescale it."
        )
