"""Wrapping a module's methods, for a while or until further notice, and leaving nothing behind.

We give the module instance its own `forward`, and don't register a hook. A hook would miss a direct
`module.forward(...)`, which PEFT makes, and a model that has already been compiled would not notice it.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

from torch import nn

Method = Callable[..., Any]
# Runs in place of a method. It is given the method itself, and the call's arguments and keywords.
Wrapper = Callable[[Method, tuple[Any, ...], dict[str, Any]], Any]

_LOCK = threading.RLock()
# By the module's id. The module's own attributes keep its interception alive, and both are freed together.
_INTERCEPTIONS: weakref.WeakValueDictionary[int, "_Interception"] = weakref.WeakValueDictionary()
_LASTING = -1  # the order of lasting wrappers, which are the nearest to the method


@contextlib.contextmanager
def intercepted(module: nn.Module, wrappers: Mapping[str, Wrapper], order: int) -> Iterator[None]:
    """Run the module's methods through `wrappers`, which are keyed by the methods' names.

    Several of these contexts may be open on one module, and they may end in any order.
    `order` is 0 or more. The wrapper with the lowest is the nearest to the method.
    """
    _add(module, order, wrappers)
    try:
        yield
    finally:
        _remove(module, order, wrappers)


def set_lasting_wrappers(module: nn.Module, wrappers: Mapping[str, Wrapper]) -> None:
    """Run the module's methods through `wrappers`, until this is called again with others or with none."""
    with _LOCK:
        if earlier := _lasting_wrappers(module):
            _remove(module, _LASTING, earlier)
        if wrappers:
            _add(module, _LASTING, wrappers)


def has_lasting_wrappers(module: nn.Module) -> bool:
    return bool(_lasting_wrappers(module))


def attributes_without_wrappers(module: nn.Module) -> dict[str, Any]:
    """A copy of `vars(module)`, as it would be if we had wrapped nothing."""
    return _INTERCEPTIONS[id(module)].without_ours(vars(module))


def _lasting_wrappers(module: nn.Module) -> Mapping[str, Wrapper]:
    interception = _INTERCEPTIONS.get(id(module))
    return {} if interception is None else dict(interception.users).get(_LASTING, {})


def _add(module: nn.Module, order: int, wrappers: Mapping[str, Wrapper]) -> None:
    with _LOCK:
        interception = _INTERCEPTIONS.get(id(module)) or _Interception(module)
        _INTERCEPTIONS[id(module)] = interception
        interception.add(order, wrappers)


def _remove(module: nn.Module, order: int, wrappers: Mapping[str, Wrapper]) -> None:
    with _LOCK:
        interception = _INTERCEPTIONS[id(module)]
        interception.remove(order, wrappers)
        if not interception.users:
            del _INTERCEPTIONS[id(module)]
            interception.restore()


class _Interception:
    """All the wrappers on one module, and the attributes that we have set on it."""

    def __init__(self, module: nn.Module) -> None:
        self.module: nn.Module | None = module
        # Replaced whole and never changed in place, since other threads read it without the lock.
        self.users: list[tuple[int, Mapping[str, Wrapper]]] = []
        self.ours: dict[str, Method] = {}
        self.originals: dict[str, Method] = {}
        self.were_instance_attributes: set[str] = set()
        self._set(module, "__getstate__", self._plain_state)
        self._set(module, "_replicate_for_data_parallel", self._replica)
        # This module's fused path never calls its submodules. It is not taken while the module has a hook.
        is_fused = isinstance(module, nn.TransformerEncoderLayer)
        self.hook = module.register_forward_pre_hook(_do_nothing) if is_fused else None

    def add(self, order: int, wrappers: Mapping[str, Wrapper]) -> None:
        assert self.module is not None
        for name in wrappers.keys() - self.ours.keys():
            self._set(self.module, name, self._wrapped(self.module, name))
        self.users = sorted([*self.users, (order, wrappers)], key=lambda user: user[0])

    def remove(self, order: int, wrappers: Mapping[str, Wrapper]) -> None:
        users = list(self.users)
        users.remove((order, wrappers))
        self.users = users

    def restore(self) -> None:
        self._remove_ours(vars(self.module))
        if self.hook is not None:
            self.hook.remove()
        # Another library may have wrapped one of our methods. That one now only calls the original.
        self.module = None
        self.ours.clear()
        self.originals.clear()

    def _set(self, module: nn.Module, name: str, method: Method) -> None:
        if name in vars(module):
            self.were_instance_attributes.add(name)
        self.originals[name] = getattr(module, name)
        self.ours[name] = vars(module)[name] = method

    def _remove_ours(self, attributes: dict[str, Any]) -> None:
        """Put the originals back, also where accelerate has stored one of our methods under another name."""
        names = {id(method): name for name, method in self.ours.items()}
        for attribute, value in list(attributes.items()):
            name = names.get(id(value))
            if name == attribute and name not in self.were_instance_attributes:
                del attributes[attribute]
            elif name is not None:
                attributes[attribute] = self.originals[name]

    def _wrapped(self, module: nn.Module, name: str) -> Method:
        """What replaces the method. It keeps the signature, which `generate` and `Trainer` read."""
        original = getattr(module, name)
        if not (isinstance(original, MethodType) and original.__self__ is module):

            @functools.wraps(original, updated=())
            def function(*args: Any, **kwargs: Any) -> Any:
                return self._run(name, original, args, kwargs)

            return function

        # A true method can be bound to a copy of the module, as `copy.deepcopy` and accelerate do.
        unbound = original.__func__

        @functools.wraps(unbound, updated=())
        def method(instance: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if instance is self.module or getattr(instance, "_is_replica", False):
                return self._run(name, functools.partial(unbound, instance), args, kwargs)
            return unbound(instance, *args, **kwargs)

        return MethodType(method, module)

    def _run(self, name: str, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for _, wrappers in self.users:
            if name in wrappers:
                method = _through(wrappers[name], method)
        return method(*args, **kwargs)

    def _plain_state(self) -> dict[str, Any]:
        """A copy or a pickle of the module gets none of our attributes."""
        return self.without_ours(self.originals["__getstate__"]())

    def without_ours(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        state = dict(attributes)
        self._remove_ours(state)
        if self.hook is not None:
            state["_forward_pre_hooks"] = state["_forward_pre_hooks"].copy()
            del state["_forward_pre_hooks"][self.hook.id]
        return state

    def _replica(self) -> nn.Module:
        """A replica from `DataParallel` is intercepted too, and runs on its own weights."""
        replica: nn.Module = self.originals["_replicate_for_data_parallel"]()
        forward = vars(replica).get("forward")
        if isinstance(forward, MethodType):
            vars(replica)["forward"] = MethodType(forward.__func__, replica)
        return replica


def _do_nothing(module: nn.Module, args: tuple[Any, ...]) -> None:
    pass


def _through(wrapper: Wrapper, method: Method) -> Method:
    return lambda *args, **kwargs: wrapper(method, args, kwargs)
