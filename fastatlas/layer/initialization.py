"""A layer's first state, from a sample of its data.

The ordinary rows set the frame. Each far cluster gets charts of its own, and scattered huge rows get none.
`huge_rows.py` defines these three kinds of row.
"""

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._torch import evaluating, to_float64, without_autocast, without_tf32
from fastatlas.geometry import Cover, LocalCharts, find_cover, gated_charts, nearest
from fastatlas.layer import gates
from fastatlas.layer.huge_rows import find_extent, rms_radius

# How far, in standard deviations, the frame's origin lies below the sample's least value in each column.
# More keeps unseen rows clear of the decoder's ReLU; less leaves 16-bit types more digits for the signal.
_FRAME_MARGIN = 1.0
# With fewer sample rows than this for each chart, the gate starts softer.
_AMPLE_ROWS = 50
# The largest factor on the temperature. Past it, charts that are not neighbours overlap too.
_MOST_SOFTENING = 2.5
# With no more charts than this, each is so large that any softening would fill the shape's holes.
_FEW_CHARTS = 20
# A squared distance from a chart's centre that may be rounding alone.
_ON_A_CENTRE = 1e-5
# The most of the charts that far clusters get together. More would leave the ordinary rows a coarser cover.
_MOST_FAR_SHARE = 0.5


def check_sample(sample: Tensor, n_charts: int) -> None:
    if len(sample) < n_charts:
        raise ValueError(f"sample must have at least n_charts = {n_charts} rows, got {len(sample)}")
    if not torch.stack(sample.aminmax()).isfinite().all():  # one pass, where `isfinite` makes four
        row = int((~sample.isfinite()).any(-1).nonzero()[0])
        raise ValueError(f"sample must be finite, got NaN or infinity in row {row}")
    if (sample == sample[0]).all():
        raise ValueError("sample must vary, got rows that are all the same")


def place(
    sample: Tensor,
    gate: nn.Module,
    n_charts: int,
    chart_dim: int,
    relu: bool,
    seed: int,
    cover: Cover | None,
) -> dict[str, Tensor]:
    """Place a built-in `gate` on `sample` [N, D], and return the frame and the charts, by their names.

    A `cover` already says where the charts go, so with one every row counts as ordinary.
    """
    if cover is not None:
        _checks.shape("cover.centres", cover.centres, (n_charts, sample.shape[1]), "[m, D]")
        if cover.offsets is not None:
            _checks.shape("cover.offsets", cover.offsets, (n_charts,), "[m]")
    with without_autocast(sample.device), without_tf32(), evaluating(gate):
        ordinary, clusters = _split(sample, chart_dim) if cover is None else (sample, [])
        centre, scale = ordinary.mean(0), rms_radius(ordinary)
        if not 0 < scale < torch.inf:
            raise ValueError(f"sample must have a variance that {scale.dtype} can hold, got {float(scale)}")
        ordinary = (ordinary - centre) / scale

        if not isinstance(gate, gates.DistanceGate | gates.LinearGate):
            clusters = []  # a custom gate would send them to the charts of ordinary rows
        elif cover is not None:
            wide_centre = to_float64(centre)  # the cover may have more digits than the sample
            centres = ((cover.centres.to(wide_centre) - wide_centre) / to_float64(scale)).to(ordinary)
            gate.place(centres, cover.temperature / float(scale) ** 2, cover.offsets)
        else:
            clusters = [(rows - centre) / scale for rows in clusters[: int(_MOST_FAR_SHARE * n_charts)]]
            counts = _charts_for_clusters(len(ordinary), clusters, n_charts, chart_dim)
            n_ordinary_charts = n_charts - sum(counts)
            centres, temperature = _cover(ordinary, n_ordinary_charts, clusters, counts, chart_dim, seed)
            gate.place(centres, temperature)
            # Part of a wide cluster may lie nearest to an ordinary chart, and would tilt that chart's PCA.
            clusters = [_rows_nearest_to_far_charts(rows, centres, n_ordinary_charts) for rows in clusters]

        def alpha_of(block: Tensor) -> Tensor:
            # The layer's own backend may need a device that it has yet to move to.
            return gates.dense_weights(gate, block, n_charts)

        rows = torch.cat([ordinary, *clusters]) if clusters else ordinary
        charts = gated_charts(rows, alpha_of, n_charts, chart_dim)

    offset = torch.zeros_like(centre)
    if relu:  # the decoders can reach only positive values
        offsets = [
            _FRAME_MARGIN * part.std(0) - part.amin(0) for part in (ordinary, *clusters) if len(part) > 1
        ]
        offset = torch.stack(offsets).amax(0)
    return {"centre": centre, "scale": scale, "shift": centre - offset * scale, **chart_state(charts, offset)}


