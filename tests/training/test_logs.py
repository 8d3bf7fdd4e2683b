"""A log comes from one pass over the sample. Here each of its numbers is worked out on its own."""

import pytest
import torch

import fastatlas
from tests.training.helpers import DIM, blank, circle, quick


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_last_log_describes_the_trained_layer(top_k, is_stream):
    rows = circle(1000)
    layer = blank(top_k=top_k, n_features=400)
    data = iter(rows.split(50)) if is_stream else rows
    log = quick(layer, data, sample_rows=len(rows), validation=rows[:100]).history[-1]

    for prefix, x in (("", rows), ("validation_", rows[:100])):
        output = layer(x, return_details=True)
        error = (output.x_hat - x).square().sum(1).mean().item()
        assert log[f"{prefix}reconstruction"] == pytest.approx(error, rel=1e-3)
        assert log[f"{prefix}chart"] == pytest.approx(output.chart_error.mean().item(), rel=1e-4)
        assert log[f"{prefix}entropy"] == pytest.approx(output.entropy.mean().item(), rel=1e-4)
        variance = x.double().var(0, correction=0).sum().item()
        assert log[f"{prefix}unexplained_variance"] == pytest.approx(error / variance, rel=1e-3)

    values, indices = layer.features(rows)
    assert log["dead_feature_share"] == pytest.approx(1 - len(indices[values > 0].unique()) / 400)
    assert (log["dead_share"], log["b0"], log["b1"]) == (0, 1, 1)


def first_error(rows, **options):
    """The layer's unexplained variance before any step, over that of its charts alone."""
    layer, ratios = fastatlas.AtlasAutoencoder(rows.shape[1], 4, 1, **options), []

    def on_log(_):
        ratios.append(
            (layer(rows) - rows).square().sum() / (layer(rows, features=False) - rows).square().sum()
        )

    quick(layer, rows, steps=1, on_log=on_log)
    return ratios[0]


def test_features_start_at_what_the_charts_leave():
    """Each row is one of 16 directions in 256 dimensions, which random features would hardly meet."""
    rows = torch.randn(16, 256)[torch.randint(16, (512,))] * (1 + torch.rand(512, 1))
    assert first_error(rows, n_features=64, feature_k=2) < 0.5


@pytest.mark.parametrize("n_rows", [20, 500])
def test_many_alike_features_do_not_overshoot(n_rows):
    assert first_error(torch.randn(n_rows, DIM), n_features=128, feature_k=32) < 0.5


def test_features_differ_even_if_the_charts_leave_nothing():
    layer = blank()
    quick(layer, torch.eye(DIM).repeat(20, 1), steps=1)
    assert all(weight.isfinite().all() for weight in layer.parameters())
    assert torch.pdist(layer.dictionary.dec_weight).min() > 0.01


def test_thinning_many_wide_rows_leaves_no_piece_without_a_chart():
    """These are enough values for only every other row to be placed on. One piece has 1% of the rows."""
    pieces = 3 * torch.randn(4, 2048)
    rows = pieces[torch.multinomial(torch.tensor([33.0, 33, 33, 1]), 8192, replacement=True)]
    rows += torch.randn_like(rows)
    layer = fastatlas.AtlasAutoencoder(2048, 4, 1)
    fastatlas.train(layer, rows, steps=1, sample_rows=0, progress=False)
    assert layer.route(pieces).main.unique().numel() == 4
