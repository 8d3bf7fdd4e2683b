"""A context that overlapping users share."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class SharedContext:
    """The first user runs `set_up`, and the last to leave undoes what it put on the stack."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._n_users = 0
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def use(self, set_up: Callable[[contextlib.ExitStack], object]) -> Iterator[None]:
        with self._lock:
            if self._n_users == 0:
                with contextlib.ExitStack() as stack:
                    set_up(stack)
                    self._stack = stack.pop_all()
            self._n_users += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_users -= 1
                if self._n_users == 0:
                    self._stack.close()
