"""Turns token ids into text, and says which tokens hold which characters.

Text is never tokenised again, because that does not always give back the ids that were generated.
"""

from __future__ import annotations

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError

Ids = NDArray[np.int64]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_AS_LATIN_1 = dict(enumerate(_UNPRINTABLE, 256))


@dataclass(frozen=True, slots=True)
class Decoded:
    """A turn's text."""

    text: str
    ending: str
    """The stop tokens that follow `text`. With none, the turn was cut off or interrupted."""
    offsets: list[int]
    """How many characters are complete after each token."""

    def tokens_of(self, start: int, end: int) -> tuple[int, int]:
        """The range of tokens that overlap a range of characters.

        A token that ends inside a character adds no text. It goes with the token that completes it.
        """
        before = bisect_right(self.offsets, start)
        edge = self.offsets[before - 1] if before else 0
        first = bisect_left(self.offsets, edge) + 1 if edge else 0
        return first, bisect_left(self.offsets, end) + 1


class Decoder:
    """Decodes ids, special tokens included. Only a fast Hugging Face tokenizer can place them."""

    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "decode"):
            raise InvalidInputError(
                f"a {type(tokenizer).__name__} cannot decode token ids; pass the policy's tokenizer"
            )
        self._tokenizer = tokenizer
        self._spellings = _Spellings(backend) if hasattr(backend, "id_to_token") else None
        self._stop_ids = {*stop_ids, getattr(tokenizer, "eos_token_id", None)}

    def text(self, ids: Ids) -> str:
        if self._spellings is None:
            return str(self._tokenizer.decode(ids[ids >= 0].tolist()))
        return _text(self._spellings.of(ids)[1])

    def placed(self, ids: Ids) -> Decoded:
        if self._spellings is None:
            raise InvalidInputError(
                f"a {type(self._tokenizer).__name__} cannot say where its tokens lie; "
                "use a fast tokenizer, or a tokenizers.Tokenizer"
            )
        length = len(ids)
        while length and ids[length - 1] in self._stop_ids:
            length -= 1
        pieces, spelt = self._spellings.of(ids[:length])
        text, ending = _text(spelt), self.text(ids[length:]) if length < len(ids) else ""
        lengths = map(len, pieces) if spelt.isascii() else _characters_completed(pieces)
        return Decoded(text, ending, list(itertools.accumulate(lengths)))


class _Spellings:
    """Each token's UTF-8, learnt when it is first met. An id that is no token has none.

    A byte is kept as a Latin-1 character, because strings are joined much faster than bytes.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._table = np.full(max(tokenizer.get_vocab().values()) + 3, None)
        self._table[[0, -1]] = ""  # for the ids below and above the vocabulary

    def of(self, ids: Ids) -> tuple[list[str], str]:
        """Each token's bytes, and all of them."""
        pieces = self._table.take(ids + 1, mode="clip").tolist()
        try:
            return pieces, "".join(pieces)
        except TypeError:
            for token in {int(n) for n, piece in zip(ids, pieces, strict=True) if piece is None}:
                name = self._tokenizer.id_to_token(token)
                self._table[token + 1] = self._spelt(token, name).decode("latin-1") if name else ""
            return self.of(ids)

    def _spelt(self, token: int, name: str) -> bytes:
        # A text's first token may lose its leading space, so it is read as the second.
        once, twice = (self._tokenizer.decode([token] * n, False) for n in (1, 2))
        if "\ufffd" not in once or "\ufffd" in name:
            return str(twice[len(once) :]).encode()
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.translate(_AS_LATIN_1).encode("latin-1", errors="replace")


def _text(spelt: str) -> str:
    return spelt if spelt.isascii() else spelt.encode("latin-1").decode(errors="replace")


def _characters_completed(pieces: list[str]) -> list[int]:
    """For each token. One that the next continues completes none."""
    lengths, pending = list(map(len, pieces)), ""
    for index in [index for index, piece in enumerate(pieces) if not piece.isascii()]:
        pending += pieces[index]
        if index + 1 < len(pieces) and "\x80" <= pieces[index + 1] < "\xc0":
            lengths[index] = 0
        else:
            lengths[index], pending = len(_text(pending)), ""
    return lengths
