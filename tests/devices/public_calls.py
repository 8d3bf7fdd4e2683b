"""Every public call on the stand-in device, beside the CPU's result. `test_public_calls.py` runs this."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fastatlas
from fastatlas import AtlasAutoencoder, OverlapTracker, ops, reference
from fastatlas.checking import timing
from fastatlas.layer import tracker as tracker_module
from fastatlas.layer import untouched
from fastatlas.sklearn import Atlas
from tests.devices.second_device import DEVICE, RULES
from tests.ops.oracle import problem, step

ANGLES = 2 * torch.pi * torch.rand(400, generator=torch.Generator().manual_seed(0))
CIRCLE = torch.stack([ANGLES.cos(), ANGLES.sin(), ANGLES.sin() ** 2], 1)
MASK = torch.arange(len(CIRCLE)) % 3 > 0
KINDS = {
    "dense": {},
    "routed": {"top_k": 3, "n_features": 16, "feature_k": 2},
    "curved": {"gate": "linear", "decoder_activation": "identity", "hidden_dim": 2},
}


@pytest.fixture(autouse=True, params=["no-float64", "deterministic"])
def rules(request, monkeypatch):
    monkeypatch.setattr(RULES, "like_mps", request.param == "no-float64")
    # A real device's tensors are no subclass, so the layer takes their checksums.
    for module in (untouched, tracker_module):
        monkeypatch.setattr(module, "has_values", lambda tensor: not tensor.is_meta)
    torch._C._set_deterministic_algorithms(request.param == "deterministic")
    monkeypatch.setattr(RULES, "tf32_settings", {"tf32"})
    torch.backends.fp32_precision = "tf32"
    yield
    torch._C._set_deterministic_algorithms(False)
    torch.backends.fp32_precision = "none"
    # No call changed the matmuls' TF32 setting, even for a while, or stopped them from inheriting it.
    assert RULES.tf32_settings == {"tf32"}
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.fixture(params=KINDS)
def options(request):
    return KINDS[request.param]


def moved(values, device=DEVICE):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def assert_same(found, expected):
    torch.testing.assert_close(moved(found, "cpu"), expected, rtol=1e-3, atol=1e-4)


def on_both(call):
    """Compare what `call(device)` gives on the device with what it gives on the CPU."""
    results = []
    for device in (DEVICE, torch.device("cpu")):
        torch.manual_seed(0)
        results.append(call(device))
    assert_same(*results)


def new_layer(device, **options):
    return AtlasAutoencoder(3, 12, 1, track_overlap=True, **options).to(device)


def placed(device, **options):
    layer = new_layer("cpu", **options)
    layer.initialize(CIRCLE)
    return layer.to(device)


def betti(tracker):
    return fastatlas.read_topology(tracker.compute()).betti


# The ops


@pytest.mark.parametrize("top_k", [None, 2])
def test_the_mix(top_k):
    on_both(lambda device: step(*problem(9, 5, 3, 2, top_k, device=device)))


@pytest.mark.parametrize("module", [ops, reference], ids=["ops", "reference"])
def test_the_other_ops(module):
    def call(device):
        x, mask, weight, bias = moved((CIRCLE, MASK, torch.randn(6, 3), torch.randn(6)), device)
        alpha = module.gate(x, weight.requires_grad_(), bias)[0]
        W = module.overlap(alpha, mask=mask)
        soft = fastatlas.soft_betti(W, 0.05, temperature=0.5)
        assert W.device == soft.device == x.device
        codes, decoders = moved((torch.randn(400, 6, 2), torch.randn(6, 3, 2)), device)
        mixed = module.decode_mix(codes, alpha, decoders, weight, x=x)
        routes = module.gate(x, weight, bias, top_k=2)
        return W, soft, routes, mixed, torch.autograd.grad(soft.sum(), weight)

    on_both(call)


def op_arguments():
    """Each op's arguments, by name."""
    x, alpha, charts, mask = CIRCLE[:5], torch.rand(5, 2), torch.randint(2, (5, 2)), MASK[:5]
    decoders = {"dec_weight": torch.randn(2, 3, 4), "dec_bias": torch.randn(2, 3)}
    mix = {
        "x": x,
        "alpha": alpha,
        "enc_weight": torch.randn(2, 4, 3),
        "enc_bias": torch.randn(2, 4),
    } | decoders
    features = {"enc_weight": torch.randn(4, 3), "enc_bias": torch.randn(4), "dec_weight": torch.randn(4, 3)}
    return {
        "gate": {"x": x, "weight": torch.randn(4, 3), "bias": torch.randn(4), "top_k": 2},
        "atlas_mix": mix,
        "atlas_mix_with_error": mix,
        "routed_mix": mix | {"charts": charts},
        "routed_mix_with_error": mix | {"charts": charts},
        "decode_mix": {"codes": torch.randn(5, 2, 4), "alpha": alpha, "charts": charts, "x": x} | decoders,
        "top_features": features | {"x": x, "top_k": 2},
        "overlap": {"alpha": alpha, "mask": mask},
    }


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_names_each_argument_that_is_on_another_device(name):
    op, on_cpu = getattr(ops, name), op_arguments()[name]
    on_device = moved(on_cpu)
    assert_same(op(**on_device), op(**on_cpu))
    for key in (key for key, value in on_cpu.items() if torch.is_tensor(value)):
        for most, one in itertools.permutations((on_cpu, on_device)):
            with pytest.raises(ValueError, match=rf"\b{key}\b.*device"):
                op(**most | {key: one[key]})


