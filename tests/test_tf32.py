"""TF32, emulated on a CPU, reaches neither the gate nor the distances of `initialize` and `fit`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastatlas
from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas._torch import MatmulPrecision

ATEN = torch.ops.aten
PRODUCTS = {ATEN.mm, ATEN.bmm, ATEN.addmm, ATEN.addmm_, ATEN.baddbmm, ATEN.mv, ATEN.linear, ATEN.matmul}
ROWS = torch.from_numpy(cloud(SHAPES["circle"], 0, rows=600))
SWITCHES = {
    "older": lambda: torch.set_float32_matmul_precision("high"),
    "newer": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


class Emulation(TorchDispatchMode):
    """Cuts a float32 product's operands to 10 bits whenever a GPU would."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            cut = [
                (t.view(torch.int32) & -8192).view(t.dtype) if t.dtype == torch.float32 else t
                for t in args[-2:]
            ]
            args = (*args[:-2], *cut)
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=SWITCHES)
def switch_on(request):
    with MatmulPrecision.current().applied():
        yield SWITCHES[request.param]


def placed():
    layer = fastatlas.AtlasAutoencoder(ROWS.shape[1], 40, 1, backend="reference")
    layer.initialize(ROWS)
    return layer


def test_initialize_and_the_gate(switch_on):
    expected = placed()
    exact, alpha = ROWS @ ROWS.T, expected.route(ROWS).alpha
    switch_on()
    setting = MatmulPrecision.current()
    with Emulation():
        assert not torch.allclose(ROWS @ ROWS.T, exact, atol=1e-5)
        found = placed()
        torch.testing.assert_close(found.route(ROWS).alpha, alpha, rtol=2e-3, atol=1e-7)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert MatmulPrecision.current() == setting


def test_fit_and_the_stream_that_it_reads(switch_on):
    class Stream:
        def __iter__(self):
            seen.add(torch.backends.cuda.matmul.fp32_precision)
            yield ROWS

    seen, expected = set(), fastatlas.fit(ROWS, 1, steps=3, progress=False)
    switch_on()
    with Emulation():
        found = fastatlas.fit(Stream(), 1, steps=3, progress=False)
    torch.testing.assert_close(found.layer.state_dict(), expected.layer.state_dict(), rtol=0, atol=0)
    assert seen == {"tf32"} == {torch.backends.cuda.matmul.fp32_precision}


@pytest.mark.slow
def test_check_parity_under_another_default_device():
    layer = placed()
    expected = fastatlas.check_parity(layer, ROWS[:9])
    with torch.device("meta"):
        assert fastatlas.check_parity(layer, ROWS[:9]) == expected
