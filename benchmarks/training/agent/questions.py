"""Multi-hop questions and their passages, as the arrays that episodes are played on."""

import collections
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import sparse

from benchmarks.training.files import read_lines
from casi.answers import holds_answer, is_evidence

QUESTION_WORDS, PASSAGE_WORDS = 16, 28  # the most of a text that the policy can point at
TRAITS = 8
K1, B = 1.2, 0.75  # BM25's
STOP_WORDS = re.compile(
    "a|an|the|of|in|on|at|to|for|by|with|and|or|is|was|were|are|be|been|as|from|that|which|who|whom"
    "|whose|what|when|where|how|did|does|do|has|have|had|it|its|he|she|his|her|they|their|this|also|s"
)


class Passage(msgspec.Struct):
    id: str
    title: str
    text: str


class Asked(msgspec.Struct):
    question: str
    answers: list[str]
    supporting: list[str]


class Index(NamedTuple):
    """BM25 weights, as a sparse row of passages for each word."""

    starts: np.ndarray
    passages: np.ndarray
    weights: np.ndarray
    idf: np.ndarray


class Menus(NamedTuple):
    """The first distinct words of each text, with its title's first. Word 0 is padding."""

    words: np.ndarray
    previous: np.ndarray
    """The word before each."""
    traits: np.ndarray
    """(texts, words, TRAITS). The first is whether the word is in the title."""


class World(NamedTuple):
    index: Index
    passages: Menus
    questions: Menus
    supports: np.ndarray
    """(questions, passages): the gold passages."""
    holds: np.ndarray
    """(questions, passages): those that hold an answer."""


class Questions:
    """Reads STEM.corpus.jsonl and STEM.questions.jsonl."""

    def __init__(self, stem: Path) -> None:
        passages = read_lines(Path(f"{stem}.corpus.jsonl"), Passage)
        self.asked = read_lines(Path(f"{stem}.questions.jsonl"), Asked)
        self.titles = [each.title for each in passages]
        self.texts = [f"{each.title}: {each.text}" for each in passages]

        pages = [(_words(each.title), _words(each.text)) for each in passages]
        questions = [([], _words(each.question)) for each in self.asked]
        seen = (word.lower() for title, body in pages + questions for word in title + body)
        self.vocabulary = ["", *dict.fromkeys(seen)]
        self._numbers = {word: number for number, word in enumerate(self.vocabulary)}
        self._index = self._indexed([title + title + body for title, body in pages])
        ids = np.array([each.id for each in passages])
        self.world = World(
            self._index,
            self._menus(pages, PASSAGE_WORDS),
            self._menus(questions, QUESTION_WORDS),
            np.array([np.isin(ids, each.supporting) for each in self.asked]),
            np.array([self._holding(each.answers) for each in self.asked]),
        )

    def having(self, word: int) -> np.ndarray:
        """The passages in which a word occurs."""
        return self._index.passages[self._index.starts[word] : self._index.starts[word + 1]]

    def _indexed(self, texts: list[list[str]]) -> Index:
        mean_length = np.mean([len(text) for text in texts])
        cells = [
            (count * (K1 + 1) / (count + K1 * (1 - B + B * len(text) / mean_length)), word, place)
            for place, text in enumerate(texts)
            for word, count in collections.Counter(map(self._number, text)).items()
        ]
        weights, *places = zip(*cells, strict=True)
        rows = sparse.csr_array((weights, places), (len(self.vocabulary), len(texts)), np.float32)
        counts = np.diff(rows.indptr)
        idf = np.log1p((len(texts) - counts + 0.5) / (counts + 0.5), dtype=np.float32)
        return Index(rows.indptr, rows.indices, rows.data * idf.repeat(counts), idf)

    def _menus(self, texts: list[tuple[list[str], list[str]]], size: int) -> Menus:
        table = np.zeros((len(texts), size, 2 + TRAITS), np.float32)
        for rows, (title, body) in zip(table, texts, strict=True):
            distinct = {}
            for row in itertools.chain(self._described(title, True), self._described(body, False)):
                distinct.setdefault(row[0], row)
                if len(distinct) == size:
                    break
            rows[: len(distinct)] = np.reshape(list(distinct.values()), (-1, 2 + TRAITS))
        words, previous = table[..., 0].astype(np.int32), table[..., 1].astype(np.int32)
        return Menus(words, previous, table[..., 2:].copy())

    def _described(self, text: list[str], in_title: bool):
        padded = ["", *text, ""]
        for place, word in enumerate(text):
            before, after, number = padded[place], padded[place + 2], self._number(word)
            capitals = (each[:1].isupper() for each in (word, before, after))
            rarity, is_unique = self._index.idf[number] / 3 - 2, len(self.having(number)) <= 1
            traits = in_title, word[0].isdigit(), *capitals, min(place, 40) / 20, rarity, is_unique
            yield number, self._number(before), *traits

    def _holding(self, answers: list[str]) -> np.ndarray:
        """Only the passages that have an answer's rarest word are read."""
        holds = np.zeros(len(self.texts), bool)
        for answer in filter(is_evidence, answers):
            having = (self.having(self._number(word)) for word in _words(answer))
            for passage in min(having, key=len, default=()):
                holds[passage] |= holds_answer(self.texts[passage], answer)
        return holds

    def _number(self, word: str) -> int:
        return self._numbers.get(word.lower(), 0)


def _words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text) if not STOP_WORDS.fullmatch(word.lower())]