# The layer


def test_a_training_step(options):
    def call(device):
        layer, (x, mask) = placed(device, **options), moved((CIRCLE, MASK), device)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        loss = fastatlas.atlas_loss(x, layer(x, mask, return_details=True), entropy_weight=0.01).total
        loss.backward()
        optimizer.step()
        return loss, layer.state_dict(), layer.overlap.compute(), layer.eval()(x)

    on_both(call)


def test_looking_inside(options):
    def call(device):
        layer, x = placed(device, **options).eval(), CIRCLE.to(device)
        main = layer.route(x).main
        codes = layer.encode(x, main)
        found = [main, codes, layer.encode(x), layer.decode(codes, main), layer.steer(x, 1, codes)]
        if layer.n_features:
            layer.normalize_features()
            found.append(layer.features(x))
        return found

    on_both(call)


@pytest.mark.parametrize("rows_device", ["cpu", DEVICE], ids=str)
def test_initialize_gives_the_true_topology(options, rows_device):
    layer = AtlasAutoencoder(3, 24, 1, track_overlap=True, device=DEVICE, **options)
    layer.initialize(CIRCLE.to(rows_device))
    layer(CIRCLE.to(DEVICE))
    assert betti(layer.overlap) == (1, 1, 0)


def test_initialize_with_a_far_shape_and_with_a_float64_cover():
    def call(device):
        layer, other = new_layer(device), new_layer(device)
        rows = torch.cat([CIRCLE, 300 * CIRCLE[:40]])
        layer.initialize(rows)
        cover = fastatlas.Cover(CIRCLE[:12].double(), 0.1, torch.rand(12, dtype=torch.float64))
        other.initialize(CIRCLE.double(), cover=cover)
        return layer.route(rows.to(device)).main, other(CIRCLE.to(device))

    on_both(call)


def test_revive(options):
    def call(device):
        layer, rows = placed(device, **options), CIRCLE[ANGLES < 2]
        optimizer = torch.optim.Adam(layer.parameters())
        layer(rows.repeat(150, 1).to(device))
        n_revived = layer.revive(rows, optimizer=optimizer)
        assert n_revived > 0
        return n_revived, layer.route(rows.to(device)).main

    on_both(call)


