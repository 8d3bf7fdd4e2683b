"""A layer's first state, from a sample of its data."""

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas._modes import evaluating
from fastatlas._precision import without_autocast, without_tf32
from fastatlas.geometry import Cover, LocalCharts, OffsetCover, find_cover, gated_charts, squared_distances
from fastatlas.layer import gates

# How far, in standard deviations, the frame's origin lies below the sample's least value in each column.
# More keeps unseen rows clear of the decoder's ReLU; less leaves 16-bit types more digits for the signal.
_FRAME_MARGIN = 1.0
# With fewer rows than this in a chart, the gate starts softer: by at most a factor, past which charts that
# are not neighbours overlap too.
_AMPLE_ROWS, _MOST_SOFTENING = 50, 2.5
_FEW_CHARTS = 20  # have cells so large that any softening would fill the shape's holes
_ON_A_CENTRE = 1e-5  # a squared distance that may be rounding alone


def _softening(rows: Tensor, centres: Tensor, chart_dim: int) -> float:
    """A factor for the temperature.

    W knows that charts meet in a corner only from the nearest row, which in a thin sample is far off.
    Training then sharpens the gate, as its centres move apart, and the nerve tears.
    """
    factor = min(
        (_AMPLE_ROWS * len(centres) / len(rows)) ** 2, (len(centres) / _FEW_CHARTS) ** 0.5, _MOST_SOFTENING
    )
    if factor <= 1 or chart_dim == 1:  # a curve's cells have no corners
        return 1.0
    spread = torch.cat([block.amin(1) for block in squared_distances(rows, centres)]).median()
    return factor if spread > _ON_A_CENTRE else 1.0  # nor do cells that are one repeated row


def check_sample(sample: Tensor, n_charts: int) -> None:
    if len(sample) < n_charts:
        raise ValueError(f"sample must have at least n_charts = {n_charts} rows, got {len(sample)}")
    if not sample.isfinite().all():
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
    cover: Cover | OffsetCover | None,
) -> dict[str, Tensor]:
    """Place a built-in `gate` on `sample` [N, D], and return the frame and the charts, by their names."""
    if cover is not None:
        _checks.shape("cover.centres", cover.centres, (n_charts, sample.shape[1]), "[m, D]")
    with without_autocast(sample.device), without_tf32(), evaluating(gate):
        centre = sample.mean(0)
        scale = (sample - centre).square().sum(-1).mean().sqrt()
        if not 0 < scale < torch.inf:
            raise ValueError(f"sample must have a variance that {scale.dtype} can hold, got {float(scale)}")
        rows = (sample - centre) / scale
        if isinstance(gate, gates.DistanceGate | gates.LinearGate):
            if cover is None:
                centres, temperature = find_cover(rows.float(), n_charts, seed)
                gate.place(centres, temperature * _softening(rows.float(), centres, chart_dim))
            else:
                centres = ((cover.centres.to(rows.device) - centre) / scale).to(rows)
                gate.place(centres, cover.temperature / float(scale) ** 2, *cover[2:])
        identity = torch.zeros_like(centre), torch.ones_like(scale)

        def alpha_of(block: Tensor) -> Tensor:
            # The layer's own backend may need a device that it has yet to move to.
            return gates.weigh(gate, block, None, *identity, n_charts, None, "reference").alpha

        charts = gated_charts(rows, alpha_of, n_charts, chart_dim)
    lift = _FRAME_MARGIN * rows.std(0) - rows.amin(0) if relu else torch.zeros_like(centre)
    return {"centre": centre, "scale": scale, "shift": centre - lift * scale, **chart_state(charts, lift)}


def chart_state(charts: LocalCharts, lift: Tensor) -> dict[str, Tensor]:
    """The tensors of `charts`, by their names, in a frame that has the rows' mean at `lift` [D]."""
    return {
        "row_origin": charts.means + lift,
        "code_origin": charts.margins,
        "enc_weight": charts.bases,
        "enc_bias": charts.margins,
        "dec_weight": charts.bases.mT,
        "dec_bias": charts.means + lift,
    }
