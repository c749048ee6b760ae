"""A table of candidates, held compactly: numbers as arrays, and each distinct label once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from casi.errors import InvalidInputError
from casi.files.columns import NUMBERS

Batch = Mapping[str, Any]
"""Some rows, as an Arrow array for each column's name."""

_PENDING_BYTES = 2**25
_MOST_BAD_CELLS = 1000
_NO_NUMBER = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"]
_TEXT = pa.large_string()


@dataclass(frozen=True)
class Labels:
    """Row i has the label `distinct[codes[i]]`. An empty cell is an empty label.

    A table's keys are mostly different, so numbering them would cost more than it saves. Their
    `distinct` has repeats, which `take` removes.
    """

    codes: NDArray[np.int32]
    distinct: pa.Array

    def take(self, rows: NDArray[np.intp]) -> Labels:
        encoded = self.distinct.take(self.codes[rows]).dictionary_encode()
        return Labels(encoded.indices.to_numpy(), encoded.dictionary)

    def sorted(self, *, naturally: bool) -> Labels:
        """With codes that rise with the labels. Naturally, "q9" comes before "q10"."""
        keys = {"label": self.distinct}
        if naturally:
            padded = pc.replace_substring_regex(self.distinct, r"(\d+)", "0" * 20 + r"\1")
            keys = {"padded": pc.replace_substring_regex(padded, r"0*(\d{20})", r"\1"), **keys}
        order = pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys]).to_numpy()
        return Labels(order.argsort().astype(np.int32)[self.codes], self.distinct.take(order))

    def blank(self) -> NDArray[np.bool_]:
        is_empty: NDArray[np.bool_] = pc.binary_length(self.distinct).to_numpy() == 0
        return is_empty[self.codes]

    def objects(self) -> NDArray[np.object_]:
        """Rows with equal labels share one Python object."""
        distinct: NDArray[np.object_] = self.distinct.to_numpy(zero_copy_only=False)
        return distinct[self.codes]


@dataclass(frozen=True)
class Table:
    labels: dict[str, Labels]
    """By field."""
    context: dict[str, Labels]
    """By column."""
    numbers: dict[str, NDArray[np.floating[Any]]]
    """By field, with NaN for an empty cell."""
    bad_cells: dict[int, str]
    """By row: what is wrong with a cell that should hold a number."""
    columns: Mapping[str, list[str]]
    first_row: int
    """What the user calls the row that we call 0."""

    @classmethod
    def read(
        cls, batches: Iterable[Batch], columns: Mapping[str, list[str]], first_row: int = 0
    ) -> Table:
        labels = {field: _Encoder() for field in columns.keys() - {*NUMBERS, "context", "key"}}
        keys = [pa.array([], _TEXT)]
        context = {name: _Encoder() for name in columns.get("context", ())}
        numbers: dict[str, list[Any]] = {field: [] for field in columns if field in NUMBERS}
        bad_cells: dict[int, str] = {}
        count = 0
        for batch in batches:
            keys.append(_label(batch, columns["key"], "key"))
            for field, encoder in labels.items():
                encoder.add(_label(batch, columns[field], field))
            for name, encoder in context.items():
                encoder.add(_label(batch, [name], "context"))
            for field, parts in numbers.items():
                part, bad = _numbers(batch, columns[field][0])
                parts.append(part)
                bad_cells |= {count + row: problem for row, problem in bad.items()}
            if len(bad_cells) > _MOST_BAD_CELLS:
                row = min(bad_cells)
                raise InvalidInputError(
                    f"over {_MOST_BAD_CELLS:,} rows cannot be read, the first being row "
                    f"{first_row + row}: {bad_cells[row]}"
                )
            count += len(keys[-1])
        finished = {field: encoder.finish() for field, encoder in labels.items()}
        for field in {"group", "rollout"} - finished.keys():
            finished[field] = Labels(np.zeros(count, np.int32), pa.array([""], _TEXT))
        finished["key"] = Labels(
            np.arange(count, dtype=np.int32), _without_point_zero(pa.concat_arrays(keys))
        )
        del keys
        pa.default_memory_pool().release_unused()
        return cls(
            finished,
            {name: encoder.finish() for name, encoder in context.items()},
            {field: np.concatenate(numbers.pop(field) or [[]]) for field in list(numbers)},
            bad_cells,
            columns,
            first_row,
        )


