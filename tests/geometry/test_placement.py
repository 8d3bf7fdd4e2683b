import pytest
import torch
from sklearn.cluster import KMeans

from fastatlas.geometry import find_cover, gated_charts, row_blocks


@pytest.mark.parametrize("n_charts", [8, 200])
def test_the_cover_is_as_tight_as_scikit_learns(n_charts):
    rows = torch.rand(3000, 3)
    inertia = torch.cdist(rows, find_cover(rows, n_charts, seed=0).centres).amin(1).square().sum()
    assert inertia < 1.1 * KMeans(n_charts, n_init=1, random_state=0).fit(rows.numpy()).inertia_


@pytest.mark.parametrize("dim", [3, 512])
def test_more_charts_than_distinct_rows(dim):
    rows = torch.eye(3, dim).repeat(10, 1)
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


def test_a_chart_that_is_no_rows_favourite_lies_at_its_weighted_mean():
    rows = torch.randn(300, 3) + 5

    def alpha_of(block):
        return torch.stack([torch.ones(len(block)), 1e-4 * block[:, 0].sigmoid()], 1)

    weights = alpha_of(rows)[:, 1]
    torch.testing.assert_close(gated_charts(rows, alpha_of, 2, 1).means[1], weights @ rows / weights.sum())


def test_an_accelerator_gets_far_larger_blocks():
    """These are the rows of one revival at D = m = 4,096. The meta device counts as an accelerator."""
    on_cpu = torch.zeros(1, 1).expand(65536, 4096)
    assert len(row_blocks(on_cpu, 4096)) == 256
    assert len(row_blocks(on_cpu.to("meta"), 4096)) == 8


def test_a_cover_of_wide_rows_is_as_tight_as_scikit_learns_and_finds_a_small_piece():
    rows = torch.rand(1500, 6) @ torch.randn(6, 512) / 16
    rows[:5] += torch.randn(512) / 4
    distances = torch.cdist(rows, find_cover(rows, 30, seed=0).centres).amin(1)
    assert distances.square().sum() < 1.1 * KMeans(30, n_init=1, random_state=0).fit(rows.numpy()).inertia_
    assert distances[:5].max() < 2
