import torch
from hypothesis import given
from hypothesis import strategies as st

from fastatlas.ops._usage import COUNT_IDLE_ROWS, IdleCall


@given(st.integers(1, 1100), st.integers(1, 70), st.data())
def test_a_use_in_any_row_clears_that_charts_count(n_rows, n_charts, data):
    row = data.draw(st.sampled_from([0, n_rows // 2, n_rows - 1]))
    chart = data.draw(st.integers(0, n_charts - 1))
    weights, idle = torch.zeros(n_rows, n_charts), torch.zeros(n_charts + 1, dtype=torch.int64)
    weights[row, chart] = 1
    COUNT_IDLE_ROWS(IdleCall(idle, weights, None, None, 0.5))
    assert idle.tolist() == [0 if other == chart else n_rows for other in range(n_charts + 1)]
