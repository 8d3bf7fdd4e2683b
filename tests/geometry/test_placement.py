import pytest
import torch
from sklearn.cluster import KMeans

from fastatlas.geometry import find_cover, gated_charts


@pytest.mark.parametrize("n_charts", [8, 200])
def test_the_cover_is_as_tight_as_scikit_learns(n_charts):
    rows = torch.rand(3000, 3)
    inertia = torch.cdist(rows, find_cover(rows, n_charts, seed=0).centres).amin(1).square().sum()
    assert inertia < 1.1 * KMeans(n_charts, n_init=1, random_state=0).fit(rows.numpy()).inertia_


def test_more_charts_than_distinct_rows():
    rows = torch.eye(3).repeat(10, 1)
    centres, temperature, _ = find_cover(rows, 12, seed=0)
    assert torch.cdist(rows, centres).amin(1).max() < 1e-3
    assert centres.isfinite().all()
    assert temperature > 0


@pytest.mark.parametrize("dim", [4, 40])
def test_each_chart_is_the_pca_of_its_rows(dim):
    rows = torch.randn(600, dim) * 0.6 ** torch.arange(dim)

    def logits(block):  # the third chart gets no rows
        return 1e4 * torch.stack([block[:, 0].sign(), -block[:, 0].sign(), -5 + 0 * block[:, 0]], 1)

    charts = gated_charts(rows, logits, 3, 2)
    for chart, members in enumerate((rows[rows[:, 0] > 0], rows[rows[:, 0] < 0])):
        axes = torch.linalg.svd(members - members.mean(0), full_matrices=False).Vh[:2]
        torch.testing.assert_close(charts.means[chart], members.mean(0))
        torch.testing.assert_close(
            charts.bases[chart].T @ charts.bases[chart], axes.T @ axes, atol=1e-3, rtol=0
        )
    assert all(part.isfinite().all() for part in charts)