def chart_state(charts: LocalCharts, offset: Tensor) -> dict[str, Tensor]:
    """The tensors of `charts`, by their names, in a frame that has the rows' mean at `offset` [D]."""
    return {
        "row_origin": charts.means + offset,
        "code_origin": charts.margins,
        "enc_weight": charts.bases,
        "enc_bias": charts.margins,
        "dec_weight": charts.bases.mT,
        "dec_bias": charts.means + offset,
    }


def _split(sample: Tensor, chart_dim: int) -> tuple[Tensor, list[Tensor]]:
    """The ordinary rows, and the rows of each far cluster."""
    extent = find_extent(sample, chart_dim)
    is_huge = extent.is_huge(sample)
    if not is_huge.any():
        return sample, []
    huge_rows = sample[is_huge]
    cluster_of = extent.cluster_of(huge_rows)
    clusters = [huge_rows[cluster_of == index] for index in range(len(extent.cluster_centres))]
    return sample[~is_huge], [rows for rows in clusters if len(rows) > 1]


def _rows_nearest_to_far_charts(rows: Tensor, centres: Tensor, n_ordinary_charts: int) -> Tensor:
    """The rows whose nearest chart belongs to a far cluster. Those charts come last in `centres` [m, D]."""
    nearest_charts = nearest(rows, centres.to(rows), 1)[1][:, 0]
    return rows[nearest_charts >= n_ordinary_charts]


def _cover(
    ordinary: Tensor,
    n_ordinary_charts: int,
    clusters: list[Tensor],
    counts: list[int],
    chart_dim: int,
    seed: int,
) -> tuple[Tensor, float]:
    """The gate's centres [m, D] and its temperature, by k-means. Each cluster gets its entry in `counts`."""
    centres, temperature, _ = find_cover(ordinary.float(), n_ordinary_charts, seed)
    temperature *= _softening(ordinary.float(), centres, chart_dim)

    all_centres = [centres]
    for rows, count in zip(clusters, counts, strict=True):
        mean, radius = rows.mean(0, keepdim=True), rms_radius(rows)
        if count == 1:
            all_centres.append(mean)
        else:
            own_cover = find_cover(((rows - mean) / radius).float(), count, seed)
            all_centres.append(mean + radius * own_cover.centres)
    return torch.cat(all_centres), temperature


def _charts_for_clusters(n_ordinary: int, clusters: list[Tensor], n_charts: int, chart_dim: int) -> list[int]:
    """How many charts each far cluster gets: at least one.

    k-means on a manifold of dimension d gives a group centres in proportion to its total squared distance
    from its mean, to the power d / (d + 2). Here no cluster counts as wider than the ordinary rows, whose
    radius is 1, so that its size cannot take charts from them.
    """
    power = chart_dim / (chart_dim + 2)
    claims = [(len(rows) / n_ordinary * min(float(rms_radius(rows)), 1) ** 2) ** power for rows in clusters]
    n_spare = int(_MOST_FAR_SHARE * n_charts) - len(clusters)

    counts = []
    for rows, claim in zip(clusters, claims, strict=True):
        wanted = round(n_charts * claim / (1 + sum(claims)))
        affordable = len(rows) // (2 * (chart_dim + 1))  # a chart needs some rows for each of its axes
        n_extra = max(min(wanted - 1, affordable - 1, n_spare), 0)
        n_spare -= n_extra
        counts.append(1 + n_extra)
    return counts


def _softening(rows: Tensor, centres: Tensor, chart_dim: int) -> float:
    """A factor on the temperature, for a thin sample.

    The overlaps show that three charts meet only if some row lies near that place. In a thin sample none may.
    Training then sharpens the gate, as its centres move apart, and the nerve gets holes.
    """
    thinness = _AMPLE_ROWS * len(centres) / len(rows)
    factor = min(thinness**2, (len(centres) / _FEW_CHARTS) ** 0.5, _MOST_SOFTENING)
    if factor <= 1 or chart_dim == 1:  # on a curve, no three charts meet
        return 1.0
    spread = nearest(rows, centres, 1)[0].median()
    if spread <= _ON_A_CENTRE:  # nor do they if each chart holds one repeated row
        return 1.0
    return factor
