"""The maps between rows and a chart's coordinates, in plain PyTorch."""

import torch
from torch import Tensor, nn

from fastatlas._grouped import affine_by_chart
from fastatlas._torch import at_least_float32
from fastatlas.layer import curved
from fastatlas.layer.charts import Charts
from fastatlas.ops import _frame


class ChartsWithCoordinates(Charts):
    """Charts whose encoders and decoders can be called one at a time."""

    def encode(self, x: Tensor, chart: int | Tensor | None = None) -> Tensor:
        """Give rows their coordinates in the charts.

        Args:
            x: the rows, `[..., D]`.
            chart: one chart's index, or a tensor of indices that broadcasts with x's leading dimensions.
                None means every chart.

        Returns:
            The coordinates `[..., d]`, or `[..., m, d]` for every chart. They are in units of `layer.scale`.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=2), torch.randn(100, 3)
            >>> layer.encode(x).shape
            torch.Size([100, 8, 2])
            >>> layer.encode(x, layer.route(x).main).shape  # each row in its main chart
            torch.Size([100, 2])
        """
        self._check_input("x", x, self.dim)
        charts = None if chart is None else _chart_indices(chart, "x", x, self.n_charts)
        with self._without_blurring(x):
            return self._encoded(_frame.enter(x, self.shift, self.scale), charts)

    def _encoded(self, rows: Tensor, charts: Tensor | None) -> Tensor:
        """`encode`, for `rows` that are already in the frame."""
        if charts is not None:
            return affine_by_chart(rows, charts, self.enc_weight, self.enc_bias, self.row_origin).relu()
        weight, bias = _frame.fold(self.enc_weight, self.enc_bias, self.row_origin)
        codes = nn.functional.linear(rows.to(weight.dtype), weight.flatten(0, 1), bias.flatten())
        return torch.unflatten(codes.relu(), -1, (self.n_charts, self.chart_dim))

    def decode(self, coordinates: Tensor, chart: int | Tensor) -> Tensor:
        """Turn coordinates in a chart back into rows. The layer's features play no part.

        Args:
            coordinates: `[..., d]`, as `encode` gives them.
            chart: one chart's index, or a tensor of indices that broadcasts with the coordinates' leading
                dimensions.

        Returns:
            The rows `[..., D]`, in the data's units.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=2), torch.randn(100, 3)
            >>> layer.decode(layer.encode(x, chart=5), chart=5).shape
            torch.Size([100, 3])
        """
        self._check_input("coordinates", coordinates, self.chart_dim)
        charts = _chart_indices(chart, "coordinates", coordinates, self.n_charts)
        return _frame.in_data_units(self._decoded(coordinates, charts), self.shift, self.scale)

    def _decoded(self, coordinates: Tensor, charts: Tensor) -> Tensor:
        with self._without_blurring(coordinates):
            inputs = self._decoder_inputs(coordinates, charts)
            rows = affine_by_chart(inputs, charts, self.dec_weight, self.dec_bias, None)
        return rows.relu() if self.decoder_activation == "relu" else rows

    def _decoder_inputs(self, coordinates: Tensor, charts: Tensor | None) -> Tensor:
        """What the decoders read of `coordinates` [..., d] in `charts`, or of [..., m, d] in every chart."""
        origins = self.code_origin if charts is None else nn.functional.embedding(charts, self.code_origin)
        centred = coordinates - origins
        if self.hidden_dim is None:
            return centred
        return curved.with_hidden_units(centred, charts, self.hidden_weight, self.hidden_bias)

    def _decoded_origins(self) -> Tensor:
        """[m, D], in the frame: what each decoder makes of its coordinates' origin."""
        places: Tensor = self.dec_bias
        if self.hidden_dim is not None:
            hidden_part = self.dec_weight[:, :, self.chart_dim :]
            places = places + (hidden_part * self.hidden_bias.relu()[:, None]).sum(2)
        return places.relu() if self.decoder_activation == "relu" else places

    def _tangents(self, charts: Tensor) -> Tensor:
        """[..., D, d], in float32: the Jacobians of the decoders `charts` [...] at their origins."""
        weight = self.dec_weight[charts].float()
        if self.hidden_dim is None:
            return weight
        flat_part, hidden_part = weight[..., : self.chart_dim], weight[..., self.chart_dim :]
        is_active = self.hidden_bias[charts] > 0
        return flat_part + hidden_part @ (self.hidden_weight[charts].float() * is_active[..., None])

    def steer(self, x: Tensor, chart: int | Tensor, coordinates: Tensor) -> Tensor:
        """Move rows within a chart, keeping the part of them that the chart does not explain.

        The leading dimensions of all three arguments broadcast.

        Args:
            x: the rows, `[..., D]`.
            chart: one chart's index, or a tensor of indices `[...]`.
            coordinates: where in the chart to move the rows to, `[..., d]`.

        Returns:
            The rows `x + decode(coordinates, chart) - decode(encode(x, chart), chart)`, in x's dtype. At x's
                own coordinates that is exactly x.

        Example:
            >>> layer, x = fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=2), torch.randn(100, 3)
            >>> layer.initialize(x)
            >>> here = layer.encode(x, 5)
            >>> torch.equal(layer.steer(x, 5, here), x), torch.equal(layer.steer(x, 5, here + 0.1), x)
            (True, False)
        """
        self._check_input("coordinates", coordinates, self.chart_dim, any_dtype=True)
        own = self.encode(x, _chart_indices(chart, "coordinates", coordinates, self.n_charts))
        _check_broadcast("coordinates.shape[:-1]", coordinates.shape[:-1], "x", x)
        charts = torch.as_tensor(chart, device=x.device)
        # Decode both with the same shape and layout, so that they round alike.
        there, here = (
            at_least_float32(self._decoded(codes.contiguous(), charts))
            for codes in torch.broadcast_tensors(coordinates.to(own.dtype), own)
        )
        return torch.addcmul(at_least_float32(x), there - here, self.scale.clone()).to(x.dtype)


def _chart_indices(chart: int | Tensor, name: str, rows: Tensor, n_charts: int) -> Tensor:
    charts = torch.as_tensor(chart, device=rows.device)
    if charts.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"chart must be an int or a tensor of int64 or int32, got {charts.dtype}")
    if not isinstance(chart, Tensor) and charts.ndim == 0 and not 0 <= chart < n_charts:
        raise IndexError(f"chart must be in [0, {n_charts}), got {chart}")
    _check_broadcast("chart", charts.shape, name, rows)
    return charts


def _check_broadcast(name: str, shape: torch.Size, rows_name: str, rows: Tensor) -> None:
    sizes = zip(reversed(shape), reversed(rows.shape[:-1]), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"{name} must broadcast with {rows_name}.shape[:-1] = {list(rows.shape[:-1])}, "
            f"got shape {list(shape)}"
        )
