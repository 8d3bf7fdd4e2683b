"""Runs compiled Triton kernels on CPU tensors, and raises on a bad address or a race.

Triton compiles each launch for a real card, as far as its TTGIR: the last form before LLVM, in which loops
are pipelined and each element belongs to a warp. The `ttsem` package executes that in NumPy.

Use it in a process of its own, without TRITON_INTERPRET: it changes how Triton prints and caches for good.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import ttsem
from torch import Tensor
from ttsem import pidraces

from benchmarks.gpu.compiler import FakeDriver, Launch
from benchmarks.gpu.warp_races import Race, WarpChecker
from fastatlas.ops import dispatch

_STORAGE_SPACING = 1 << 40  # so far apart that no overrun of one storage lands in another
_TRITONS_OWN_ARGUMENTS = 6  # a launcher gets these between the grid and the kernel's arguments


def _stop_at_ttgir(backend: Any = None, stages: Any = None, *details: Any) -> tuple[str, int]:
    """A hook that drops the compiler's last stages, which take most of its time."""

    def no_binary(module: Any, metadata: dict[str, Any]) -> bytes:
        metadata.update(name=module.get_entry_func_name(), shared=0)
        return b""

    if stages is not None:  # Triton also calls it with no arguments, for a cache key
        del stages["llir"], stages["ptx"]
        stages["cubin"] = no_binary
    return "stop at TTGIR", 0


@functools.cache
def _prepare_triton() -> None:
    ttsem.mlir.enable_generic_printing()  # the only syntax that ttsem reads
    triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir) / "emulator")
    triton.knobs.runtime.add_stages_inspection_hook = _stop_at_ttgir


def _runtime_arguments(types: Any, values: Any) -> Iterator[Any]:
    """What the compiled kernel takes: tuples are flattened, and constants left out."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _runtime_arguments(kind, value)
        elif kind != "constexpr":
            yield value


def _byte_range(tensor: Tensor) -> range:
    """From the tensor's first element to its last, as offsets in its storage."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.itemsize
    return range(start, start + (length * tensor.itemsize if tensor.numel() else 0))


def _map_tensors(tensors: list[Tensor], memory: ttsem.Memory) -> dict[int, int]:
    """Give the kernel these tensors' bytes and no others. Returns each tensor's address, by its `id`."""
    by_storage: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    addresses = {}
    for number, views in enumerate(by_storage.values(), 1):
        base = number * _STORAGE_SPACING
        ranges = [_byte_range(view) for view in views]
        start, stop = min(each.start for each in ranges), max(each.stop for each in ranges)
        storage = torch.empty(0, dtype=torch.uint8).set_(views[0].untyped_storage())
        memory.register(base + start, storage[start:stop].numpy())
        addresses |= {id(view): base + each.start for view, each in zip(views, ranges, strict=True)}
    return addresses


def _execute(module: ttsem.Module, launch: Launch, arguments: list[Any]) -> None:
    memory, name = ttsem.Memory(), launch.metadata.name
    memory.trace()
    addresses = _map_tensors([value for value in arguments if isinstance(value, Tensor)], memory)
    parameters = module.funcs[name].regions[0].blocks[0].args
    values = [
        np.array(addresses.get(id(value), value), ttsem.values.to_numpy(kind))
        for value, (_, kind) in zip(arguments, parameters, strict=True)
    ]
    with np.errstate(all="ignore"):  # a GPU makes NaN and infinity without a warning
        WarpChecker(module, memory, launch.grid, launch.metadata.num_warps).run_grid(name, values)
    if memory.access_overflow:
        raise ValueError(f"{name} touches too much memory to be checked for races: use a smaller shape")
    if race := pidraces.find_race(memory.access_log):
        raise Race(f"a {race.kind} race between programs of {name}: {race.first} and {race.second}")


class _ExecutingDriver(FakeDriver):
    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        note = super().launcher_cls(source, metadata)
        parse = functools.cache(lambda path: ttsem.parse(path.read_text()))

        def run(x: int, y: int, z: int, *arguments: Any) -> None:
            note(x, y, z)
            launch = self.launches[-1]
            given = _runtime_arguments(source.signature.values(), arguments[_TRITONS_OWN_ARGUMENTS:])
            _execute(parse(launch.artifact("ttgir")), launch, list(given))

        return run


_driver = functools.cache(_ExecutingDriver)


@contextlib.contextmanager
def emulate(arch: str) -> Iterator[list[Launch]]:
    """Inside, `backend="triton"` takes CPU tensors and runs the kernels as compiled for `arch`.

    Yields the launches made so far. An access outside a launch's tensors raises `ttsem.MemoryFault`, and a
    race in global memory raises `Race`.
    """
    _prepare_triton()
    with (
        _driver(arch).active() as launches,
        mock.patch.object(dispatch, "_device_obstacle", return_value=None),
    ):
        yield launches
