"""Handing a thread's open blocks to the work that it starts on other threads.

`generate` with a streamer runs on a thread of its own, and so do `DataParallel`'s replicas. Python does not
record who started a thread. So while any block is open, we wrap `Thread.start` and
`ThreadPoolExecutor.submit`, as tracing libraries do to pass their context on.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Function = Callable[..., Any]


def hand_over(
    bind: Callable[[Function], Function],
    unbound: Callable[[], contextlib.AbstractContextManager[None]],
    stack: contextlib.ExitStack,
) -> None:
    """Wrap the two ways of starting work, until `stack` closes.

    Args:
        bind: called on the thread that starts the work. It returns the function to run in the work's place.
        unbound: a context in which the current thread has nothing to hand over.
        stack: gets the steps that undo this.
    """

    def start(original: Function, thread: threading.Thread) -> None:
        run = thread.run
        if (bound := bind(run)) is not run:
            vars(thread)["run"] = functools.partial(run_once, thread, bound)
        original(thread)

    def run_once(thread: threading.Thread, run: Function) -> None:
        vars(thread).pop("run", None)
        run()

    def submit(original: Function, pool: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        task = bind(function)
        with unbound():  # a worker that this call starts will go on to run other threads' tasks
            return original(pool, task, *args, **kwargs)

    stack.enter_context(_replaced(threading.Thread, "start", start))
    stack.enter_context(_replaced(ThreadPoolExecutor, "submit", submit))


@contextlib.contextmanager
def _replaced(owner: type, name: str, wrapper: Function) -> Iterator[None]:
    """Make `wrapper(original, *args, **kwargs)` the class's method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        if getattr(owner, name) is method:  # otherwise another library has wrapped it since
            setattr(owner, name, original)
