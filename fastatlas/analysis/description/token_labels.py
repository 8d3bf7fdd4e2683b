"""A visible label for each token, which no other token has.

`decode([id])` is not one. It gives the same replacement character for every part of a character, drops a
sentencepiece token's space, and may skip special tokens.
"""

from typing import Any, Protocol

BROKEN_CHARACTER = "\ufffd"  # what decoders give for bytes that are no whole character

# Byte-level tokenizers, such as GPT-2's, write each byte as one letter. A printable byte stands for itself,
# and the others take the letters from U+0100 on.
_PRINTABLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE_BYTES}
_BYTE_OF_LETTER |= {chr(0x100 + number): byte for number, byte in enumerate(_OTHER_BYTES)}
# How transformers, tokenizers and sentencepiece give a token's entry in the vocabulary.
_LOOKUPS = ("convert_ids_to_tokens", "id_to_token", "id_to_piece")


class Tokenizer(Protocol):
    def decode(self, ids: list[int], /) -> Any: ...


class TokenLabels:
    """Labels from `tokenizer`. Without one, a token's label is its id."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"tokenizer must have a decode method, got {type(tokenizer).__name__}")
        self._tokenizer = tokenizer
        self._special_ids = set(getattr(tokenizer, "all_special_ids", ()))
        self._labels: dict[int, str] = {-1: ""}
        self._taken: set[str] = set()

    def decode(self, ids: list[int]) -> str:
        if self._tokenizer is None or not ids:
            return "".join(f" {token_id}" for token_id in ids)
        return str(self._tokenizer.decode(ids))

    def label(self, token_id: int) -> str:
        r"""The token's text with its leading space, or else its entry in the vocabulary.

        Whitespace and parts of characters are written as Python writes them: `\n`, `\x20`, `\xe5\xb1`.
        """
        if token_id not in self._labels:
            label = self._describe(token_id)
            if not label or label in self._taken:
                label = f"{label}<{token_id}>"
            self._labels[token_id] = label
            self._taken.add(label)
        return self._labels[token_id]

    def _describe(self, token_id: int) -> str:
        # The first token of a text loses its space, so we take what a second copy adds.
        once, twice = self.decode([token_id]), self.decode([token_id, token_id])
        text = twice.removeprefix(once) or once
        is_whole = BROKEN_CHARACTER not in once + text
        if is_whole and _is_visible(text) and token_id not in self._special_ids:
            return text
        entry = self._vocabulary_entry(token_id)
        if entry is None:
            return text if is_whole else ""
        if entry not in text and all(letter in _BYTE_OF_LETTER for letter in entry):
            entry = bytes(_BYTE_OF_LETTER[letter] for letter in entry).decode(errors="backslashreplace")
        if _is_visible(entry):
            return entry
        return entry.encode("unicode_escape").decode().replace(" ", r"\x20")

    def _vocabulary_entry(self, token_id: int) -> str | None:
        lookups = (getattr(self._tokenizer, name) for name in _LOOKUPS if hasattr(self._tokenizer, name))
        entry = next((lookup(token_id) for lookup in lookups), None)
        return entry if isinstance(entry, str) else None


def _is_visible(text: str) -> bool:
    return any(character.isprintable() and not character.isspace() for character in text)
