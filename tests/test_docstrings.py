"""Public docstrings give their arguments, and their examples run."""

import doctest
import inspect
import operator

import pytest
import torch

import fastatlas

LAYER_METHODS = (
    "decode",
    "encode",
    "features",
    "forward",
    "from_pretrained",
    "initialize",
    "revive",
    "route",
    "save_pretrained",
    "steer",
)
NAMES = (
    *(f"ops.{name}" for name in fastatlas.ops.__all__),
    *(f"AtlasAutoencoder.{name}" for name in LAYER_METHODS),
    "AtlasAutoencoder",
    "Nerve",
    "OverlapTracker",
    "OverlapTracker.compute",
    "OverlapTracker.update",
    "ShapeLoss",
    "after_first_token",
    "atlas_loss",
    "attach",
    "cache_activations",
    "circular_coordinates",
    "collect",
    "describe",
    "insert",
    "load_inserted",
    "fit",
    "layout",
    "orientable",
    "pieces",
    "record_losses",
    "assert_parity",
    pytest.param("benchmark", marks=pytest.mark.slow),
    "remove_inserted",
    "save_inserted",
    "check_parity",
    "read_topology",
    "soft_betti",
)


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_arguments_result_and_an_example_that_runs(name, tmp_path, monkeypatch):
    documented = operator.attrgetter(name)(fastatlas)
    text = inspect.getdoc(documented)
    assert "Args:" in text
    assert "Returns:" in text or inspect.signature(documented).return_annotation is None

    monkeypatch.chdir(tmp_path)
    names = {public: getattr(fastatlas, public) for public in fastatlas.__all__ if public != "plots"}
    names |= {"torch": torch, "fastatlas": fastatlas}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