class _Encoder:
    """Numbers the labels as they come, so that a text on a million rows is held once."""

    def __init__(self) -> None:
        self._codes = [np.empty(0, np.int32)]
        self._distinct = pa.array([], _TEXT)
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0

    def add(self, labels: pa.Array) -> None:
        self._pending.append(labels)
        self._pending_bytes += labels.nbytes
        if self._pending_bytes > max(_PENDING_BYTES, self._distinct.nbytes):
            self._encode()

    def finish(self) -> Labels:
        self._encode()
        codes, self._codes = np.concatenate(self._codes), []
        return Labels(codes, self._distinct)

    def _encode(self) -> None:
        """Arrow numbers labels as it meets them, so those that lead keep their codes."""
        if not self._pending_bytes:
            return
        chunks = pa.chunked_array([self._distinct.cast(self._pending[0].type), *self._pending])
        for chunk in chunks.dictionary_encode()[len(self._distinct) :].chunks:
            self._codes.append(chunk.indices.to_numpy().copy())
            self._distinct = chunk.dictionary
        self._pending, self._pending_bytes = [], 0
        pa.default_memory_pool().release_unused()


def _label(batch: Batch, names: list[str], field: str) -> pa.Array:
    """Several columns make one label, with "/" between their cells."""
    if field == "payload":
        cells = _decoded(batch[names[0]])
        is_bytes = "binary" in str(cells.type)
        return (
            (cells if is_bytes else _text(cells, names[0])).cast(pa.large_binary()).fill_null(b"")
        )
    parts = [_text(_decoded(batch[name]), name).fill_null("") for name in names]
    if field not in ("text", "query", "context"):
        parts = [pc.ascii_trim_whitespace(part) for part in parts]
    if len(parts) == 1:
        return parts[0]
    joined = pc.binary_join_element_wise(*parts, pa.scalar("/", _TEXT))
    return pc.if_else(pc.equal(joined, "/" * (len(parts) - 1)), "", joined)


def _text(cells: pa.Array, name: str) -> pa.Array:
    try:
        if pa.types.is_floating(cells.type):  # as pandas holds integers that have gaps
            cells = pc.if_else(pc.is_nan(cells), None, cells)
            if pc.all(pc.equal(cells, pc.floor(cells))).as_py():
                if pc.max(pc.abs(cells)).as_py() >= 2.0 ** (
                    53 if cells.type.bit_width > 32 else 24
                ):
                    raise ValueError("such large ids lose digits as floats; store them as text")
                cells = cells.cast(pa.int64())
        elif isinstance(cells.type, pa.BaseExtensionType):  # a UUID, for one
            return pa.array([None if c is None else str(c) for c in cells.to_pylist()], _TEXT)
        return cells.cast(_TEXT)
    except (ValueError, NotImplementedError) as error:
        raise _unreadable(cells, name, error) from None


def _without_point_zero(keys: pa.Array) -> pa.Array:
    """pandas writes the key 7 as 7.0 once an empty action has left a gap in the column."""
    if pc.all(pc.or_(pc.ends_with(keys, ".0"), pc.equal(keys, ""))).as_py():
        return pc.replace_substring_regex(keys, r"^(-?\d{1,15})\.0$", r"\1")
    return keys


def _numbers(batch: Batch, name: str) -> tuple[NDArray[np.floating[Any]], dict[int, str]]:
    """Narrow floats stay narrow, since their precision decides what counts as rounding."""
    cells = _decoded(batch[name])
    try:
        if not pa.types.is_floating(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        return _parse_numbers(cells.cast(_TEXT), name)
    except NotImplementedError as error:
        raise _unreadable(cells, name, error) from None
    return cells.to_numpy(zero_copy_only=False).copy(), {}


def _parse_numbers(cells: pa.Array, name: str) -> tuple[NDArray[np.float64], dict[int, str]]:
    words = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    for word, number in (("true", "1"), ("false", "0")):
        words = pc.if_else(pc.equal(words, word), number, words)
    valid = pc.match_substring_regex(words, r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)$")
    bad = pc.and_not(pc.invert(valid), pc.is_in(words, pa.array(_NO_NUMBER, _TEXT)))
    problems = {
        row: f"{cells[row].as_py()!r:.80} in column {name!r:.80} is not a number"
        for row in pc.indices_nonzero(bad)[: _MOST_BAD_CELLS + 1].to_pylist()
    }
    numbers = pc.if_else(valid, words, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), problems


def _decoded(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _unreadable(cells: pa.Array, name: str, error: Exception) -> InvalidInputError:
    cause = "a table has one row for each candidate" if pa.types.is_nested(cells.type) else error
    return InvalidInputError(f"column {name!r:.80} holds {cells.type}: {cause}")
