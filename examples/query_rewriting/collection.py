"""A BEIR folder, indexed with BM25, as tasks for a policy that rewrites queries."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import bm25s
import msgspec
import numpy as np
import Stemmer

DEPTH = 20  # documents that one rewrite retrieves
FEEDBACK_DOCUMENTS = 5
FEEDBACK_WORDS = 12


@dataclass(frozen=True, eq=False)
class Task:
    """A query, and the words that its rewrites may use: its own, and some from its top hits."""

    id: str
    words: list[str]
    features: np.ndarray
    """(words, features). The policy sees nothing else. They do not depend on the labels."""
    in_query: np.ndarray
    documents: np.ndarray
    """The index of each document that holds any of the words."""
    word_scores: np.ndarray
    """(words, documents). BM25 is a sum over a query's words, so these score every rewrite."""
    grades: np.ndarray

    def search(self, rewrites):
        """For each row of flags on the words: keys, BM25 scores and grades, best first."""
        scores = rewrites @ self.word_scores
        depth = min(DEPTH, len(self.documents))
        best = np.argpartition(-scores, depth - 1)[:, :depth]
        hits = []
        for row, places in zip(scores, best, strict=True):
            places = places[np.argsort(-row[places], kind="stable")]
            places = places[row[places] > 0]
            hits.append((self.documents[places], row[places], self.grades[places]))
        return hits


class _Record(msgspec.Struct):
    """A document or a query."""

    id: str | int = msgspec.field(name="_id")
    text: str
    title: str | None = None


class Collection:
    def __init__(self, folder):
        self.folder = Path(folder)
        corpus = _records(self.folder / "corpus.jsonl")
        self._ids = np.array([str(document.id) for document in corpus])
        self._texts = _words(f"{each.title or ''} {each.text}" for each in corpus)
        self.index = bm25s.BM25()
        self.index.index(self._texts, show_progress=False)

    def tasks(self, most):
        """Up to `most` of the queries that have a relevant document, in a fixed random order."""
        qrels = self._qrels()
        queries = _records(self.folder / "queries.jsonl")
        queries = [q for q in queries if any(grade > 0 for grade in qrels[str(q.id)].values())]
        queries = [queries[i] for i in np.random.default_rng(0).permutation(len(queries))[:most]]
        tasks = []
        for query, words in zip(queries, _words(q.text for q in queries), strict=True):
            if known := [word for word in dict.fromkeys(words) if word in self.index.vocab_dict]:
                tasks.append(self._task(str(query.id), known, qrels[str(query.id)]))
        return tasks

    def _qrels(self):
        qrels = defaultdict(dict)
        for path in [*self.folder.glob("qrels.tsv"), *sorted(self.folder.glob("qrels/*.tsv"))]:
            for query, document, grade in _judgments(path):
                qrels[query][document] = grade
        return qrels

    def _task(self, label, own, grades):
        top = np.argsort(-self.index.get_scores(own), kind="stable")[:FEEDBACK_DOCUMENTS]
        others = sorted({word for document in top for word in self._texts[document]} - set(own))
        others.sort(key=lambda word: -self.index.get_scores([word])[top].sum())
        words = own + others[:FEEDBACK_WORDS]
        scores = np.array([self.index.get_scores([word]) for word in words], float)
        in_query = np.arange(len(words)) < len(own)
        documents = np.flatnonzero(scores.any(axis=0))
        return Task(
            label,
            words,
            _features(scores, top, in_query),
            in_query,
            documents,
            scores[:, documents].astype(np.float32),
            np.array([grades.get(key, 0.0) for key in self._ids[documents].tolist()]),
        )


def _features(scores, top, in_query):
    """Standardised within the query, with separate columns for its own words and for added ones."""
    found = scores > 0
    columns = np.column_stack(
        [
            -np.log(found.mean(axis=1)),  # rarity
            scores[:, top].mean(axis=1),  # weight in the top hits
            found[:, top].mean(axis=1),  # how many of them hold it
            scores[:, top[0]],  # weight in the best hit
            scores.sum(axis=1) / found.sum(axis=1),  # mean weight where it occurs
        ]
    )
    columns = (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-9)
    columns = np.column_stack([np.ones(len(columns)), columns])
    return np.hstack([columns * in_query[:, None], columns * ~in_query[:, None]])


def _words(texts):
    stemmer = Stemmer.Stemmer("english")
    composed = [unicodedata.normalize("NFC", text) for text in texts]
    return bm25s.tokenize(composed, stemmer=stemmer, return_ids=False, show_progress=False)


def _judgments(path):
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if line.lower().split() in ([], ["query-id", "corpus-id", "score"]):
            continue
        try:
            query, document, grade = map(str.strip, line.split("\t"))
            yield query, document, int(grade)
        except ValueError:
            raise ValueError(
                f"{path.name}, line {number}: expected a query's id, a document's id and a whole "
                f"grade, separated by tabs, not {line!r:.80}"
            ) from None


def _records(path):
    records = []
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    records.append(msgspec.json.decode(line, type=_Record))
            except msgspec.DecodeError as error:
                raise ValueError(f"{path.name}, line {number}: {error}") from None
    if not records:
        raise ValueError(f"{path.name} is empty")
    return records
