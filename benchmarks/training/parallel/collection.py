"""A BEIR folder as arrays: BM25 weights, word vectors, and the judged queries."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import bm25s
import msgspec
import numpy as np
import Stemmer

from benchmarks.training.files import read_lines

FEWEST_DOCUMENTS = 3  # that a word must occur in
LONG = 20  # distinct words
DIMENSIONS = 128


@dataclass(frozen=True, eq=False)
class Query:
    words: list[int]
    grades: np.ndarray
    """One for each document."""


@dataclass(frozen=True, eq=False)
class Collection:
    weights: np.ndarray
    """(words, documents). A document's BM25 score is the sum of these over a query's words."""
    vectors: np.ndarray
    """(words, dimensions), of unit length, from latent semantic analysis."""
    rarity: np.ndarray
    """Each word's inverse document frequency, standardised."""
    long_documents: np.ndarray
    """Those with enough words to make a prompt from."""
    queries: list[Query]
    """Those that have a relevant document and a known word."""


class _Record(msgspec.Struct):
    """A document or a query."""

    id: str | int = msgspec.field(name="_id")
    text: str
    title: str | None = None


def read_collection(folder: Path) -> Collection:
    """The weights are dense, so this suits a few thousand documents."""
    documents = read_lines(folder / "corpus.jsonl", _Record)
    queries = read_lines(folder / "queries.jsonl", _Record)
    texts = _words(documents)
    index = bm25s.BM25()
    index.index(texts, show_progress=False)
    words = np.array(sorted({word for text in texts for word in text}))
    weights = np.array([index.get_scores([word]) for word in words.tolist()], np.float32)
    common = (weights > 0).sum(axis=1) >= FEWEST_DOCUMENTS
    weights, numbers = weights[common], {word: n for n, word in enumerate(words[common].tolist())}

    grades, judged = _grades(folder, queries, documents), []
    for text, row in zip(_words(queries), grades, strict=True):
        known = [numbers[word] for word in dict.fromkeys(text) if word in numbers]
        if known and row.any():
            judged.append(Query(known, row))
    long = np.flatnonzero((weights > 0).sum(axis=0) >= LONG)
    if len(judged) < 3 or len(long) < 5:
        raise ValueError(
            f"the tasks need 3 queries that have a relevant document, and 5 documents of {LONG} "
            f"words that others share; there are {len(judged)} and {len(long)}"
        )
    rarity = -np.log((weights > 0).mean(axis=1, dtype=np.float32))
    rarity = (rarity - rarity.mean()) / rarity.std()
    return Collection(weights, _vectors(weights), rarity, long, judged)


def _vectors(weights: np.ndarray) -> np.ndarray:
    rows = weights / np.linalg.norm(weights, axis=1, keepdims=True)
    _, axes = np.linalg.eigh(rows.T @ rows)
    vectors = rows @ axes[:, ::-1][:, 1 : DIMENSIONS + 1]  # the first axis is only frequency
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _words(records: list[_Record]) -> list[list[str]]:
    texts = [unicodedata.normalize("NFC", f"{each.title or ''} {each.text}") for each in records]
    stemmer = Stemmer.Stemmer("english")
    return bm25s.tokenize(texts, stemmer=stemmer, return_ids=False, show_progress=False)


def _grades(folder: Path, queries: list[_Record], documents: list[_Record]) -> np.ndarray:
    rows = {str(query.id): n for n, query in enumerate(queries)}
    columns = {str(document.id): n for n, document in enumerate(documents)}
    grades = np.zeros((len(queries), len(documents)), np.float32)
    for path in [*folder.glob("qrels.tsv"), *sorted(folder.glob("qrels/*.tsv"))]:
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
            if line.lower().split() in ([], ["query-id", "corpus-id", "score"]):
                continue
            try:
                query, document, text = map(str.strip, line.split("\t"))
                grade = float(text)
            except ValueError:
                raise ValueError(
                    f"{path.name}, line {number}: expected a query's id, a document's id and a "
                    f"grade, separated by tabs, not {line!r:.80}"
                ) from None
            if query in rows and document in columns:
                grades[rows[query], columns[document]] = max(grade, 0)
    return grades
