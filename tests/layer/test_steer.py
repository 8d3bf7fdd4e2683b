import pytest
import torch

from tests.layer.helpers import CHART_DIM, CHARTS, assert_near, make, rows

charts = pytest.mark.parametrize(
    "chart", [3, torch.tensor([0, 4, 4, 1]), torch.tensor([[2], [0], [2]])], ids=str
)


@charts
@pytest.mark.parametrize("activation", ["relu", "identity"])
@pytest.mark.parametrize("leading", [(3, 4), (4,), ()], ids=str)
def test_it_is_the_formula(chart, activation, leading):
    layer, x = make(decoder_activation=activation), rows(3, 4).requires_grad_()
    target = torch.rand(*leading, CHART_DIM, requires_grad=True)
    found = layer.steer(x, chart, target)
    expected = x + layer.decode(target, chart) - layer.decode(layer.encode(x, chart), chart)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(each.square().sum(), (x, target)) for each in (found, expected)))


@charts
@pytest.mark.parametrize("mode", ["float32", "float64", "bfloat16", "float16", "autocast"])
def test_a_zero_move_changes_nothing(chart, mode):
    dtype = getattr(torch, "float32" if mode == "autocast" else mode)
    layer, x = make().to(dtype), rows(4, 3).transpose(0, 1).to(dtype)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        torch.testing.assert_close(layer.steer(x, chart, layer.encode(x, chart)), x, rtol=0, atol=0)


def test_a_row_arrives_at_its_coordinates():
    layer, x = make(placed=False), rows(200)
    layer.initialize(x)
    chart = layer.route(x).main
    target = layer.encode(x, chart) + 0.1
    assert_near(layer.encode(layer.steer(x, chart, target), chart), target)


@pytest.mark.parametrize(
    ("chart", "coordinates", "message"),
    [
        (0, torch.ones(4, CHART_DIM + 1), "coordinates must have shape"),
        (0, torch.ones(3, CHART_DIM), r"coordinates.shape\[:-1\] must broadcast with x"),
        (0, [1.0, 2.0], "coordinates must be a torch.Tensor"),
        (CHARTS, torch.ones(CHART_DIM), r"chart must be in \[0, 5\)"),
    ],
)
def test_bad_arguments_are_named(chart, coordinates, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        make().steer(rows(4), chart, coordinates)
