"""TF32, emulated on a CPU, reaches neither the gate nor the distances of `initialize` and `fit`.

Nor does any call change the setting.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastatlas
from benchmarks.topology.shapes import SHAPES, cloud
from fastatlas._torch import without_tf32

ATEN = torch.ops.aten
PRODUCTS = {ATEN.mm, ATEN.bmm, ATEN.addmm, ATEN.addmm_, ATEN.baddbmm, ATEN.mv, ATEN.linear, ATEN.matmul}
ROWS = torch.from_numpy(cloud(SHAPES["circle"], 0, rows=600))
SWITCHES = {
    "older": lambda: torch.set_float32_matmul_precision("high"),
    "newer": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "inherited": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


class Emulation(TorchDispatchMode):
    """Cuts a float32 product's operands to 10 bits whenever a GPU would, and notes each setting it sees."""

    def __init__(self):
        super().__init__()
        self.settings = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.settings.add(torch.backends.cuda.matmul.fp32_precision)
        if function.overloadpacket in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            cut = [
                (t.view(torch.int32) & -8192).view(t.dtype) if t.dtype == torch.float32 else t
                for t in args[-2:]
            ]
            args = (*args[:-2], *cut)
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=SWITCHES)
def switch_on(request):
    yield SWITCHES[request.param]
    torch.set_float32_matmul_precision("highest")
    for level in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        level.fp32_precision = "none"


def placed():
    layer = fastatlas.AtlasAutoencoder(ROWS.shape[1], 40, 1, backend="reference")
    layer.initialize(ROWS)
    return layer


def test_initialize_and_the_gate(switch_on):
    exact, alpha = ROWS @ ROWS.T, placed().route(ROWS).alpha
    switch_on()
    expected = placed()
    with Emulation() as emulation:
        assert not torch.allclose(ROWS @ ROWS.T, exact, atol=1e-5)
        found = placed()
        torch.testing.assert_close(found.route(ROWS).alpha, alpha, rtol=2e-3, atol=1e-7)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert emulation.settings == {"tf32"}


@pytest.mark.slow
def test_fit_and_the_stream_that_it_reads(switch_on):
    class Stream:
        def __iter__(self):
            rounded.add(not torch.allclose(ROWS @ ROWS.T, exact, atol=1e-5))
            yield ROWS

    rounded, exact = set(), ROWS @ ROWS.T
    switch_on()
    expected = fastatlas.fit(ROWS, 1, steps=3, progress=False)
    with Emulation() as emulation:
        found = fastatlas.fit(Stream(), 1, steps=3, progress=False)
    torch.testing.assert_close(found.layer.state_dict(), expected.layer.state_dict(), rtol=0, atol=0)
    assert found.topology.betti == (1, 1, 0)
    assert emulation.settings == {"tf32"}
    assert rounded == {True}  # the user's own code keeps the speed that they asked for


def test_matmuls_still_follow_the_setting_above_them(switch_on):
    switch_on()
    fastatlas.train(placed(), [ROWS], steps=1, progress=False)
    torch.backends.fp32_precision = "ieee"
    expected = "ieee" if switch_on is SWITCHES["inherited"] else "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == expected


@pytest.mark.slow
@pytest.mark.parametrize("level", ["top", "cuda", "matmul", "top and matmul"])
def test_benchmarks_compiled_peers_leave_each_level_as_it_was(level, monkeypatch, request):
    levels = {"top": torch.backends, "cuda": torch.backends.cudnn, "matmul": torch.backends.cuda.matmul}
    request.addfinalizer(lambda: [setattr(each, "fp32_precision", "none") for each in levels.values()])
    for name in level.split(" and "):
        levels[name].fp32_precision = "tf32"

    def compile_quickly(*_):  # in place of the timings, which take a minute
        torch.compile(lambda x: x + 1, backend="eager")(ROWS)

    torch.compiler.reset()
    monkeypatch.setattr("fastatlas.checking.benchmarking._compare", compile_quickly)
    fastatlas.benchmark(placed(), ROWS[:9], progress=False)
    for name, each in levels.items():  # with those above it cleared, a level shows its own setting
        assert each.fp32_precision == ("tf32" if name in level else "none")
        each.fp32_precision = "none"


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x @ x.T,
        lambda x: torch.nn.functional.linear(x, weight=x),
        lambda x: x.new_zeros(len(x), len(x)).addmm_(x, x.T),
        lambda x: torch.mm(x, x.T, out=x.new_empty(0)),
        lambda x: torch.einsum("id,jd->ij", [x, x]),
    ],
)
def test_each_way_to_write_a_product_keeps_its_digits(switch_on, product):
    switch_on()
    with Emulation(), without_tf32():
        found = product(ROWS)
    torch.testing.assert_close(found, (ROWS.double() @ ROWS.double().T).float())


@pytest.mark.slow
def test_check_parity_under_another_default_device():
    layer = placed()
    expected = fastatlas.check_parity(layer, ROWS[:9])
    with torch.device("meta"):
        assert fastatlas.check_parity(layer, ROWS[:9]) == expected
