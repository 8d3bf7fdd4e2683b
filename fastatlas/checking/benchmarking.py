"""Timing a user's own layer beside the best plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastatlas._torch import autocast_dtype, keeping_tf32_inherited
from fastatlas.checking import machine, memory, timing
from fastatlas.checking.contenders import LayerContenders
from fastatlas.checking.inputs import checked_rows, copy_of, keeping_random_state
from fastatlas.checking.parity import NoKernelRan, assert_parity
from fastatlas.checking.report import BenchmarkReport, Comparison
from fastatlas.checking.selection import PeerSkipped
from fastatlas.checking.timing import OURS, Measurement
from fastatlas.layer import AtlasAutoencoder

_LONGEST_REASON = 160  # characters of a peer's error that the report shows


def _reason(error: Exception) -> str:
    """Why a peer did not run, in one line."""
    if isinstance(error, PeerSkipped):
        return str(error)
    if memory.ran_out(error):
        return "out of memory"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:_LONGEST_REASON]


class _Contest:
    """Times the layer and its peers, in the forward pass or in a step."""

    def __init__(self, contenders: LayerContenders) -> None:
        self._contenders = contenders
        self._calls: dict[str, Callable[[], None]] = {}
        self._seconds: dict[str, float] = {}
        self._bytes: dict[str, int | None] = {}
        self._skipped: dict[str, str] = {}

    @property
    def _peer_seconds(self) -> dict[str, float]:
        return {name: seconds for name, seconds in self._seconds.items() if name != OURS}

    def _prepare(self, name: str) -> None:
        """Build a contender's call, let it compile, and measure its memory."""
        run, device = self._contenders.build(name), self._contenders.x.device

        def call() -> None:
            run()
            timing.wait_for(device)

        compiles = name == OURS or self._contenders.peers[name].compiled
        first = timing.first_measurement(call, device, compiles=compiles)
        self._calls[name], self._seconds[name], self._bytes[name] = call, first.seconds, first.peak_bytes

    def take_turn(self, name: str, turn: int) -> None:
        if name in self._skipped:
            return
        try:
            if turn == 0:
                self._prepare(name)
            if timing.needs_turn(name, turn, self._seconds[name], self._peer_seconds):
                n_calls = timing.calls_in_a_turn(self._seconds[name])
                quickest = min(timing.seconds_of(self._calls[name]) for _ in range(n_calls))
                self._seconds[name] = min(quickest, self._seconds[name])
        except Exception as error:  # such as a lack of memory, or of a compiler for torch.compile
            if name == OURS:
                raise
            self._skipped[name] = _reason(error)
            self._seconds.pop(name, None)

    def result(self) -> Comparison:
        ours, others = self._seconds[OURS], self._peer_seconds
        fastest = min(others, key=others.__getitem__, default=None)
        return Comparison(
            seconds=ours,
            peak_bytes=self._bytes[OURS],
            speedup=None if fastest is None else others[fastest] / ours,
            peer=fastest,
            peers={name: Measurement(seconds, self._bytes[name]) for name, seconds in others.items()},
            skipped=self._skipped,
        )


def _compare(contenders: LayerContenders, compile_peers: bool, progress: bool) -> Comparison:
    names = [OURS, *(name for name, peer in contenders.peers.items() if compile_peers or not peer.compiled)]
    turns = [(name, turn) for turn in range(timing.N_TURNS) for name in names]
    contest = _Contest(contenders)
    title = "Timing a step" if contenders.problem.step else "Timing forward"
    with tqdm(turns, title, disable=not progress, leave=False) as bar:
        for name, turn in bar:
            bar.set_postfix_str(name)
            contest.take_turn(name, turn)
    return contest.result()


def _parity(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None, progress: bool) -> str:
    with tqdm(bar_format="Checking parity with float64", disable=not progress, leave=False):
        try:
            assert_parity(layer, x, mask)
        except NoKernelRan as reason:
            return f"{reason} The times for fastatlas are those of its fallback."
    return "The kernels agree with float64 on every path."


def _setup(layer: AtlasAutoencoder, x: Tensor, mask: Tensor | None) -> dict[str, Any]:
    shown = ("dim", "n_charts", "chart_dim", "hidden_dim", "top_k", "n_features", "feature_k")
    dtype = autocast_dtype(x)
    return {
        "rows": len(x),
        "masked_rows": None if mask is None else int((~mask).sum()),
        **{name: getattr(layer, name) for name in (*shown, "decoder_activation", "backend")},
        "gate": type(layer.gate).__name__,
        "track_overlap": layer.overlap is not None,
        "dtype": str(dtype).removeprefix("torch."),
        "autocast": torch.is_autocast_enabled(x.device.type),
    }


@torch.inference_mode(False)
@torch.enable_grad()
def benchmark(
    layer: AtlasAutoencoder,
    x: Tensor,
    mask: Tensor | None = None,
    *,
    compile_peers: bool = True,
    progress: bool = True,
) -> BenchmarkReport:
    """Time a layer on your rows and hardware, beside the fastest plain PyTorch.

    It times the forward pass and a training step, and measures their peak memory. It does the same for
    several *peers*, which compute the same layer in plain PyTorch. A peer that cannot run here, for lack of
    memory or of a compiler, is listed with the reason.

    It calls `assert_parity` first, so it times no wrong kernel. If no kernel runs, it times the fallback and
    says so. Call it under autocast to time that. It works on a copy: the layer, its gradients, its tracker
    and torch's random state stay as they are.

    Args:
        layer: the `AtlasAutoencoder` to time, on the device and in the dtype that you use.
        x: the rows, `[..., D]`. Those that count must be finite.
        mask: `[...]`, true for the rows that count.
        compile_peers: whether to also time the peers under `torch.compile`. Without them the call is quicker,
            by a minute or more, and the speed-up may be too high.
        progress: whether to show progress on standard error.

    Returns:
        A `BenchmarkReport`, which prints as a table. `forward.speedup` and `step.speedup` sum it up.

    Raises:
        AssertionError: if the kernels give wrong results.

    Example:
        >>> layer, x = fastatlas.AtlasAutoencoder(dim=16, n_charts=4, chart_dim=2), torch.randn(100, 16)
        >>> layer.initialize(x)
        >>> report = fastatlas.benchmark(layer, x, compile_peers=False, progress=False)
        >>> sorted(report.step.peers)
        ['batched', 'chunked', 'looped', 'rows-last']
    """
    parity = _parity(layer, x, mask, progress)
    x, mask = checked_rows(layer, x, mask)
    with keeping_random_state(x.device), keeping_tf32_inherited():
        copied = copy_of(layer, layer.backend)
        if copied.overlap is not None and layer.overlap is not None:
            copied.overlap.momentum = layer.overlap.momentum
        forward = _compare(LayerContenders(copied, x, mask, step=False), compile_peers, progress)
        step = _compare(LayerContenders(copied, x, mask, step=True), compile_peers, progress)
    return BenchmarkReport(forward, step, _setup(layer, x, mask), machine.describe(x.device), parity)
