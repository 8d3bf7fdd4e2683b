"""Following each call of a model down to some of its modules, with what is known about its rows.

A call need not begin at the model: `generate` runs an encoder alone, and PEFT and `torch.compile` run what
they wrap. So every module on the way down is intercepted.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas.models._modules import ancestors, split_output
from fastatlas.models.channels.checking import expect_calls_of, refuse_map
from fastatlas.models.hooks.block import Block
from fastatlas.models.hooks.interception import Method, Wrapper
from fastatlas.models.hooks.recomputation import set_even_in_checkpoint
from fastatlas.models.masks.arguments import Level, level_of, unknown_masks_in
from fastatlas.models.masks.calls import enter
from fastatlas.models.masks.generation import Generations
from fastatlas.models.masks.layouts import Matcher
from fastatlas.models.masks.rows import PASS_A_MASK, Context, MaskFunction, Rows, chosen_rows, find_rows
from fastatlas.models.masks.tokens import Wanted, after_first_token

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)

# By module and then by `channel_dim`. They are kept, since each remembers its trial runs, and `record_losses`
# opens a new block at every step.
_MATCHERS: weakref.WeakKeyDictionary[nn.Module, dict[int, Matcher]] = weakref.WeakKeyDictionary()


class Target:
    """What to do at a module that is being followed.

    Attributes:
        visitor: runs in place of its `forward`.
        channel_dim: the user's. None stands for the last dimension, and refuses a convolutional map.
        matcher: finds out which tokens the rows of its output are.
    """

    def __init__(self, module: nn.Module, visitor: "Visitor", channel_dim: int | None) -> None:
        self.visitor, self.channel_dim = visitor, channel_dim
        dim = -1 if channel_dim is None else channel_dim
        self.matcher = _MATCHERS.setdefault(module, {}).setdefault(dim, Matcher(dim))


class Visit:
    """One call of a module that is being followed.

    Attributes:
        module: the module.
        is_outermost: whether it was called from outside the model.
    """

    def __init__(
        self, module: nn.Module, target: Target, context: Context, wanted: Wanted, is_outermost: bool
    ):
        self.module, self.context, self.is_outermost = module, context, is_outermost
        self._target, self._wanted = target, wanted

    def split(self, output: Any, label: str) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """The activations [..., D] in the module's output, and a function that puts others in their place."""
        channel_dim = self._target.channel_dim
        if channel_dim is not None:
            return split_output(output, label, channel_dim)
        activations, rebuild = split_output(output, label)
        refuse_map(self.module, label, self.context.call, activations)
        return activations, rebuild

    def rows(self, activations: Tensor, advice: str = PASS_A_MASK) -> Rows:
        """Which of `activations` [..., D] count. If that cannot be known, a ValueError gives the `advice`."""
        return find_rows(self.module, self._target.matcher, activations, self.context, self._wanted, advice)

    def chosen_rows(self, activations: Tensor) -> Tensor | None:
        """The flags of the user's mask alone, or None if there is none."""
        return chosen_rows(activations, self.context)


# Runs in place of a followed module's `forward`, which it is given along with the call's arguments.
Visitor = Callable[[Visit, Method, tuple[Any, ...], dict[str, Any]], Any]


def check_mask(mask: object) -> None:
    if mask is not None and not callable(mask):
        raise TypeError(f"mask must be a function of the model's inputs, got {type(mask).__name__}")


def call_mask(mask: MaskFunction, args: Collection[Any], kwargs: dict[str, Any]) -> Tensor:
    flags = mask(*args, **kwargs)
    if not isinstance(flags, Tensor | bool):
        raise TypeError(f"mask must return a torch.Tensor, got {type(flags).__name__}")
    return torch.as_tensor(flags)


def follow(
    model: nn.Module,
    targets: Collection[nn.Module],
    visitor: Visitor,
    mask: MaskFunction | Tensor | None,
    *,
    channel_dim: int | None = None,
    token_ids: bool = False,
) -> Block:
    """A block in which the calls of `targets` inside `model` go through `visitor`.

    Args:
        model: the user's model.
        targets: some of its submodules.
        visitor: runs in place of a target's `forward`.
        mask: the user's function of the model's arguments; or its flags, for every call; or None.
        channel_dim: the user's.
        token_ids: whether to work out each row's token id.
    """
    modules = list(dict.fromkeys([*ancestors(model, targets), *targets]))
    levels = [level_of(module) for module in modules if module in targets or not only_passes_on(module)]
    follower = Follower(mask, token_ids, any(level.takes_padding_mask for level in levels))

    wrappers = {module: around_compiled_code(module) for module in modules}
    for level in levels:
        target = Target(level.module, visitor, channel_dim) if level.module in targets else None
        wrappers[level.module] |= follower.wrappers(level, target, is_root=level is levels[0])
    return Block({module: own for module, own in wrappers.items() if own}, follower.local)


