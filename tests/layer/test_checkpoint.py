"""`save_pretrained` and `from_pretrained`."""

import contextlib
import itertools
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fastatlas import AtlasAutoencoder
from tests.layer.helpers import CHARTS, DIM, assert_near, backends, custom_gate, gates, make, routing, rows

load = AtlasAutoencoder.from_pretrained
FIXTURES = Path(__file__).parent / "checkpoints"


@pytest.fixture
def folder(tmp_path):
    make(track_overlap=True).save_pretrained(tmp_path / "atlas")
    return tmp_path / "atlas"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@routing
@gates
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_round_trip(top_k, gate, dtype, tmp_path):
    options = {"decoder_activation": "identity", "track_overlap": True, "overlap_momentum": 0.2}
    layer, x = make(gate, top_k=top_k, **options).to(dtype), rows(30).to(dtype)
    layer(x)
    layer.save_pretrained(str(tmp_path / "a" / "b"))
    fresh_gate, random_state = custom_gate() if gate == "custom" else None, torch.get_rng_state()
    loaded = load(str(tmp_path / "a" / "b"), gate=fresh_gate)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert sorted(os.listdir(tmp_path / "a" / "b")) == ["config.json", "model.safetensors"]
    assert repr(loaded) == repr(layer) and not loaded.training
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    torch.testing.assert_close(loaded.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(x), layer(x))


def test_loading_options(folder):
    layer = load(folder, dtype=torch.bfloat16, backend="reference", device="cpu")
    assert (layer.enc_weight.dtype, layer.shift.dtype) == (torch.bfloat16, torch.float32)
    assert layer.backend == layer.overlap.backend == "reference"


def test_a_custom_gate_is_asked_for_and_stays_tied(tmp_path):
    def tied():
        gate = nn.Sequential(nn.Linear(DIM, DIM), nn.Linear(DIM, DIM), nn.Linear(DIM, CHARTS))
        gate[1].weight = gate[0].weight
        return gate

    layer = make(tied())
    layer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="gate must be a module like the saved one"):
        load(tmp_path)
    with pytest.raises(ValueError, match=r"adds \['gate.1.bias"):
        load(tmp_path, gate=custom_gate())
    loaded = load(tmp_path, gate=tied())
    assert loaded.gate[1].weight is loaded.gate[0].weight
    assert torch.equal(loaded(rows(5)), layer(rows(5)))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.02, 0.97])
def test_a_truncated_file(folder, name, share):
    os.truncate(folder / name, int(share * (folder / name).stat().st_size))
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4, "dim": None}, "format_version 4.*Upgrade"),
        ({"format_version": "1"}, "format_version.*positive integer"),
        ({"library_name": "other"}, "no fastatlas config"),
        ({"n_charts": 10**6}, r"'enc_weight'.*\[1000000, 2, 6\], got \[5, 2, 6\]"),
        ({"chart_dim": "two"}, "config.json.*chart_dim must be an integer"),
        ({"gate": "linear"}, "lacks.*gate.weight"),
        ({"decoder_activation": "identity"}, "was saved with"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("bias", [torch.ones(CHARTS, 1), torch.ones(CHARTS, DIM).long()])
def test_a_tensor_that_does_not_fit(folder, bias):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"dec_bias": bias}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"'dec_bias' in .* must have"):
        load(folder)