@pytest.mark.parametrize("momentum", [None, 0.5])
@pytest.mark.parametrize("top_k", [None, 3])
def test_the_tracker_keeps_float64s_digits(momentum, top_k):
    logits = torch.randn(40, 50, 6)
    alpha, charts = logits.softmax(-1).topk(top_k) if top_k else (logits.softmax(-1), None)
    trackers = {device: OverlapTracker(6, momentum=momentum, device=device) for device in (DEVICE, "cpu")}
    for (device, tracker), batch in itertools.product(trackers.items(), range(40)):
        routes = None if charts is None else charts[batch].to(device)
        tracker.update(alpha[batch].to(device), MASK[:50].to(device), charts=routes)
    for tracker in trackers.values():
        tracker.forget(torch.tensor([2]))
    found, expected = (tracker.compute().cpu() for tracker in trackers.values())
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_copying_saving_and_loading(options, tmp_path):
    layer, x = placed(DEVICE, **options), CIRCLE.to(DEVICE)
    expected = moved((layer(x), layer.overlap.compute()), "cpu")
    layer.save_pretrained(tmp_path)
    with torch.device("meta"):
        empty = new_layer("meta", **options)
    empty.to_empty(device=DEVICE).load_state_dict(layer.state_dict())
    loaded = AtlasAutoencoder.from_pretrained(tmp_path, device=DEVICE)
    for twin in (loaded, empty, copy.deepcopy(layer), copy.deepcopy(layer).cpu().to(DEVICE)):
        assert_same((twin.train()(x), twin.overlap.compute()), expected)
    assert_same(layer.half().overlap.compute(), expected[1])


def test_parity(options):
    arguments = placed(DEVICE, **options), CIRCLE[:20].to(DEVICE), MASK[:20].to(DEVICE)
    assert fastatlas.check_parity(*arguments).errors["reference"]["x_hat"] < 1e-5
    with pytest.raises(AssertionError, match="No kernel ran"):
        fastatlas.assert_parity(*arguments)


@pytest.mark.parametrize("options", ["routed", "curved"], indirect=True)
def test_benchmark(options, monkeypatch):
    monkeypatch.setattr(timing, "N_TURNS", 1)
    monkeypatch.setattr(timing, "calls_in_a_turn", lambda seconds: 1)
    arguments = placed(DEVICE, **options), CIRCLE[:20].to(DEVICE), MASK[:20].to(DEVICE)
    report = fastatlas.benchmark(*arguments, compile_peers=False, progress=False)
    assert report.forward.speedup > 0 and report.step.speedup > 0
    assert "Error" not in str(report)


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x, mask: layer(x.cpu(), mask),
        lambda layer, x, mask: layer(x, mask.cpu()),
        lambda layer, x, mask: layer.route(x.cpu()).alpha,
        lambda layer, x, mask: layer.route(x, mask.cpu()).alpha,
        lambda layer, x, mask: layer.features(x.cpu()),
        lambda layer, x, mask: layer.encode(x.cpu()),
        lambda layer, x, mask: layer.encode(x, mask.long().cpu()),
        lambda layer, x, mask: layer.decode(x[:, :1].cpu(), 0),
        lambda layer, x, mask: layer.decode(x[:, :1], mask.long().cpu()),
        lambda layer, x, mask: layer.steer(x, 0, torch.ones(1)),
        lambda layer, x, mask: layer.steer(x.cpu(), 0, x[:, :1]),
        lambda layer, x, mask: fastatlas.atlas_loss(x.cpu(), layer(x, return_details=True)).total,
        lambda layer, x, mask: layer.overlap.update(x.abs().repeat(1, 4), mask.cpu()),
        lambda layer, x, mask: layer.overlap.update(x[:, :1].abs(), charts=mask.long().cpu()[:, None]),
        lambda layer, x, mask: layer.overlap.update(x.abs().repeat(1, 4).cpu()),
        lambda layer, x, mask: layer.cpu().eval().requires_grad_(False)(x),
        lambda layer, x, mask: layer.cpu().eval().requires_grad_(False)(x.cpu(), mask),
        lambda layer, x, mask: fastatlas.check_parity(layer, x.cpu()).failures,
        lambda layer, x, mask: fastatlas.check_parity(layer, x, mask.cpu()).failures,
    ],
)
def test_an_argument_on_the_wrong_device_is_moved_or_named(call):
    def outcome(device):
        torch.manual_seed(0)
        return call(placed(device, **KINDS["routed"]), CIRCLE.to(device), MASK.to(device))

    try:
        found = outcome(DEVICE)
    except ValueError as error:
        assert "device" in str(error) and "cpu" in str(error)
    else:
        assert_same(found, outcome("cpu"))


