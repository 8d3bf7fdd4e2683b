"""Each op refuses any one argument that is on another device, before a kernel could read its address."""

import inspect

import pytest
import torch

from fastatlas import ops, reference
from tests.ops.oracle import problem


def arguments_of(name):
    dense, _ = problem(5, 6, 3, 2)
    if name == "gate":
        return {"x": dense["x"], "weight": torch.randn(3, 6), "bias": torch.randn(3)}
    if name == "top_features":
        weights = {
            "enc_weight": torch.randn(3, 6),
            "enc_bias": torch.randn(3),
            "dec_weight": torch.randn(3, 6),
        }
        return {"x": dense["x"], **weights, "top_k": 2}
    known = dense | {
        "charts": torch.randint(3, (5, 3)),
        "codes": torch.randn(5, 3, 2),
        "mask": torch.ones(5, dtype=torch.bool),
    }
    return {key: known[key] for key in inspect.signature(getattr(ops, name)).parameters if key in known}


@pytest.mark.parametrize("module", [ops, reference], ids=["ops", "reference"])
@pytest.mark.parametrize("name", reference.__all__)
def test_the_error_names_the_argument_and_both_devices(module, name):
    op, arguments = getattr(module, name), arguments_of(name)
    op(**arguments)
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(ValueError, match="must be on") as refusal:
                op(**arguments | {key: value.to("meta")})
            assert all(word in str(refusal.value) for word in (key, "cpu", "meta"))
