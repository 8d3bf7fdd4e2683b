"""What transformers' `generate` knows about a step, and does not pass to the model.

- A sequence that has finished is fed pad tokens, with a mask of 1, until the last one finishes.
- The user's mask may not reach the model. With a static cache it becomes 4-D, and a few models drop it.
"""

import dataclasses
import threading
from typing import Any

import torch
from torch import Tensor, nn

from fastatlas.models.hooks.interception import Method, Wrapper


@dataclasses.dataclass
class Generation:
    """One call of `generate` that is under way."""

    arguments: dict[str, Any]
    has_stepped: bool = False  # the prompt has been read, so no sequence starts any more
    unfinished: Tensor | None = None  # [B]: the sequences that the next step continues
    # The next step's masks as the user's were, for those that the model gets in another form or not at all.
    plain_masks: dict[str, Any] = dataclasses.field(default_factory=dict)


class Generations:
    """Watches a model's `generate`. `current` is this thread's call of it, if one is under way."""

    def __init__(self) -> None:
        self._local = threading.local()

    @property
    def current(self) -> Generation | None:
        return getattr(self._local, "generation", None)

    def wrappers(self, module: nn.Module) -> dict[str, Wrapper]:
        """The methods to intercept on `module`. There are none unless it is a model that generates."""
        wrappers: dict[str, Wrapper] = {
            "generate": self._generate,
            "prepare_inputs_for_generation": self._prepare_inputs,
            "_get_stopping_criteria": self._stopping_criteria,
            "_beam_search_has_unfinished_sequences": self._beams_unfinished,
        }
        # Asking the class skips wrappers such as PEFT's, which only pass these names on.
        if not hasattr(type(module), "_get_stopping_criteria"):
            return {}
        return {name: wrapper for name, wrapper in wrappers.items() if hasattr(type(module), name)}

    def _generate(self, generate: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, self._local.generation = self.current, Generation(kwargs)
        try:
            return generate(*args, **kwargs)
        finally:
            self._local.generation = outer

    def _prepare_inputs(self, prepare: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = prepare(*args, **kwargs)
        if self.current is not None:
            self.current.plain_masks = {
                name: kwargs.get(name)
                for name in ("attention_mask", "decoder_attention_mask")
                if getattr(inputs.get(name), "ndim", None) != 2
            }
        return inputs

    def _stopping_criteria(self, get_criteria: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The criteria say which sequences have finished, be it by an end token, a stop string or a rule."""
        criteria, generation = get_criteria(*args, **kwargs), self.current
        if generation is None:
            return criteria
        config = kwargs["generation_config"] if "generation_config" in kwargs else args[0]
        has_beams = (config.num_beams or 1) > 1  # the criteria then judge candidates, and not sequences
        generation.has_stepped, generation.unfinished = False, None

        class Watched(type(criteria)):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
                is_done: Tensor = super().__call__(*args, **kwargs)
                assert generation is not None
                generation.has_stepped = True
                # A lone sequence ends the call when it finishes. Until then it may be judged on drafts.
                if len(is_done) > 1 and not has_beams:
                    before = generation.unfinished
                    generation.unfinished = ~is_done if before is None else before & ~is_done
                return is_done

        return Watched(criteria)

    def _beams_unfinished(self, any_unfinished: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Beam search asks this of the whole batch. We also ask it of each prompt alone."""
        if self.current is not None and len(args) == 4:
            can_improve, is_finished, hits_criteria, early_stopping = args
            prompts = zip(can_improve, is_finished, hits_criteria, strict=True)
            unfinished = torch.stack([any_unfinished(*prompt, early_stopping) for prompt in prompts])
            self.current.unfinished = unfinished.repeat_interleave(is_finished.shape[1])
        return any_unfinished(*args, **kwargs)
