"""Tools on points, which know nothing of layers. Its other modules need scipy, and are imported by name."""

from fastatlas.geometry.blocks import join_blocks, nearest, row_blocks, squared_distances
from fastatlas.geometry.kmeans import Cover, find_cover
from fastatlas.geometry.local_pca import LocalCharts, gated_charts

__all__ = [
    "Cover",
    "LocalCharts",
    "find_cover",
    "gated_charts",
    "join_blocks",
    "nearest",
    "row_blocks",
    "squared_distances",
]
