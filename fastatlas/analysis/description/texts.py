"""A row's token amid its text. Only tokens that have a row are quoted: never one that `mask` left out."""

import os
from collections.abc import Iterable

import numpy as np

from fastatlas.analysis.description.entries import Example
from fastatlas.analysis.description.tallies import Records, look_up, pair_keys
from fastatlas.analysis.description.token_labels import BROKEN_CHARACTER, TokenLabels
from fastatlas.models.cache import ActivationCache

_BEFORE, _AFTER = 12, 4  # tokens of context
# Every (start, end) in a context that includes its own token, the shortest first.
_SPANS = sorted(
    ((start, end) for start in range(_BEFORE + 1) for end in range(_BEFORE + 1, _BEFORE + _AFTER + 2)),
    key=lambda span: span[1] - span[0],
)


class Texts:
    """The text around the rows of `wanted`, from one reading of the cache's token ids.

    A row's record has the fields `token`, `sequence`, `position` and `value`.
    """

    def __init__(self, cache: ActivationCache, labels: TokenLabels, wanted: Iterable[Records]) -> None:
        self.label = labels.label
        self._decode = labels.decode
        keys = [pair_keys(records["sequence"], records["position"]) for records in wanted]
        self._keys = np.unique(np.concatenate(keys))
        self._contexts = np.empty((len(self._keys), _BEFORE + 1 + _AFTER), dtype=np.int64)
        self._texts: dict[tuple[int, int], tuple[str, str, str]] = {}
        # A shard holds whole sequences, in order.
        for token_ids, sequences, positions in cache._origins():
            shard_keys = pair_keys(sequences.numpy(), positions.numpy())
            here = slice(self._keys.searchsorted(shard_keys[0]), self._keys.searchsorted(shard_keys[-1] + 1))
            around = self._keys[here, None] + np.arange(-_BEFORE, _AFTER + 1)
            self._contexts[here] = look_up(shard_keys, token_ids.numpy(), around, -1)

    def example(self, record: np.void) -> Example:
        sequence, position = int(record["sequence"]), int(record["position"])
        if (sequence, position) not in self._texts:
            ids = self._contexts[self._keys.searchsorted(pair_keys(sequence, position))]
            self._texts[sequence, position] = self._split(ids.tolist())
        return Example(*self._texts[sequence, position], sequence, position, float(record["value"]))

    def distinct_examples(self, records: Iterable[np.void], limit: int) -> tuple[Example, ...]:
        """The first `limit` examples that do not repeat the text of an earlier one."""
        found: dict[object, Example] = {}
        for example in map(self.example, records):
            text = example.before, example.token, example.after
            found.setdefault(text if example.token else (example.sequence, example.position), example)
            if len(found) == limit:
                break
        return tuple(found.values())

    def _split(self, ids: list[int]) -> tuple[str, str, str]:
        """The text before the token `ids[_BEFORE]`, its own, and the text after it. -1 is no token."""
        own_id = ids[_BEFORE]
        if own_id < 0:
            return "", "", ""
        # The context stops at padding and at masked tokens, so that it never joins text that was apart.
        lowest, highest = _BEFORE, _BEFORE + 1
        while lowest > 0 and ids[lowest - 1] >= 0:
            lowest -= 1
        while highest < len(ids) and ids[highest] >= 0:
            highest += 1

        decoded: dict[tuple[int, int], str] = {}

        def text(start: int, end: int) -> str:
            if (start, end) not in decoded:
                decoded[start, end] = self._decode(ids[start:end])
            return decoded[start, end]

        def is_whole(start: int, end: int) -> bool:
            return BROKEN_CHARACTER not in text(start, end)

        # A character may span several tokens. So the token is widened to whole characters, and the context
        # is narrowed to them.
        spans = ((start, end) for start, end in _SPANS if lowest <= start and end <= highest)
        span = next((span for span in spans if is_whole(*span)), None)
        if span is None:
            return "", self.label(own_id), ""
        start, end = span
        first = next((first for first in range(lowest, start) if is_whole(first, end)), start)
        last = next((last for last in range(highest, end, -1) if is_whole(first, last)), end)

        # Tokens don't decode alone, since a space may belong to the join. So we compare the longer texts.
        whole = text(first, last)
        begin, finish = (len(os.path.commonprefix([text(first, cut), whole])) for cut in span)  # noqa: RUF071
        finish = max(finish + (finish < len(text(first, end))), begin)
        return whole[:begin], whole[begin:finish] or self.label(own_id), whole[finish:]
