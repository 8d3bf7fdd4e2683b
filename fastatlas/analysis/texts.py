"""Token ids as text, alone and in context."""

import functools
import os
from collections.abc import Iterable
from typing import Any, Protocol

from fastatlas.models.cache import ActivationCache

_BEFORE, _AFTER = 12, 4  # tokens of context


class Tokenizer(Protocol):
    def decode(self, ids: list[int], /) -> Any: ...


class Texts:
    """With no tokenizer, a token's text is its id. A row with no id has none."""

    def __init__(self, cache: ActivationCache, tokenizer: Tokenizer | None) -> None:
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"tokenizer must have a decode method, got {type(tokenizer).__name__}")
        self._cache, self._tokenizer = cache, tokenizer
        self.token = functools.cache(lambda token_id: self._decode([token_id]))

    def _decode(self, ids: list[int]) -> str:
        ids = [token_id for token_id in ids if token_id >= 0]
        if self._tokenizer is None or not ids:
            return "".join(f" {token_id}" for token_id in ids)
        return str(self._tokenizer.decode(ids))

    def contexts(self, places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], tuple[str, str, str]]:
        """For each (sequence, position): the text before the token, its own, and the text after it."""
        read = functools.lru_cache(1)(lambda sequence: self._cache.tokens(sequence).tolist())
        return {place: self._split(read(place[0]), place[1]) for place in sorted(set(places))}

    def _split(self, ids: list[int], position: int) -> tuple[str, str, str]:
        # Pieces don't decode alone: a space may belong to the join, and a character may span two tokens.
        start = max(position - _BEFORE, 0)
        before, through, whole = (self._decode(ids[start : position + n]) for n in (0, 1, 1 + _AFTER))
        begin, end = (len(os.path.commonprefix([part, whole])) for part in (before, through))  # noqa: RUF071
        end = max(end + (end < len(through)), begin)
        return whole[:begin], whole[begin:end], whole[end:]