# Training and fitting


@pytest.mark.parametrize(("kind", "rows_device"), [("dense", DEVICE), ("routed", "cpu")], ids=str)
def test_train_and_resume(kind, rows_device, tmp_path):
    class Interruption(Exception):
        pass

    def interrupt(log):
        if log["step"] > 2:
            raise Interruption

    def trained(**more):
        layer, rows = new_layer(DEVICE, **KINDS[kind]), CIRCLE.to(rows_device)
        arguments = {"steps": 4, "batch_size": 64, "log_every": 1, "revive_every": 2, "progress": False}
        fastatlas.train(layer, rows.split(100), validation=rows[:50], **arguments, **more)
        return moved(layer.state_dict(), "cpu")

    torch.manual_seed(0)
    expected = trained()
    torch.manual_seed(0)
    with pytest.raises(Interruption):
        trained(checkpoint_dir=tmp_path, checkpoint_every=2, on_log=interrupt)
    assert_same(trained(checkpoint_dir=tmp_path, checkpoint_every=2), expected)


def test_fit_and_what_is_read_from_it():
    result = fastatlas.fit(CIRCLE.to(DEVICE), 1, steps=2, progress=False)
    layer, topology = result.layer, result.topology
    assert (topology.betti, layer.scale.device) == ((1, 1, 0), DEVICE)

    for rows, uniform in ((CIRCLE, True), (CIRCLE.to(DEVICE), False), (CIRCLE.double().numpy(), False)):
        angles = fastatlas.circular_coordinates(layer, topology, rows, uniform=uniform).cpu()[:, 0]
        assert max(abs(np.exp(1j * (angles + sign * ANGLES).numpy()).mean()) for sign in (1, -1)) > 0.95
    assert fastatlas.orientable(layer, topology) == fastatlas.orientable(copy.deepcopy(layer).cpu(), topology)
    for call in (fastatlas.layout, fastatlas.pieces):
        found = call(layer, topology, CIRCLE.to(DEVICE))
        assert found.device == DEVICE
        assert_same(found, call(copy.deepcopy(layer).cpu(), topology, CIRCLE))
    assert fastatlas.Nerve(ops.overlap(layer.route(CIRCLE.to(DEVICE)).alpha), 1e-5).betti() == (1, 1)

    rows = CIRCLE.to(DEVICE)
    assert fastatlas.plots.nerve(layer, rows, topology).axes
    assert fastatlas.plots.angles(layer, rows, topology).axes
    assert fastatlas.plots.layout(layer, rows, topology).axes
    assert fastatlas.plots.loops(layer, rows, topology).axes
    assert fastatlas.plots.coordinates(layer, rows).axes
    assert fastatlas.plots.overlap(ops.overlap(layer.route(rows).alpha)).axes


def test_the_scikit_learn_estimator():
    atlas = Atlas(chart_dim=1, random_state=0, steps=0, device=DEVICE).fit(CIRCLE.numpy())
    assert (atlas.betti_, atlas.result_.layer.scale.device) == ((1, 1, 0), DEVICE)
    expected = fastatlas.layout(atlas.result_.layer, atlas.result_.topology, CIRCLE)
    assert_same(torch.from_numpy(atlas.transform(CIRCLE.numpy())), expected)


