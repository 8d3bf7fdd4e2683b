"""Registers a kernel as a `torch.library` operator, with its fake tensors and its derivative.

An operator's arguments are the fields of one named tuple, its *call*. The schema comes from that tuple and
everything else takes arguments by name, so a new argument is a new field. Released operators keep their
schemas: add fields at the end, with the default None.

This uses `Library` directly: `custom_op` and `register_autograd` cost several times more than a small kernel.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

from fastatlas._modes import intercepted
from fastatlas._precision import without_autocast

Call = TypeVar("Call", bound=tuple[Any, ...])
# (the call, the outputs that were kept, the outputs' gradients, the arguments that need one) -> by name
Gradients = Callable[[Call, tuple[Tensor, ...], tuple[Any, ...], Collection[str]], Mapping[str, Tensor]]

_library = torch.library.Library("fastatlas", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    int | None: "int?",
    torch.dtype | None: "ScalarType?",
}


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.flatten(0, -2) if tensor.ndim > 2 else tensor[None]


def _no_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError('The fused kernels have no second derivatives. Use backend="reference".')


def _schema(name: str, call_type: Any, returns: str, mutates: Collection[str]) -> str:
    arguments = []
    for place, (field, kind) in enumerate(call_type.__annotations__.items()):
        spelled = _SCHEMA_TYPES[kind]
        if field in mutates:
            spelled = spelled.replace("Tensor", f"Tensor({chr(ord('a') + place)}!)")
        arguments.append(f"{spelled} {field}{'=None' * (field in call_type._field_defaults)}")
    return f"{name}({', '.join(arguments)}) -> {returns}"


class Operator(Generic[Call]):
    """`torch.ops.fastatlas.<name>`, and the quickest way to run it.

    Args:
        name: the operator's.
        call_type: the named tuple of its arguments.
        returns: its results, as a schema spells them.
        run: the implementation. The tensors that it reads are made contiguous for it.
        fake: allocates what `run` returns.
        gradients: its backward pass. With several outputs, an unused one's gradient is None.
        kept: the outputs that `gradients` needs.
        stand_in: the call as backward should see it, given the outputs.
        inert: the outputs of a call that have no gradient.
        constants: arguments that are a module's buffers. Backward reads them as they then are, since DDP
            rewrites them, with the same values, at every forward pass.
        mutates: the arguments that it changes. Such an operator has no derivative.
        autocast: casts a call's arguments.
    """

    def __init__(
        self,
        name: str,
        call_type: type[Call],
        returns: str,
        run: Callable[[Call], Any],
        fake: Callable[[Call], Any],
        *,
        gradients: Gradients[Call] = _no_second_derivative,
        kept: slice = slice(0),
        stand_in: Callable[[Call, tuple[Tensor, ...]], Call] = lambda call, outputs: call,
        inert: Callable[[Call], Collection[int]] = lambda call: (),
        constants: Collection[str] = (),
        mutates: Collection[str] = (),
        autocast: Callable[[Call], Call] | None = None,
    ) -> None:
        self._type: Any = call_type
        self._implementation, self._gradients, self._kept, self._inert = run, gradients, kept, inert
        self._stand_in = stand_in
        kinds = enumerate(call_type.__annotations__.items())
        tensors = {place: field for place, (field, kind) in kinds if kind in (Tensor, Tensor | None)}
        self._read = [place for place, field in tensors.items() if field not in mutates]
        self._saved = [place for place, field in tensors.items() if field not in constants]

        _library.define(_schema(name, call_type, returns, mutates), tags=(torch.Tag.pt2_compliant_tag,))
        self._overload = getattr(torch.ops.fastatlas, name).default
        _library.impl(name, lambda *given: self._run(self._type(*given)), "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, lambda *given: fake(self._type(*given)), lib=_library)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(f"fastatlas::{name}", (torch.autograd.Function,), methods)
        if not mutates:
            _library.impl(name, lambda *given: self._record(self._redispatch, self._type(*given)), "Autograd")
        if autocast is not None:
            for key in ("AutocastCPU", "AutocastCUDA"):
                _library.impl(name, lambda *given: self._cast(autocast(self._type(*given))), key)

    def __call__(self, call: Call) -> Any:
        """With nothing that needs to see the operator, skip the dispatcher: it costs more than a row does."""
        return self.dispatch(call) if intercepted(call) else self._record(self._run, call)

    def dispatch(self, call: Call) -> Any:
        return self._overload(*call)

    def _run(self, call: Call) -> Any:
        for place in self._read:
            tensor = call[place]
            if tensor is not None and not tensor.is_contiguous():
                call = self._type(*call[:place], tensor.contiguous(), *call[place + 1 :])
        return self._implementation(call)

    def _redispatch(self, call: Call) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.dispatch(call)

    def _cast(self, call: Call) -> Any:
        with without_autocast(call[0].device):
            return self.dispatch(call)

    def _record(self, compute: Callable[[Call], Any], call: Call) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*call):
            return self._function.apply(*call, compute)
        return compute(call)

    def _forward(self, ctx: Any, *given: Any) -> Any:
        *arguments, compute = given
        call = self._type(*arguments)
        result = compute(call)
        outputs = result if isinstance(result, tuple) else (result,)
        seen = self._stand_in(call, outputs)
        ctx.save_for_backward(*(seen[place] for place in self._saved), *outputs[self._kept])
        for place in self._saved:
            arguments[place] = None
        ctx.arguments = arguments
        ctx.mark_non_differentiable(*(outputs[place] for place in self._inert(call)))
        ctx.set_materialize_grads(len(outputs) == 1)
        return result

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments, tensors, fields = list(ctx.arguments), ctx.saved_tensors, self._type._fields
        for place, tensor in zip(self._saved, tensors, strict=False):
            arguments[place] = tensor
        needed = {field for field, needs in zip(fields, ctx.needs_input_grad, strict=False) if needs}
        found = self._gradients(self._type(*arguments), tensors[len(self._saved) :], grads, needed)
        return *(found.get(field) if field in needed else None for field in fields), None


def carried_over(call_type: type[Call], call: Any, **fields: Any) -> Call:
    """A call with these `fields`, and otherwise the arguments of the same names in another `call`."""
    names = call_type.__annotations__
    return call_type(*(fields[name] if name in fields else getattr(call, name) for name in names))
