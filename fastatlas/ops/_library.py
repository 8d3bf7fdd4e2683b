"""Registers a kernel as a `torch.library` operator, with its fake tensors and its derivative.

An operator's arguments are the fields of one named tuple, its *call*. The schema is derived from that tuple,
so a new argument is just a new field. A backward pass is an operator too. The first field of its call is the
whole forward call, whose fields come first in its schema.

This uses `Library` directly: `custom_op` and `register_autograd` cost several times more than a small kernel.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

from fastatlas._torch import any_requires_grad, below_autograd, intercepted
from fastatlas.ops import backends

Call = TypeVar("Call", bound=tuple[Any, ...])
# Takes the call, its saved outputs, all outputs' gradients, and the names of the arguments that need a
# gradient. Returns the arguments' gradients by name.
Gradients = Callable[[Call, tuple[Tensor, ...], tuple[Any, ...], Collection[str]], Mapping[str, Tensor]]

_library = torch.library.Library("fastatlas", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [N, width]."""
    if tensor.ndim == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.ndim > 2 else tensor[None]


def _no_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError('The fused kernels have no second derivatives. Use backend="reference".')


def _schema(name: str, fields: Mapping[str, Any], returns: str, mutates: Collection[str]) -> str:
    arguments = []
    for place, (field, kind) in enumerate(fields.items()):
        spelled = _SCHEMA_TYPES[kind]
        if field in mutates:
            alias = chr(ord("a") + place)
            spelled = spelled.replace("Tensor", f"Tensor({alias}!)")
        arguments.append(f"{spelled} {field}")
    return f"{name}({', '.join(arguments)}) -> {returns}"


def _unnamed(result: Any) -> Any:
    """The dispatcher expects plain tuples."""
    return tuple(result) if isinstance(result, tuple) else result


class Operator(Generic[Call]):
    """`torch.ops.fastatlas.<name>`, and the quickest way to run it.

    Args:
        name: the operator's name.
        call_type: the named tuple of its arguments.
        returns: its results, as a schema spells them.
        run: the implementation. A string names a launcher in `interface.Kernels`, which is looked up in the
            call's backend. The tensors that it reads are made contiguous for it.
        fake: allocates what `run` returns.
        gradients: its backward pass. With several outputs, an unused one's gradient is None.
        saved_outputs: the outputs that `gradients` needs.
        non_differentiable: given a call, the indices of the outputs that have no gradient.
        buffers: the arguments that are a module's buffers. Autograd does not check them for changes, since
            DDP rewrites them, with the same values, at every forward pass.
        mutates: the arguments that it changes. Such an operator has no derivative.
    """

    def __init__(
        self,
        name: str,
        call_type: type[Call],
        returns: str,
        run: str | Callable[[Call], Any],
        fake: Callable[[Call], Any],
        *,
        gradients: Gradients[Call] = _no_second_derivative,
        saved_outputs: slice = slice(0),
        non_differentiable: Callable[[Call], Collection[int]] = lambda call: (),
        buffers: Collection[str] = (),
        mutates: Collection[str] = (),
    ) -> None:
        self._run = run
        self._gradients = gradients
        self._saved_outputs = saved_outputs
        self._non_differentiable = non_differentiable

        fields = dict(call_type.__annotations__)
        self._call_type: Any = call_type
        self._forward_type = fields.pop("forward", None)
        if self._forward_type is not None:
            fields = self._forward_type.__annotations__ | fields
        self._fields = tuple(fields)
        tensors = [field for field, kind in fields.items() if kind in (Tensor, Tensor | None)]
        self._read_places = [self._fields.index(field) for field in tensors if field not in mutates]
        self._saved_places = [self._fields.index(field) for field in tensors if field not in buffers]

        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(f"fastatlas::{name}", (torch.autograd.Function,), methods)

        def run_arguments(*arguments: Any) -> Any:
            call = self._contiguous_call(arguments)
            return _unnamed(self._implementation(call)(call))

        def fake_arguments(*arguments: Any) -> Any:
            return _unnamed(fake(self._as_call(arguments)))

        _library.define(_schema(name, fields, returns, mutates), tags=(torch.Tag.pt2_compliant_tag,))
        self._overload = getattr(torch.ops.fastatlas, name).default
        _library.impl(name, run_arguments, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, fake_arguments, lib=_library)
        if not mutates:
            _library.impl(name, self._autograd_kernel, "Autograd")

    def __call__(self, call: Call) -> Any:
        """Run a call. Unless something needs to see the operator, this skips the slow dispatcher."""
        if intercepted(call):
            return self._overload(*call)
        if torch.is_grad_enabled() and any_requires_grad(*call):
            return self._function.apply(*call, False)
        return self._implementation(call)(self._contiguous_call(call))

    def dispatch(self, call: Call) -> Any:
        """Run a call through the dispatcher. A backward pass must, since its gradients may be batched."""
        if self._forward_type is None:
            return self._overload(*call)
        return self._overload(*call[0], *call[1:])

    def _implementation(self, call: Any) -> Any:
        if not isinstance(self._run, str):
            return self._run
        backend = call.backend if self._forward_type is None else call.forward.backend
        return getattr(backends.load(backend), self._run)

    def _as_call(self, arguments: Sequence[Any]) -> Any:
        """The call whose fields are these arguments of the schema."""
        if self._forward_type is None:
            return self._call_type._make(arguments)
        n_forward = len(self._forward_type._fields)
        return self._call_type(self._forward_type._make(arguments[:n_forward]), *arguments[n_forward:])

    def _contiguous_call(self, arguments: Sequence[Any]) -> Any:
        for place in self._read_places:
            tensor = arguments[place]
            if tensor is not None and not tensor.is_contiguous():
                arguments = [*arguments[:place], tensor.contiguous(), *arguments[place + 1 :]]
        return arguments if type(arguments) is self._call_type else self._as_call(arguments)

    def _autograd_kernel(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and any_requires_grad(*arguments):
            return self._function.apply(*arguments, True)
        with below_autograd():
            return self._overload(*arguments)

    def _forward(self, ctx: Any, *given: Any) -> Any:
        """`autograd.Function.forward`. The last argument says whether the dispatcher is running the call."""
        *arguments, dispatched = given
        if dispatched:
            call = self._as_call(arguments)
            with below_autograd():
                result = self._overload(*arguments)
        else:
            call = self._contiguous_call(arguments)
            result = self._implementation(call)(call)

        outputs = result if isinstance(result, tuple) else (result,)
        inputs = [arguments[place] for place in self._saved_places]
        ctx.save_for_backward(*inputs, *outputs[self._saved_outputs])
        for place in self._saved_places:
            arguments[place] = None
        ctx.other_arguments = arguments
        ctx.mark_non_differentiable(*[outputs[place] for place in self._non_differentiable(call)])
        ctx.set_materialize_grads(len(outputs) == 1)
        return result

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """`autograd.Function.backward`."""
        arguments, saved = list(ctx.other_arguments), ctx.saved_tensors
        for place, tensor in zip(self._saved_places, saved, strict=False):
            arguments[place] = tensor
        outputs = saved[len(self._saved_places) :]
        needed = {field for field, needs in zip(self._fields, ctx.needs_input_grad, strict=False) if needs}
        found = self._gradients(self._as_call(arguments), outputs, grads, needed)
        return *[found.get(field) if field in needed else None for field in self._fields], None