def around_compiled_code(module: nn.Module) -> dict[str, Wrapper]:
    """Wrappers that do nothing. They let a block notice a checkpoint before the compiled code begins."""
    wrappers: dict[str, Wrapper] = {}
    if "_orig_mod" in module._modules:  # from torch.compile(module)
        wrappers["forward"] = _pass_on
    if module._compiled_call_impl is not None:  # from module.compile()
        wrappers["_compiled_call_impl"] = _pass_on
    return wrappers


class Follower:
    """Keeps each thread's `Context` up to date as a call goes down through the model."""

    def __init__(self, mask: MaskFunction | Tensor | None, token_ids: bool, model_takes_masks: bool) -> None:
        self.local = threading.local()
        self.generations = Generations()
        self._wanted = Wanted(mask is after_first_token, token_ids)
        self._flags = mask if isinstance(mask, Tensor) else None
        self._function = None if isinstance(mask, Tensor) or mask is after_first_token else mask
        self._model_takes_masks = model_takes_masks

    @property
    def context(self) -> Context | None:
        """What is known at this thread's place in the model. None if the thread is not inside it."""
        return getattr(self.local, "context", None)

    def wrappers(self, level: Level, target: Target | None, is_root: bool) -> dict[str, Wrapper]:
        """The wrappers for one module on the way down, by the names of its methods."""
        expect_calls_of(level.module)
        generation_wrappers = self.generations.wrappers(level.module)
        forward = functools.partial(self._forward, level, target, is_root, bool(generation_wrappers))
        return {"forward": forward, **generation_wrappers}

    def _forward(
        self,
        level: Level,
        target: Target | None,
        is_root: bool,
        generates: bool,
        forward: Method,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        outer = self.context
        if outer is None:
            context = self._begin(level, is_root, generates, args, kwargs)
        else:
            call = enter(level, outer.call, args, kwargs, self._wanted)
            context = replace(outer, call=call, missing=None if level.takes_padding_mask else outer.missing)
        set_even_in_checkpoint(self.local, "context", context)
        try:
            if target is None:
                return forward(*args, **kwargs)
            visit = Visit(level.module, target, context, self._wanted, outer is None)
            return target.visitor(visit, forward, args, kwargs)
        finally:
            set_even_in_checkpoint(self.local, "context", outer)

    def _begin(
        self, level: Level, is_root: bool, generates: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Context:
        """The context of a call that comes from outside the model's `forward`."""
        generation = self.generations.current
        plain_masks = generation.plain_masks if generation is not None and generates else {}
        call = enter(level, None, args, {**kwargs, **plain_masks}, self._wanted)
        context = Context(call, self._flags)
        if self._function is not None:
            choose = functools.partial(_choose, self._function, level, is_root)
            context = Context(call, choose(args, kwargs), choose)
        if generation is not None and generates:
            return replace(context, unfinished=generation.unfinished, has_stepped=generation.has_stepped)
        if is_root or level.takes_padding_mask or not self._model_takes_masks:
            return context
        if generation is not None and call.inputs is not None and call.inputs.is_floating_point():
            # Before its first step, `generate` encodes the images or the sounds.
            unknown_masks = call.unknown_masks + unknown_masks_in(generation.arguments, level)
            return replace(context, call=replace(call, unknown_masks=unknown_masks))
        # Images have no padding of tokens, and plain rows [N, D] have no sequences to pad.
        if "pixel_values" in level.parameters or len(call.tokens.shape) == 1:
            return context
        return replace(
            context,
            missing=f"A {type(level.module).__name__} was called from outside its model, without the model's "
            "masks. Call the whole model, or give this module as the model.",
        )


def _choose(
    mask: MaskFunction, level: Level, is_root: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """The user's flags for a call that begins at `level`."""
    if is_root:
        return call_mask(mask, args, kwargs)
    try:  # an inner module's arguments may come in another order, so they go by name
        return call_mask(mask, (), level.by_name(tuple(args), kwargs))
    except TypeError as error:
        raise RuntimeError(
            f"mask cannot take the arguments of a {type(level.module).__name__}, which was called "
            f"directly ({error}). Accept them as keywords, or call the model that was given."
        ) from error


def _pass_on(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return method(*args, **kwargs)


def only_passes_on(module: nn.Module) -> bool:
    """Whether this is a container that never runs, or a wrapper that hands its arguments to one module."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_container or isinstance(module, PARALLEL_WRAPPERS) or "_orig_mod" in module._modules
