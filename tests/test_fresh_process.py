"""Each public name works in a process that has imported nothing else, and in which nothing is patched."""

import re
import subprocess
import sys

import pytest

import fastatlas

START = """
import torch, fastatlas
angle = torch.linspace(0, 2 * torch.pi, 300)
x = torch.stack([angle.cos(), angle.sin()], 1)
W = 0.1 * (torch.eye(5).roll(1, 0) + torch.eye(5) + torch.eye(5).roll(-1, 0))
"""
LAYER = "layer = fastatlas.AtlasAutoencoder(2, 8, 1, track_overlap=True); layer.initialize(x); "
PROGRAMS = {
    "the layer": LAYER
    + "out = layer(x, return_details=True); loss = fastatlas.atlas_loss(x, out); loss.total.backward(); "
    "assert isinstance(out, fastatlas.AtlasOutput) and isinstance(loss, fastatlas.AtlasLoss)",
    "route": LAYER + "layer.initialize(x, cover=fastatlas.Cover(x[::40], 0.1)); route = layer.route(x); "
    "assert isinstance(route, fastatlas.Route) and route.main[40] == 1; "
    "assert (layer.decode(layer.encode(x, route.main), route.main) - x).abs().max() < 0.3",
    "save and load": "layer = fastatlas.AtlasAutoencoder(2, 8, 1, n_features=4, feature_k=2, "
    "track_overlap=True); layer.save_pretrained('a'); assert layer.from_pretrained('a').n_charts == 8; "
    "import sys; assert not {'sympy', 'fastatlas.checking'} & set(sys.modules)",
    "the tracker": "t = fastatlas.OverlapTracker(2); t.update(x.softmax(1)); t.sync(); assert t.count == 300",
    "ops": "ours, plain = (m.gate(x, x[:9], None)[0] for m in (fastatlas.ops, fastatlas.reference)); "
    "assert torch.allclose(fastatlas.ops.overlap(ours), fastatlas.reference.overlap(plain))",
    "fit": "result = fastatlas.fit(x, 1, steps=2); "
    "assert isinstance(result, fastatlas.FitResult) and result.topology.betti == (1, 1, 0)",
    "read_topology": "found = fastatlas.read_topology(W); "
    "assert isinstance(found, fastatlas.Topology) and found.betti == (1, 1, 0)",
    "Nerve": "assert fastatlas.Nerve(W, 0.01).betti() == (1, 1)",
    "soft_betti": "assert fastatlas.soft_betti(W, 0.01, temperature=0.03).round().tolist() == [1, 1]",
    "ShapeLoss": "assert fastatlas.ShapeLoss((1, 1))(x) < fastatlas.ShapeLoss((1, 0))(x)",
    "plots": "assert fastatlas.plots.overlap(W).axes",
    "collect": "rows = fastatlas.collect(torch.nn.Tanh(), '', [x[None]], mask=fastatlas.after_first_token); "
    "assert len(*rows) == 299",
    "train": LAYER + "cache = fastatlas.cache_activations(torch.nn.Identity(), '', [x], 'cache'); "
    "result = fastatlas.train(layer, fastatlas.ActivationCache('cache'), checkpoint_dir='run'); "
    "assert isinstance(result, fastatlas.TrainResult) and result.rows == cache.n_rows == 300; "
    "import sys; assert 'torch._dynamo' not in sys.modules",
    "attach": LAYER + "model = torch.nn.Identity()\n"
    "with fastatlas.attach(model, '', layer) as tracker: model(x)\nassert tracker.count == 300",
    "insert": LAYER + "model, fresh = torch.nn.Identity(), torch.nn.Identity(); "
    "inserted = fastatlas.insert(model, '', layer, mode='replace'); fastatlas.save_inserted(model, 'a'); "
    "fastatlas.load_inserted(fresh, 'a'); assert torch.equal(fresh(x), layer(x)); "
    "assert isinstance(fastatlas.remove_inserted(fresh)[''], fastatlas.InsertedAtlas)",
    "record_losses": LAYER + "\nwith fastatlas.record_losses(layer) as record: layer(x)\n"
    "assert isinstance(record, fastatlas.LossRecord) and record.total > 0",
    "analysis": LAYER + "layer(x); found = fastatlas.read_topology(layer.overlap.compute()); "
    "assert fastatlas.circular_coordinates(layer, found, x).shape == (300, 1); "
    "assert fastatlas.layout(layer, found, x).shape == (300, 2); "
    "assert not fastatlas.pieces(layer, found, x).any(); fastatlas.orientable(layer, found); "
    "found = fastatlas.describe(layer, fastatlas.cache_activations(torch.nn.Tanh(), '', [x], 'a')); "
    "assert isinstance(found, fastatlas.Description); found.save_html('a.html')",
    "check_parity": LAYER + "report = fastatlas.check_parity(layer, x); "
    "assert isinstance(report, fastatlas.ParityReport) and report.errors['reference']['x_hat'] < 1e-5; "
    "fastatlas.assert_parity(layer, x); report = fastatlas.benchmark(layer, x, compile_peers=False); "
    "assert isinstance(report, fastatlas.BenchmarkReport) and report.step.speedup > 0",
}


def test_every_public_name_has_a_program():
    assert set(fastatlas.__all__) <= set(re.findall(r"fastatlas\.(\w+)", " ".join(PROGRAMS.values())))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs(name, tmp_path):
    command = [sys.executable, "-c", START + PROGRAMS[name]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_the_interpreter_as_it_comes_is_not_trusted_with_bfloat16(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    program = """
layer = fastatlas.AtlasAutoencoder(20, 3, 4, backend="triton").eval()
x = torch.randn(5, 20)
exact = layer(x)
half = fastatlas.ops.gate(x, x[:3].half(), None, backend="triton")[0]  # a GPU cuts these into bfloat16 pieces
assert torch.allclose(half, (x @ x[:3].half().float().T).softmax(-1), atol=1e-5)
for autocast in (True, False):
    try:
        with torch.autocast("cpu", enabled=autocast):
            found = layer(x) if autocast else layer.bfloat16()(x.bfloat16())
    except RuntimeError as refusal:
        assert "bfloat16" in str(refusal)
    else:
        assert (found - exact).norm() < 0.05 * exact.norm()
"""
    done = subprocess.run([sys.executable, "-c", START + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
