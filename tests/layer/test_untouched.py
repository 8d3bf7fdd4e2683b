"""Whether a layer's weights are still the random ones that it started with, which `train` may replace."""

import copy
import io
import pickle

import pytest
import torch

from fastatlas import AtlasAutoencoder
from tests.layer.helpers import make, rows, take_steps


def new(gate="distance", **options):
    return make(gate, placed=False, decoder_activation="identity", n_features=8, feature_k=2, **options)


def through_a_state_dict(layer, folder):
    torch.save(layer.state_dict(), file := io.BytesIO())
    other = new()
    other.reset_parameters()
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


def through_a_folder(layer, folder):
    layer.save_pretrained(folder)
    return AtlasAutoencoder.from_pretrained(folder, dtype=torch.float64)


JOURNEYS = {
    "casts": lambda layer, folder: layer.half().double().bfloat16().float(),
    "deepcopy": lambda layer, folder: copy.deepcopy(layer),
    "pickle": lambda layer, folder: pickle.loads(pickle.dumps(layer)),
    "state dict": through_a_state_dict,
    "folder": through_a_folder,
}


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("trained", [False, True])
def test_the_answer_survives(journey, trained, tmp_path):
    layer = new()
    layer(rows(5)).sum().backward()
    take_steps(layer, torch.optim.Adam(layer.parameters(), fused=True), [rows(9)] * trained)
    assert JOURNEYS[journey](layer, tmp_path)._is_untouched() is not trained


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("gate", ["distance", "linear"])
def test_the_least_edit_of_any_weight_shows(gate, dtype):
    for name, _ in new(gate).named_parameters():
        layer = new(gate, dtype=dtype)
        values = layer.get_parameter(name).data.view(-1)
        values[3] = values[3].nextafter(values.new_tensor(9))
        assert not layer._is_untouched(), name
        layer.reset_parameters()
        assert layer._is_untouched()


def test_so_do_reordered_charts_and_initialize():
    layer = new()
    layer.dec_bias.data = layer.dec_bias.data.flip(0)
    assert not layer._is_untouched() and not make()._is_untouched()


def test_a_custom_gate_may_come_trained():
    layer = new("custom")
    layer.gate[0].weight.data += 1
    assert layer._is_untouched()


def test_a_layer_from_the_meta_device_is_untouched():
    layer = new(device="meta").to_empty(device="cpu")
    assert layer._is_untouched()
    for module in layer.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert layer._is_untouched()
