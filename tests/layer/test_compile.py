"""`torch.compile` and `torch.export` give eager's values, gradients and W."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.layer.helpers import assert_near, gradients, loss_of, make, routing, rows

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("compiler", "top_k", "gate", "backend", "dynamic"),
    [
        ("inductor", 2, "distance", "cpu", None),
        ("aot_eager", None, "distance", "cpu", True),
        ("aot_eager", 2, "custom", "reference", None),
    ],
)
def test_one_graph_serves_every_length(compiler, top_k, gate, backend, dynamic):
    eager = make(gate, top_k=top_k, track_overlap=True, backend=backend)
    layer = copy.deepcopy(eager)
    step = torch.compile(loss_of, fullgraph=True, dynamic=dynamic, backend=compiler)
    for length in range(7, 57):
        x, mask = rows(3, length).requires_grad_(), rows(3, length, seed=1)[..., 0] > -4
        for tensor in (x, mask):
            torch._dynamo.mark_dynamic(tensor, 1)
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            found, expected = step(layer, x, mask), loss_of(eager, x, mask)
        assert_near([found, *gradients(found, layer, x)], [expected, *gradients(expected, eager, x)])
    assert_near(layer.overlap.compute(), eager.overlap.compute())


@routing
def test_eval_mode_and_empty_batches(top_k):
    layer = make(top_k=top_k, track_overlap=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(rows(0)).sum().backward()
    layer.eval()
    with torch.no_grad():
        assert_near(compiled(rows(9)), layer(rows(9)))
    assert not layer.overlap.compute().any()


@pytest.mark.parametrize(("gate", "top_k", "autocast"), [("distance", 2, True), ("custom", None, False)])
def test_bfloat16(gate, top_k, autocast):
    layer, x = make(gate, top_k=top_k, track_overlap=True), rows(40)
    layer, x = (layer, x) if autocast else (layer.bfloat16(), x.bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        found = torch.compile(loss_of, fullgraph=True, backend="aot_eager")(layer, x)
        expected = loss_of(layer, x)
    assert_near(found, expected)
    assert_near(gradients(found, layer), gradients(expected, layer), torch.finfo(torch.bfloat16).eps * 4)


@routing
@pytest.mark.parametrize("outside", ["compile", "checkpoint"])
def test_with_checkpointing_a_batch_counts_once(top_k, outside):
    eager = make(top_k=top_k, track_overlap=True)
    layer = copy.deepcopy(eager)
    options = {"fullgraph": True, "backend": "aot_eager"}
    inner = torch.compile(layer, **options) if outside == "checkpoint" else layer

    def run(x):
        return checkpoint(inner, x, use_reentrant=False)

    run = torch.compile(run, **options) if outside == "compile" else run
    for seed in range(2):
        x = rows(9, seed=seed).requires_grad_()
        assert_near(gradients(run(x).sum(), layer, x), gradients(eager(x).sum(), eager, x))
    assert layer.overlap.count == eager.overlap.count
    assert_near(layer.overlap.compute(), eager.overlap.compute())


@routing
@pytest.mark.parametrize(("strict", "training"), [(False, True), (True, False)])
def test_export(top_k, strict, training, tmp_path):
    model = nn.Sequential(make(top_k=top_k, track_overlap=True)).train(training)
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    program = torch.export.export(model, (rows(3, 9),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    x = rows(4, 17)
    assert_near(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def test_an_exported_program_with_details_can_be_saved(tmp_path):
    layer, x = make(top_k=2), rows(9)
    torch.export.save(torch.export.export(layer, (x,), {"return_details": True}), tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    assert_near(loaded(x, return_details=True).chart_error, layer(x, return_details=True).chart_error)
