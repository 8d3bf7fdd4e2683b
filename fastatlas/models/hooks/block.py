"""A `with` block that wraps methods of a model's modules. `collect`, `attach` and `record_losses` use it.

A block acts on its own calls, and on no others. Its own calls are:
- those of the thread that opened it;
- those of a thread or a pool's task that was started inside it;
- the repeats of these that activation checkpointing makes, even after the block has ended.

`insert` uses an `EndlessBlock`, to which every call belongs.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fastatlas._torch import backward_pass_id
from fastatlas.models.hooks.interception import Method, Wrapper, intercepted
from fastatlas.models.hooks.recomputation import enclosing_checkpoints, wrap_recomputation
from fastatlas.models.hooks.shared import SharedContext
from fastatlas.models.hooks.threads import hand_over

_OPEN_BLOCKS: list["Block"] = []
_ORDER = itertools.count()
_HAND_OVER = SharedContext()


class Block:
    """Runs methods through `wrappers[module][method_name]` while `open()`.

    The block keeps each thread's state in `local`. The wrappers may keep their place in the model in
    `local.context`, which a checkpoint's repeat gets back.

    Attributes:
        had_own_call, had_other_call: whether it has met a call of its own, and one that no block owns.
    """

    def __init__(self, wrappers: Mapping[nn.Module, Mapping[str, Wrapper]], local: threading.local) -> None:
        self.local = local  # unlike a ContextVar, `torch.compile` can trace this
        self.had_own_call = self.had_other_call = False
        self._order = 0
        self._checkpoints: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrappers = wrappers
        self._installed = SharedContext()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        self._order = next(_ORDER)
        # A checkpoint around the `with` statement runs that statement again by itself.
        self._checkpoints.update(enclosing_checkpoints())
        with (
            self._installed.use(self._install),
            _HAND_OVER.use(_hand_over_blocks),
            self._on_this_thread(True),
        ):
            _OPEN_BLOCKS.append(self)
            try:
                yield
            finally:
                _OPEN_BLOCKS.remove(self)

    def _install(self, stack: contextlib.ExitStack) -> None:
        for module, wrappers in self._wrappers.items():
            stack.enter_context(intercepted(module, self.guarded(wrappers), self._order))

    def guarded(self, wrappers: Mapping[str, Wrapper]) -> dict[str, Wrapper]:
        """`wrappers`, such that they act on the block's own calls alone."""
        return {name: self._for_own_calls(wrapper) for name, wrapper in wrappers.items()}

    @contextlib.contextmanager
    def _on_this_thread(self, is_active: bool, context: object = None) -> Iterator[None]:
        state = vars(self.local)
        before = {"is_active": False, "context": None} | state
        state.update(is_active=is_active, context=context, backward_pass=backward_pass_id())
        try:
            yield
        finally:
            state.update(before)

    def _is_active(self) -> bool:
        return getattr(self.local, "is_active", False)

    def _for_own_calls(self, wrapper: Wrapper) -> Wrapper:
        def guarded(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_own = self._is_active() if torch.compiler.is_compiling() else self._claim_call()
            return wrapper(method, args, kwargs) if is_own else method(*args, **kwargs)

        return guarded

    def _claim_call(self) -> bool:
        """Whether the current call is the block's own. If so, its checkpoints will repeat it in the block."""
        if not self._is_active():
            self.had_other_call |= not _active_blocks()
            return False
        if self.local.backward_pass != backward_pass_id():
            return False  # a checkpoint is repeating a call that was made outside the block
        self.had_own_call = True
        self._join_checkpoints()
        return True

    def _join_checkpoints(self) -> None:
        """Make the checkpoints around the current call repeat it in this block, at the same place."""
        for checkpoint in enclosing_checkpoints():
            if checkpoint not in self._checkpoints:
                self._checkpoints.add(checkpoint)
                context = getattr(self.local, "context", None)
                wrap_recomputation(checkpoint, functools.partial(self._repeat, context))

    def _repeat(
        self, context: object, recompute: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self._installed.use(self._install), self._on_this_thread(True, context):
            return recompute(*args, **kwargs)


class EndlessBlock(Block):
    """A block that is always open, on every thread. Its user installs the `guarded` wrappers."""

    def __init__(self, local: threading.local) -> None:
        super().__init__({}, local)
        local.context = None  # compiled code would be compiled again when this first appears

    def _is_active(self) -> bool:
        return True

    def _claim_call(self) -> bool:
        self._join_checkpoints()
        return True


def _active_blocks() -> list[Block]:
    return [block for block in list(_OPEN_BLOCKS) if block._is_active()]


@contextlib.contextmanager
def outside_all_blocks() -> Iterator[None]:
    """A context in which the blocks that are open now leave this thread's calls alone."""
    with contextlib.ExitStack() as stack:
        for block in _active_blocks():
            stack.enter_context(block._on_this_thread(False))
        yield


def _in_this_threads_blocks(function: Method) -> Method:
    """`function`, such that it runs inside the current thread's blocks on whichever thread calls it."""
    # Weak, so that a thread that outlives a block does not keep its model in memory.
    blocks = weakref.WeakSet(_active_blocks())
    if not blocks:
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        states = [vars(block.local) for block in blocks]
        for state in states:
            state.update(is_active=True, context=None, backward_pass=-1)
        try:
            return function(*args, **kwargs)
        finally:
            for state in states:
                state.update(is_active=False)

    return run


def _hand_over_blocks(stack: contextlib.ExitStack) -> None:
    hand_over(_in_this_threads_blocks, outside_all_blocks, stack)
