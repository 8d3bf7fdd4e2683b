"""A token amid its text. Only tokens that have a row are ever quoted: not those that `mask` left out."""

import functools
import os
from collections.abc import Iterable

from fastatlas.analysis.description.token_labels import BROKEN_CHARACTER, Tokenizer, TokenLabels
from fastatlas.models.cache import ActivationCache

_BEFORE, _AFTER = 12, 4  # tokens of context


class Texts:
    """The cache's tokens as text. With no tokenizer, a token's text is its id. A row with no id has none."""

    def __init__(self, cache: ActivationCache, tokenizer: Tokenizer | None) -> None:
        self._cache, self._labels = cache, TokenLabels(tokenizer)
        self.token = self._labels.label

    def contexts(self, places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], tuple[str, str, str]]:
        """For each (sequence, position): the text before the token, its own, and the text after it."""
        read = functools.lru_cache(1)(lambda sequence: self._cache._tokens(sequence, False).tolist())
        return {place: self._split(read(place[0]), place[1]) for place in sorted(set(places))}

    def _split(self, ids: list[int], position: int) -> tuple[str, str, str]:
        if ids[position] < 0:
            return "", "", ""
        # The context stops at padding and at masked tokens, so that it never joins text that was apart.
        lowest, highest = position, position + 1
        while lowest > max(position - _BEFORE, 0) and ids[lowest - 1] >= 0:
            lowest -= 1
        while highest < min(position + 1 + _AFTER, len(ids)) and ids[highest] >= 0:
            highest += 1

        @functools.cache
        def text(start: int, end: int) -> str:
            return self._labels.decode(ids[start:end])

        def is_whole(start: int, end: int) -> bool:
            return BROKEN_CHARACTER not in text(start, end)

        # A character may span several tokens. So the token is widened to whole characters, and the context
        # is narrowed to them.
        spans = [
            (start, end) for start in range(lowest, position + 1) for end in range(position + 1, highest + 1)
        ]
        spans.sort(key=lambda span: span[1] - span[0])
        span = next((span for span in spans if is_whole(*span)), None)
        if span is None:
            return "", self.token(ids[position]), ""
        start, end = span
        first = next((first for first in range(lowest, start) if is_whole(first, end)), start)
        last = next((last for last in range(highest, end, -1) if is_whole(first, last)), end)

        # Tokens don't decode alone, since a space may belong to the join. So we compare the longer texts.
        whole = text(first, last)
        begin, finish = (len(os.path.commonprefix([text(first, cut), whole])) for cut in span)  # noqa: RUF071
        finish = max(finish + (finish < len(text(first, end))), begin)
        return whole[:begin], whole[begin:finish] or self.token(ids[position]), whole[finish:]
