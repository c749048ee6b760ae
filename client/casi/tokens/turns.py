"""Splits generated token ids into the policy's turns, and maps each turn's text to its tokens.

Text is never tokenised again, because that does not always give back the ids that were generated.
"""

from __future__ import annotations

import functools
import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import InvalidInputError
from casi.tokens.advantages import checked_mask

_TAIL_TOKENS = 48  # enough for the longest mark that opens reasoning, a byte at a time
_PARTIAL_TOKENS = re.compile(b"\0+")  # among a byte for each token, which is 1 if it has a text


@dataclass(frozen=True, slots=True)
class Turn:
    """An unbroken run of tokens that the policy wrote. An action cannot straddle two."""

    start: int
    end: int
    answered: bool
    """Tool output follows it."""


@dataclass(frozen=True, slots=True)
class Decoded:
    """A turn's text."""

    text: str
    ending: str
    """The stop tokens that follow `text`. With none, the turn was cut off or interrupted."""
    offsets: list[int] | None
    """How many characters are complete after each token. None if invalid bytes hide that."""

    def tokens_of(self, start: int, end: int) -> tuple[int, int]:
        """The range of tokens that overlap a range of characters.

        A token that ends inside a character adds no text. It goes with the token that completes it.
        """
        if self.offsets is None:
            return 0, 0
        before = bisect_right(self.offsets, start)
        edge = self.offsets[before - 1] if before else 0
        first = bisect_left(self.offsets, edge) + 1 if edge else 0
        return first, bisect_left(self.offsets, end) + 1


def turns_in(tokens: NDArray[np.int64], mask: ArrayLike | None) -> list[Turn]:
    """The runs that `mask` keeps. One token repeated to the end is padding, and not tool output."""
    kept = np.ones(len(tokens), bool) if mask is None else checked_mask(mask)
    if kept.shape != tokens.shape:
        raise InvalidInputError(f"the mask has shape {kept.shape}, for {len(tokens)} token ids")
    if (tokens[kept] >> 32).any():
        raise InvalidInputError("a token id is out of range; mask any padding")
    padded = np.concatenate(([False], kept, [False]))
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return [
        Turn(start, end, end < edges[-1] or bool((tokens[end:] != tokens[-1]).any()))
        for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]


class Decoder:
    """Decodes ids, special tokens included, with a fast Hugging Face tokenizer."""

    def __init__(self, tokenizer: Any, stop_ids: Iterable[int]) -> None:
        from tokenizers import Tokenizer  # here, so that `import casi` does not need it
        from tokenizers.decoders import ByteLevel, DecodeStream

        self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(self._tokenizer, Tokenizer):
            raise InvalidInputError(
                f"a {type(tokenizer).__name__} cannot say where its tokens lie; "
                "use a fast tokenizer, or a tokenizers.Tokenizer"
            )
        self._new_stream = DecodeStream
        self._is_byte_level = isinstance(self._tokenizer.decoder, ByteLevel)
        self._piece = functools.cache(self._whole_characters)
        self._run = functools.lru_cache(2**14)(self._streamed)
        self._stop_ids = {*stop_ids, getattr(tokenizer, "eos_token_id", None)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process starts with empty caches."""
        return Decoder, (self._tokenizer, self._stop_ids)

    def decode(self, ids: list[int]) -> Decoded:
        length = len(ids)
        while length and ids[length - 1] in self._stop_ids:
            length -= 1
        ids, ending = ids[:length], self._text(ids[length:])
        try:
            chunks = self._looked_up(ids) if self._is_byte_level else self._streamed(ids)
        except Exception:  # a byte-fallback tokenizer raises a bare one on invalid UTF-8
            return Decoded(self._text(ids), ending, None)
        return Decoded("".join(chunks), ending, list(itertools.accumulate(map(len, chunks))))

    def tail(self, ids: Sequence[int] | NDArray[np.int64]) -> str:
        """How a prompt or a tool's output ends."""
        return self._text([int(token) for token in ids[-_TAIL_TOKENS:] if 0 <= token < 2**32])

    def _streamed(self, ids: Sequence[int]) -> list[str]:
        """The text that each token completes."""
        step, tokenizer = self._new_stream(skip_special_tokens=False).step, self._tokenizer
        return [step(tokenizer, token) or "" for token in ids]

    def _looked_up(self, ids: list[int]) -> list[str]:
        """The same, faster: a byte-level token of whole characters reads the same anywhere."""
        chunks = list(map(self._piece, ids))
        for run in _PARTIAL_TOKENS.finditer(bytes(map(bool, chunks))):
            start, end = run.span()
            chunks[start:end] = self._run(tuple(ids[start:end]))
        return chunks

    def _whole_characters(self, token: int) -> str:
        text = self._text([token])
        return "" if "\ufffd" in text else text

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False)) if ids else ""
