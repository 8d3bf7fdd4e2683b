"""What `describe` returns."""

import os
from dataclasses import dataclass, field

from fastatlas.analysis.description.entries import Entry, TokenInChart
from fastatlas.analysis.description.page.contents import page_contents
from fastatlas.analysis.description.page.writing import write_page


@dataclass(frozen=True, eq=False)
class Description:
    """What a layer's charts and features stand for. `describe` makes it.

    Attributes:
        module_name: the module whose activations were described.
        n_rows: how many rows the cache held.
        charts: an `Entry` for each chart, in the layer's order.
        features: an `Entry` for each feature, in the layer's order. Empty if the layer has no features.
        tokens: where the tokens lie, as a `TokenInChart` for each pair of a token and a chart, the commonest
            pair first. It has each chart's 16 commonest tokens. It also has each token's 8 commonest charts,
            up to 65,536 such pairs; beyond that, the rarest are left out.
        model_name: the page's title, or None.
        has_tokenizer: whether the tokens are text. If not, they are ids.

    Example:
        >>> model, batches = torch.nn.Embedding(100, 8), [torch.full((6, 5), 42)]
        >>> cache = fastatlas.cache_activations(model, "", batches, "activations")
        >>> description = fastatlas.describe(fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2), cache)
        >>> largest = max(description.charts, key=lambda chart: chart.n_rows)
        >>> largest.tokens
        ((' 42', 30),)
        >>> [pair.chart for pair in description.tokens if pair.token == " 42"] == [largest.index]
        True
    """

    module_name: str
    n_rows: int
    charts: tuple[Entry, ...] = field(repr=False)
    features: tuple[Entry, ...] = field(repr=False)
    tokens: tuple[TokenInChart, ...] = field(repr=False)
    model_name: str | None
    has_tokenizer: bool = field(repr=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write a page with a map of the charts, a search, and a view of each chart and feature.

        The page is one file, and needs no network. It quotes the cached text, so share it only with those who
        may read that. It holds no token that `mask` left out.

        Args:
            path: the file to write. Missing folders are made. An earlier file is replaced in one step.

        Example:
            >>> model, batches = torch.nn.Embedding(100, 8), [torch.randint(100, (6, 5))]
            >>> cache = fastatlas.cache_activations(model, "", batches, "activations")
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
            >>> fastatlas.describe(layer, cache).save_html("atlas.html")
        """
        about = {
            "modelName": self.model_name,
            "moduleName": self.module_name,
            "nRows": self.n_rows,
            "hasTokenizer": self.has_tokenizer,
        }
        write_page(about | page_contents(self.charts, self.features, self.tokens), path)