def test_saving_again_replaces_only_the_checkpoint(folder):
    (folder / "README.md").write_text("mine")
    first = load(folder)
    make("linear", top_k=1).save_pretrained(folder)
    assert (load(folder).top_k, load(folder).overlap) == (1, None)
    assert sorted(os.listdir(folder)) == ["README.md", "config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert torch.equal(first.enc_weight, make().enc_weight)


@pytest.mark.parametrize(
    ("target", "function", "failing_call"),
    [
        *[(target, "fsync", 1) for target in ("atlas", "new")],
        *[(target, "replace", 0) for target in ("atlas", "new", ".")],
        *[(target, "replace", 1) for target in ("atlas", ".")],
    ],
)
def test_an_interrupted_save_changes_nothing(folder, monkeypatch, target, function, failing_call):
    before, real, calls = contents(folder.parent), getattr(os, function), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == failing_call + 1:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(os, function, interrupted)
    with pytest.raises(KeyboardInterrupt):
        make("linear").save_pretrained(folder.parent / target)
    assert contents(folder.parent) == before


def test_another_models_folder_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="another model"):
        make().save_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="folder must be a directory"):
        make().save_pretrained(tmp_path / "config.json")
    assert contents(tmp_path) == before


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="meta"):
        make(placed=False, device="meta").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks \['enc_weight'\]"):
        nn.utils.parametrizations.weight_norm(make(), "enc_weight").save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_a_path_is_never_sent_to_the_hub(folder):
    for path in (Path("someone/atlas"), str(folder / "config.json")):
        with pytest.raises(FileNotFoundError, match=r"must be a folder or a Hub repository, got '[^']*'$"):
            load(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    make().save_pretrained("~/atlas")
    assert os.listdir(tmp_path) == ["atlas"] and load("~/atlas").n_charts == CHARTS


@pytest.mark.slow
def test_no_flipped_bit_changes_a_loaded_layer(folder):
    expected, described = load(folder).state_dict(), repr(load(folder))
    for path in folder.iterdir():
        whole = path.read_bytes()
        for place in range(0, len(whole), 7):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
            with contextlib.suppress(ValueError):
                layer = load(folder)
                assert repr(layer) == described
                torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)
        path.write_bytes(whole)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("earlier", [True, False], ids=["over a layer", "into an empty folder"])
@pytest.mark.parametrize("renames", [(1,), (2,), (3,), (2, 1), (2, 2), (2, 3), (1, 2)], ids=str)
def test_a_killed_save_leaves_the_old_layer_or_the_new(tmp_path, earlier, renames):
    """Each of `renames` is a save, and the number of renames after which it dies."""

    def die(layer, left):
        torch.set_num_threads(1)
        replace, done = os.replace, itertools.count(1)
        os.replace = lambda *paths: (replace(*paths), next(done) == left and os._exit(9))
        layer.save_pretrained(tmp_path)

    def n_charts():
        try:
            return load(tmp_path).n_charts
        except FileNotFoundError:
            return None

    if earlier:
        make().save_pretrained(tmp_path)
    for size, left in enumerate(renames, 10):
        before = n_charts()
        child = multiprocessing.get_context("fork").Process(
            target=die, args=(AtlasAutoencoder(3, size, 1), left)
        )
        child.start()
        child.join(60)
        assert child.exitcode == 9 and n_charts() in (before, size)
    make().save_pretrained(tmp_path)
    assert n_charts() == CHARTS and not (tmp_path / "config.json.next").exists()


def test_a_full_disk_is_an_os_error_and_loses_nothing(folder):
    resource, before = pytest.importorskip("resource"), contents(folder)
    limits, large = resource.getrlimit(resource.RLIMIT_FSIZE), AtlasAutoencoder(256, 64, 64)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write model\.safetensors"):
            large.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


@backends
@pytest.mark.parametrize("name", ["v1-dense", "v1-routed"])
def test_released_checkpoints_still_open(backend, name):
    """Never regenerate these: they stand for users' files. `expected` came from the float64 formula."""
    layer = load(FIXTURES / name, backend=backend)
    expected = load_file(FIXTURES / name / "expected.safetensors")
    output = layer(expected["x"], return_details=True)
    assert_near(
        [output.x_hat, output.chart_error, layer.overlap.compute()],
        [expected["x_hat"], expected["chart_error"], expected["overlap"]],
    )


def test_an_unknown_option_is_refused(tmp_path):
    make().save_pretrained(tmp_path)
    assert AtlasAutoencoder.from_pretrained(tmp_path, revision="main").top_k is None
    with pytest.raises(TypeError, match="top_k"):
        AtlasAutoencoder.from_pretrained(tmp_path, top_k=3)
