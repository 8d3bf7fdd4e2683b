"""`fit`, `layout` and `pieces` as one scikit-learn estimator. Only this module needs scikit-learn."""

import copy
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fastatlas.analysis.shape.layout import map_charts, row_positions
from fastatlas.analysis.shape.pieces import row_pieces
from fastatlas.fitting import fit
from fastatlas.fitting.source import MIN_ROWS
from fastatlas.layer import AtlasAutoencoder

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
except ImportError as error:
    raise ImportError(
        "fastatlas.sklearn needs scikit-learn 1.6 or later. Install it with: pip install 'scikit-learn>=1.6'"
    ) from error

__all__ = ["Atlas"]

_DTYPES = (np.float64, np.float32)  # these are kept, and any other becomes the first


class Atlas(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Fit an atlas to the rows, and read their shape. It is both a transformer and a clusterer.

    `transform` gives each row's position on a map in two dimensions, as `fastatlas.layout` does. `predict`
    gives each row's connected piece, as `fastatlas.pieces` does. Both take rows that `fit` never saw.

    Args:
        chart_dim: the dimension of the shape: 1 for a curve, 2 for a surface. None chooses it from the data.
        random_state: an integer is the `seed` of `fastatlas.fit`, and makes the result repeatable. A
            `RandomState` gives the seed, and None draws it from NumPy's global state.
        n_charts: the number of charts. None chooses it from the data.
        steps: training steps. None chooses them from the data's size, and 0 only places the charts.
        top_k: route each row to this many charts.
        device: where to fit. `transform` and `predict` run on the CPU.
        backend: as for `AtlasAutoencoder`.
        progress: show a progress bar on standard error while fitting.

    Attributes:
        betti_: the numbers of pieces, loops and voids.
        reliable_: whether the fit found no reason to doubt them. If it did, see `result_.topology.warnings`.
        chart_dim_: the dimension that was given or chosen.
        labels_: the piece of each fitted row. Outliers have one too, and `result_.outliers` lists them.
            If the fit is not reliable, the number of pieces here can differ from that in `betti_`.
        result_: the `FitResult`, which holds the layer and its topology.
        n_features_in_: the number of columns.
        feature_names_in_: the columns' names, if the fitted rows had names.

    Example:
        >>> from fastatlas.sklearn import Atlas
        >>> angle = torch.linspace(0, 2 * torch.pi, 300)
        >>> circle = torch.stack([angle.cos(), angle.sin(), angle.cos()], dim=1)
        >>> two_circles = torch.cat([circle, circle + 5]).numpy()
        >>> atlas = Atlas(chart_dim=1, random_state=0, steps=0).fit(two_circles)
        >>> atlas.betti_  # two pieces, with a loop each
        (2, 2, 0)
        >>> atlas.transform(two_circles).shape, atlas.predict(two_circles).shape
        ((600, 2), (600,))
    """

    def __init__(
        self,
        chart_dim: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        n_charts: int | None = None,
        steps: int | None = None,
        top_k: int | None = None,
        device: torch.device | str | None = None,
        backend: str = "auto",
        progress: bool = False,
    ) -> None:
        self.chart_dim = chart_dim
        self.random_state = random_state
        self.n_charts = n_charts
        self.steps = steps
        self.top_k = top_k
        self.device = device
        self.backend = backend
        self.progress = progress

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit the atlas, and read its topology.

        Args:
            X: the rows [N, D], as an array, a data frame or a sparse matrix.
            y: ignored.

        Returns:
            This estimator.

        Example:
            >>> angle = torch.linspace(0, 2 * torch.pi, 300)
            >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1).numpy()
            >>> atlas = fastatlas.sklearn.Atlas(chart_dim=1, random_state=0, steps=0)
            >>> atlas.fit(circle).betti_
            (1, 1, 0)
        """
        rows = validate_data(self, X, accept_sparse="csr", dtype=_DTYPES, ensure_min_samples=MIN_ROWS)
        result = fit(
            rows,
            self.chart_dim,
            n_charts=self.n_charts,
            steps=self.steps,
            top_k=self.top_k,
            seed=self._seed(),
            progress=self.progress,
            device=self.device,
            backend=self.backend,
        )
        layer = _in_float64(result.layer)
        chart_map = map_charts(layer, result.topology)

        self.labels_ = row_pieces(layer, chart_map.graph, rows).numpy()
        self.result_ = result
        self.betti_ = result.topology.betti
        self.reliable_ = bool(result.topology.reliable)
        self.chart_dim_ = layer.chart_dim
        self._layer = layer
        self._chart_map = chart_map
        self._n_features_out = 2  # for `get_feature_names_out`
        return self

    def transform(self, X: Any) -> NDArray[np.floating[Any]]:
        """Each row's position on the map.

        Args:
            X: the rows [N, D].

        Returns:
            The positions [N, 2], in the data's units. They are float32 if X is, and otherwise float64.

        Example:
            >>> angle = torch.linspace(0, 2 * torch.pi, 300)
            >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1).numpy()
            >>> atlas = fastatlas.sklearn.Atlas(chart_dim=1, random_state=0, steps=0).fit(circle)
            >>> atlas.transform(circle[:5]).shape
            (5, 2)
        """
        rows = self._checked(X)
        return row_positions(self._layer, self._chart_map, rows).numpy().astype(rows.dtype, copy=False)

    def predict(self, X: Any) -> NDArray[np.int64]:
        """Each row's connected piece.

        Args:
            X: the rows [N, D].

        Returns:
            Integers [N], counted from 0.

        Example:
            >>> angle = torch.linspace(0, 2 * torch.pi, 300)
            >>> circle = torch.stack([angle.cos(), angle.sin()], dim=1).numpy()
            >>> atlas = fastatlas.sklearn.Atlas(chart_dim=1, random_state=0, steps=0).fit(circle)
            >>> atlas.predict(circle[:5])
            array([0, 0, 0, 0, 0])
        """
        rows = self._checked(X)
        return row_pieces(self._layer, self._chart_map.graph, rows).numpy()

    def _checked(self, X: Any) -> Any:
        check_is_fitted(self, "result_")
        return validate_data(self, X, accept_sparse="csr", dtype=_DTYPES, reset=False)

    def _seed(self) -> int:
        generator = check_random_state(self.random_state)  # which also refuses a bad integer
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(generator.randint(np.iinfo(np.int32).max))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _in_float64(layer: AtlasAutoencoder) -> AtlasAutoencoder:
    """A copy of the layer on the CPU, in float64, and without its tracker.

    scikit-learn asks that a row's result be the same to seven digits in any batch. In float32, the gate's
    rounding depends on the size of the batch.
    """
    layer = copy.deepcopy(layer)
    layer.overlap = None
    layer.backend = "reference"  # the kernels have no float64
    return layer.cpu().double()
