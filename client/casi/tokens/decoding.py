"""Turns token ids into text, and says which tokens hold which characters.

Text is never tokenised again, because that does not always give back the ids that were generated.
"""

from __future__ import annotations

import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.errors import InvalidInputError

Ids = NDArray[np.int64]
Range = tuple[int, int]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_AS_LATIN_1 = dict(enumerate(_UNPRINTABLE, 256))
_LEARNING = threading.Lock()


@dataclass(slots=True)
class Decoded:
    """What the policy wrote in a turn."""

    text: str
    ending: str = ""
    """The stop tokens that follow `text`. With none, the turn was cut off or interrupted."""
    utf8: bytes = b""
    edges: Sequence[int] = ()
    """Where the bytes of each token of `text` start, and the last one's end, from any origin."""
    _starts: Sequence[int] = ()

    def tokens_of(self, start: int, end: int) -> Range:
        """The range of tokens that overlap a range of characters."""
        starts = self._starts = self._starts or _character_starts(self.utf8, len(self.text))
        edges, most = self.edges, len(self.text)  # a range may run on into the stop tokens
        first = bisect_right(edges, edges[0] + starts[min(start, most)]) - 1
        return first, bisect_left(edges, edges[0] + starts[min(end, most)])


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
        added: dict[int, Any] = getattr(backend, "get_added_tokens_decoder", dict)()
        self.special_ids = {token for token, each in added.items() if each.special}
        self.special_ids.update(getattr(tokenizer, "all_special_ids", ()))

    def check_it_can_place(self) -> None:
        if self._spellings is None:
            raise InvalidInputError(
                f"a {type(self._tokenizer).__name__} cannot say where its tokens lie; "
                "use a fast tokenizer, or a tokenizers.Tokenizer"
            )

    def text(self, ids: Ids) -> str:
        if self._spellings is None:
            return str(self._tokenizer.decode(ids[ids >= 0].tolist()))
        return _text(self._spellings.of(ids)[0])

    def turns(self, ids: Ids, runs: Sequence[Range]) -> Iterator[tuple[Decoded, str]]:
        """Each run of the policy's tokens, and the text from there to the next, or to the end."""
        first = runs[0][0]
        following = [*(start for start, _ in runs[1:]), len(ids)]
        if self._spellings is None:
            for (start, end), after in zip(runs, following, strict=True):
                yield Decoded(self.text(ids[start:end])), self.text(ids[end:after])
            return
        utf8, edges = self._spellings.of(ids[first:])
        for (start, end), after in zip(runs, following, strict=True):
            stop = end
            while stop > start and ids.item(stop - 1) in self._stop_ids:
                stop -= 1
            own, turn_end = edges[start - first : stop - first + 1], edges[end - first]
            written, ending = utf8[own[0] : own[-1]], utf8[own[-1] : turn_end]
            shown = utf8[turn_end : edges[after - first]]
            yield Decoded(_text(written), _text(ending), written, own), _text(shown)


class _Spellings:
    """Each token's UTF-8, learnt when it is first met. An id that is no token has none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._bytes = np.empty(0, np.uint8)
        # By id + 1, with an entry at each end for the ids outside the vocabulary.
        self._ends, self._lengths = np.zeros((2, max(tokenizer.get_vocab().values()) + 3), np.intp)
        self._lengths[1:-1] = -1

    def of(self, ids: Ids) -> tuple[bytes, Sequence[int]]:
        """The tokens' bytes, and where each token starts in them, with their length at the end."""
        entries = ids + 1
        lengths = self._lengths.take(entries, mode="clip")
        if lengths.min(initial=0) < 0:
            self._learn(np.unique(ids[lengths < 0]))
            return self.of(ids)
        edges = np.zeros(len(ids) + 1, np.intp)
        lengths.cumsum(out=edges[1:])
        places = (self._ends.take(entries, mode="clip") - edges[1:]).repeat(lengths)
        places += np.arange(len(places))
        return self._bytes.take(places).tobytes(), edges.data

    def _learn(self, tokens: Ids) -> None:
        spelt = list(map(self._spelt, tokens.tolist()))
        lengths = np.array(list(map(len, spelt)))
        with _LEARNING:
            ends = len(self._bytes) + lengths.cumsum()
            self._bytes = np.append(self._bytes, np.frombuffer(b"".join(spelt), np.uint8))
            self._ends[tokens + 1], self._lengths[tokens + 1] = ends, lengths

    def _spelt(self, token: int) -> bytes:
        if not (name := self._tokenizer.id_to_token(token)):
            return b""
        # A text's first token may lose its leading space, so it is read as the second.
        once, twice = (self._tokenizer.decode([token] * n, False) for n in (1, 2))
        if "\ufffd" not in once or "\ufffd" in name:
            return str(twice[len(once) :]).encode()
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return str(name).translate(_AS_LATIN_1).encode("latin-1", errors="replace")


def _text(utf8: bytes) -> str:
    return utf8.decode("utf-8", "replace")


def _character_starts(utf8: bytes, characters: int) -> Sequence[int]:
    """The byte at which each character starts, and then the number of bytes."""
    if characters == len(utf8):
        return range(characters + 1)
    codes = np.frombuffer(utf8 + b" ", np.int8)
    begins = codes >= -64  # all but continuations
    if np.count_nonzero(begins) <= characters:  # one with nothing to continue is a character too
        marked = utf8.decode(errors="surrogateescape").encode(errors="replace")
        for at in np.flatnonzero(codes[:-1] != np.frombuffer(marked, np.int8)).tolist():
            tail = utf8[max(at - 3, 0) : at + 1]
            begins[at] = len(_text(tail)) > len(_text(tail[:-1]))
    return begins.nonzero()[0].data