def test_fit_of_two_pieces_far_from_the_origin():
    rows = torch.cat([CIRCLE, CIRCLE + 50]).double() + 1e9
    result = fastatlas.fit(rows, 1, steps=0, top_k=4, device=DEVICE, progress=False)
    assert result.topology.betti == (2, 2, 0)
    assert (result.layer(rows.to(result.layer.scale.device)).cpu() - rows).abs().max() < 0.5
    assert any("on the CPU" in warning for warning in result.topology.warnings) == RULES.like_mps


@pytest.mark.parametrize("shape", [(1, 0), (2, 1)], ids=str)
def test_shape_loss(shape):
    def call(device):
        z = CIRCLE.to(device, copy=True).requires_grad_()
        loss = fastatlas.ShapeLoss(shape)(z)
        assert loss.device == z.device and loss > 0
        return loss, torch.autograd.grad(loss, z)

    on_both(call)


# Inside a model


@pytest.fixture
def model():
    return nn.Sequential(nn.Embedding.from_pretrained(CIRCLE), nn.Linear(3, 3))


IDS = torch.arange(400).view(20, 20)


@pytest.mark.parametrize("layer_device", ["cpu", DEVICE], ids=str)
def test_attach(model, options, layer_device):
    def call(device):
        layer = placed(layer_device if device == DEVICE else device, **options)
        own, ids = copy.deepcopy(model).to(device), IDS.to(device)
        with fastatlas.attach(own, "0", layer, mask=lambda ids: ids.cpu() % 3 > 0) as tracker:
            own(ids)
        with fastatlas.attach(own, "0", layer, mode="replace"):
            replaced = own(ids)
        with fastatlas.attach(own, "0", layer, mode="edit", edit=lambda rows: 2 * rows):
            edited = own(ids)
        return tracker.compute(), replaced, edited

    on_both(call)


@pytest.mark.parametrize(("mode", "layer_device"), [("blend", "cpu"), ("replace", DEVICE)], ids=str)
def test_insert_save_and_load(model, options, mode, layer_device, tmp_path):
    def call(device):
        own, fresh, ids = copy.deepcopy(model).to(device), copy.deepcopy(model).to(device), IDS.to(device)
        layer = placed(layer_device if device == DEVICE else device, **options)
        inserted = fastatlas.insert(own, "0", layer, mode=mode)
        if mode == "blend":
            nn.init.constant_(inserted.share, 0.5)
        with fastatlas.record_losses(own) as record:
            output = own(ids)
        grads = torch.autograd.grad(output.mean() + record.relative, layer.dec_weight)

        fastatlas.save_inserted(own, tmp_path)
        assert fastatlas.load_inserted(fresh, tmp_path)["0"].share.device == device
        assert_same(fresh(ids), output.cpu())
        fastatlas.remove_inserted(own)
        return output, record.relative, grads, own(ids)

    on_both(call)


def test_record_losses(options):
    def call(device):
        own = nn.Sequential(placed(device, **options))
        with fastatlas.record_losses(own, mask=MASK) as record:
            own(CIRCLE.to(device))
        return record.total

    on_both(call)


def test_collect_cache_and_describe(model, options, tmp_path):
    model, batches = model.to(DEVICE), IDS.to(DEVICE).split(5)
    assert_same(torch.cat(list(fastatlas.collect(model, "0", batches))), CIRCLE)
    fastatlas.cache_activations(model, "0", batches, tmp_path)
    cache = fastatlas.cache_activations(model, "0", batches, tmp_path)  # which checks the first one's rows
    layer = placed("cpu", **options)
    expected, found = fastatlas.describe(layer, cache), fastatlas.describe(layer.to(DEVICE), cache)
    assert [chart.n_rows for chart in found.charts] == [chart.n_rows for chart in expected.charts]
