"""Reduces a text to what counts when it is compared with an answer.

As in SQuAD's scripts, case, punctuation and spacing do not count. Nor do accents, footnote marks,
invisible characters, or the escapes of JSON and HTML. Marks that change the meaning do: those of
-12, 2.5, 1/2, C++ and B♭. In a script without spaces, each letter becomes a word.
"""

from __future__ import annotations

import codecs
import html
import json
import re
import string
import unicodedata
from typing import Any

import numpy as np

# Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts, Balinese, Japanese, Chinese, Yi, Javanese
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\u3005-\u312f"
    "\u3400-\ua4cf\ua980-\ua9df\U00020000-\U0003ffff"
)
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
# Accents, the vowel points of Hebrew and Arabic, Arabic's stretching, and invisible characters
_IGNORED = re.compile(
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4-\u05c7\u0640\u064b-\u065f\u0670"
    "\u180b-\u180d\u200d\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_SOFT_BREAK = "\x00"  # for an invisible character that may or may not stand between two words
_ASCII_FORMS = {
    "'": "\u2018\u2019\u00b4\u02bb\u02bc\u02be\u02bf\u05f3\u05f4",
    '"': "\u201c\u201d\u00ab\u00bb\u300c\u300d",
    "-": "\u2010\u2011\u2012\u2013\u2212\uff0d\u05be",
    " - ": "\u2014\u2015",
    "/": "\u2044\u2215",
    ".": "\u066b\uff0e",
    ",": "\u066c",
    "#": "\u266f",
    "%": "\u066a\uff05",
    " ": "™®©",
    "\u266d": "\u266d",  # a flat or a natural stays joined to its note
    "\u266e": "\u266e",
    "й": "Йй",  # a letter of its own, and no accent
    "ae": "Ææ",
    "oe": "Œœ",
    "d": "ĐđÐð",
    "i": "\u0131",
    "l": "Łł",
    "o": "Øø",
}

_ESCAPES = re.compile(r"\\(?:u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*|[nrt\\])")
_ENTITY = re.compile(r"&#?\w{2,8};")
_NEW_SCRIPT = re.compile(r"(?<=[a-z0-9])(?=[\u0590-\U0003ffff])(?=\w)|(?<=[^\x00-\u058f])(?=\d)")
_AFTER_UNSPACED = re.compile(rf"(?<=[{_UNSPACED}])(?=[-a-z])")

_MARKS = (string.punctuation + _SOFT_BREAK).encode()
_NOT_LETTERS = _MARKS + string.whitespace.encode()
_IS_LETTER = bytes(byte not in _NOT_LETTERS for byte in range(256))
_MARKS_TO_SPACES = bytes.maketrans(_MARKS, b" " * len(_MARKS))


def _kept(mark: str) -> str:
    """The full-width form stands in for a mark that counts, because `fold` leaves none."""
    return chr(ord(mark) + 0xFEE0)


def _kept_apart(mark: re.Match[str]) -> str:
    return f" {_kept(mark[0])} "


# Each pattern starts with its mark, so a text without that is passed over.
_RULES = [
    ("" if pattern[0] == "[" else pattern.lstrip("\\")[0], re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\[(?<=\S\[)\d{1,3}\]", " "),  # Paris[1]
        (r",(?<=\d,)(?=(?:\d\d,){0,3}\d{3}(?!\d))", ""),  # 4,210 and 1,00,000
        (r",(?<=\d,)(?=\d\d?(?!\d))", "."),  # 2,5
        (r",(?<=\d,)(?=\d)", " "),  # 1999,2003
        (r"\.(?=\d)(?:(?<=\d\.)|(?<!\S\.))", _kept(".")),  # 2.5 and .5
        (r"\.(?<=\b[a-z]\.)(?: (?=[a-z]\.)|(?=[a-z]\b))", ""),  # U.S. and J. K.
        (r"-(?:(?<=\d-) ?|(?<=\d -) )(?=\d)", f" {_kept('-')} "),  # 1931-1935
        (r"-(?<![^\s(\[{=:,>~*\"']-)(?=\d)", " " + _kept("-")),  # -12
        (r"-(?<=\b[a-z]-)(?![\w-])", _kept("-")),  # B-
        (r"\+(?<=[a-z]\+)\+", _kept("+") * 2),  # C++
        (r"\+(?<=\w\+)(?!\w)", _kept("+")),  # B+
        (r"#(?<=\b[a-z]#)", _kept("#")),  # C#
        (r"/(?<=\d/)(?<!\d{4}/)(?=\d{1,3}(?!\d))", _kept("/")),  # 1/2
        (r"[/:^+*=](?<=\d.)(?=-?\d)", _kept_apart),  # 3:15
        (r"[<>](?=\d)", _kept_apart),  # <5
    ]
]


def fold(text: str) -> bytes:
    """UTF-8 in lower case, with no accents or escapes, and with ASCII's punctuation and digits."""
    if "\\" in text:
        text = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return text.encode("ascii", "casi.fold").lower()


def letters(folded: bytes) -> bytes:
    """With no spaces or punctuation. A text's letters hold those of any word that it holds."""
    return folded.translate(None, _NOT_LETTERS)


def between_letters(folded: bytes, start: int, end: int) -> str:
    """The part of a text from which `letters(folded)[start:end]` came."""
    places = np.frombuffer(folded.translate(_IS_LETTER), bool).nonzero()[0]
    first, last = places[start] if start > 0 else 0, places[end] if end < len(places) else None
    return folded[first:last].decode(errors="ignore")


def readings(folded: str) -> tuple[list[str], list[str]]:
    """The words, if punctuation parts them ("o", "neill") and if it does not ("oneill")."""
    if not folded.isascii():
        folded = _AFTER_UNSPACED.sub(" ", _NEW_SCRIPT.sub(" ", folded))
    for mark, pattern, replacement in _RULES:
        if mark in folded:
            folded = pattern.sub(replacement, folded)  # type: ignore[call-overload]
    encoded = folded.encode()
    parted, joined = encoded.translate(_MARKS_TO_SPACES), encoded.translate(None, _MARKS)
    return parted.decode().split(), joined.decode().split()


class _Folded(dict[int, str]):
    """A table for `str.translate`, which works out each character when it is first met."""

    def __missing__(self, point: int) -> str:
        character = chr(point)
        parts = unicodedata.normalize("NFKD", character.casefold())
        category, form = unicodedata.category(character), unicodedata.decomposition(character)
        if point < 128:
            folded = character
        elif _IGNORED.match(character):
            folded = ""
        elif category == "Cf":
            folded = _SOFT_BREAK
        elif category == "Nd":
            folded = str(unicodedata.decimal(character))
        elif category[0] in "PZC":
            folded = " "
        elif form.startswith("<") and parts != character:
            before = "^" if form.startswith("<super>") else " " if "<fraction>" in form else ""
            folded = before + unicodedata.normalize("NFC", parts).translate(self)
        elif category[0] == "S":
            folded = f" {character} "
        elif category[0] == "L" and _UNSPACED_LETTER.match(character):
            folded = " " + parts
        else:  # Korean syllables stay whole
            folded = unicodedata.normalize("NFC", _IGNORED.sub("", parts))
        self[point] = folded
        return folded


_FOLDED = _Folded({ord(each): form for form, given in _ASCII_FORMS.items() for each in given})


def _fold_run(error: Any) -> tuple[bytes, int]:
    """The ASCII codec calls this for each run of other characters. No search finds them sooner."""
    run = error.object[error.start : error.end]
    if len(run) == 1:
        return _FOLDED[ord(run)].lower().encode(), error.end
    first, caret, rest = unicodedata.normalize("NFC", run).translate(_FOLDED).partition("^")
    folded = first + caret + rest.replace("^", "")  # a raised 12 is ^12, and not ^1^2
    return folded.lower().encode(), error.end


codecs.register_error("casi.fold", _fold_run)
