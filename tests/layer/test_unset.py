"""A layer whose memory a loader left unset says that it is not initialised, whatever that memory holds."""

import pytest
import torch

import fastatlas
from tests.layer.helpers import CHART_DIM, CHARTS, DIM, make, rows, unexplained

OPTIONS = {"hidden_dim": 3, "n_features": 4, "feature_k": 1, "track_overlap": True}


@pytest.fixture
def plausible_memory(monkeypatch):
    """Unset memory holds 0.5, which makes a valid frame."""
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).fill_(0.5))


@pytest.fixture
def model_with(plausible_memory):
    """A function from the layer's arguments to a class of transformers model that holds such a layer."""
    transformers = pytest.importorskip("transformers")

    def model_class(n_charts=None, **options):
        class Model(transformers.PreTrainedModel):
            config_class = transformers.PretrainedConfig

            def __init__(self, config=None):
                super().__init__(config or transformers.PretrainedConfig())
                self.linear = torch.nn.Linear(DIM, DIM)
                if n_charts is not None:
                    self.atlas = fastatlas.AtlasAutoencoder(DIM, n_charts, CHART_DIM, **options)
                self.post_init()

        return Model

    return model_class


def saved(model_class, folder):
    model = model_class()
    model.atlas.initialize(rows(200))
    model.save_pretrained(folder)
    return model.atlas


@pytest.mark.slow
def test_a_layer_that_the_checkpoint_lacks_is_a_new_one(model_with, tmp_path):
    model_with()().save_pretrained(tmp_path)
    layer = model_with(CHARTS, **OPTIONS).from_pretrained(tmp_path).atlas
    assert not layer.initialized and not layer.overlap.compute().any()
    assert all(parameter.std() > 0 for parameter in layer.parameters() if parameter.ndim > 1)
    fastatlas.train(layer, rows(512), progress=False)
    assert layer.initialized and unexplained(layer(rows(100)), rows(100)) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"device_map": "cpu"}], ids=str)
def test_so_is_one_in_a_model_that_is_cast_or_placed(model_with, options, tmp_path):
    pytest.importorskip("accelerate")
    model_with()().save_pretrained(tmp_path)
    layer = model_with(CHARTS, **OPTIONS).from_pretrained(tmp_path, **options).atlas
    assert not layer.initialized
    layer.initialize(x := rows(200).to(layer.enc_weight))
    assert layer.initialized and unexplained(layer(x), x.float()) < 0.6


@pytest.mark.slow
def test_so_is_one_whose_saved_shapes_do_not_fit(model_with, tmp_path):
    saved(model_with(CHARTS), tmp_path)
    assert not model_with(3).from_pretrained(tmp_path, ignore_mismatched_sizes=True).atlas.initialized


@pytest.mark.slow
def test_what_the_checkpoint_has_is_kept(model_with, tmp_path):
    before = saved(model_with(CHARTS), tmp_path)
    layer = model_with(CHARTS, n_features=4, feature_k=1).from_pretrained(tmp_path).atlas
    assert layer.initialized and torch.equal(layer(rows(9), features=False), before(rows(9)))
    assert layer.dictionary.dec_weight.std() > 0


@pytest.mark.slow
def test_a_layer_from_its_own_folder_survives_the_models_initialisation(model_with, tmp_path):
    (before := make()).save_pretrained(tmp_path)
    model = model_with()()
    model.atlas = fastatlas.AtlasAutoencoder.from_pretrained(tmp_path)
    model.init_weights()
    assert model.atlas.initialized and torch.equal(model.atlas(rows(9)), before(rows(9)))


@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_to_empty(start, plausible_memory):
    assert not make().to(start).to_empty(device="cpu").initialized


def test_skip_init(plausible_memory):
    layer = torch.nn.utils.skip_init(fastatlas.AtlasAutoencoder, DIM, CHARTS, CHART_DIM, **OPTIONS)
    assert not layer.initialized
    layer.initialize(rows(200))
    assert layer.initialized and unexplained(layer(rows(100)), rows(100)) < 0.6


def test_one_that_is_still_on_the_meta_device():
    layer = make(placed=False, device="meta")
    layer.load_state_dict({}, strict=False, assign=True)
    assert not layer.initialized
