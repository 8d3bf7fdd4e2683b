"""A call's peak memory stays near what it takes and returns. Rows that go in chunks get the same values."""

from pathlib import Path

import pytest
import torch

from benchmarks.memory import peak_bytes
from fastatlas import AtlasAutoencoder

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")


@pytest.mark.parametrize(
    ("n_rows", "n_charts", "chart_dim", "options"),
    [
        (8192, 512, 2, {"top_k": 64, "track_overlap": True}),  # [N, k, k] is 268 MB in float64
        (4096, 128, 128, {}),  # and so are the codes in float32
        (8192, 128, 128, {"top_k": 64}),
        (16384, 4096, 1, {}),  # and alpha
        (16384, 4096, 1, {"top_k": 2}),  # and the logits
        (16384, 4, 1, {"n_features": 4096, "feature_k": 2}),  # and the features'
    ],
)
@torch.no_grad()
def test_a_forward_pass_with_no_gradient(n_rows, n_charts, chart_dim, options):
    layer, x = AtlasAutoencoder(8, n_charts, chart_dim, **options), torch.randn(n_rows, 8)
    mask, found = x[:, 0] > -1, []
    assert peak_bytes(lambda: found.append(layer(x, mask)), "cpu") < 100e6
    torch.testing.assert_close(found[0][-70:], layer(x[-70:], mask[-70:]))


@torch.no_grad()
def test_the_chart_error_of_rows_in_chunks():
    layer, x = AtlasAutoencoder(8, 128, 128, top_k=64), torch.randn(2500, 8)
    whole, tail = (layer(rows, return_details=True).chart_error for rows in (x, x[-70:]))
    torch.testing.assert_close(whole[-70:], tail)
