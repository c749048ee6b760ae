"""The two kinds of prompt. Each is a menu of words, from which a policy writes its searches."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from benchmarks.training.parallel.collection import Collection, Query

MENU = 20
WORDS_A_DOCUMENT = 4
MOST_QUERY_WORDS = 12
FEEDBACK_DOCUMENTS = 5
TRAITS = 4
HELD_OUT_SHARE = 1 / 3  # of the real queries


@dataclass(frozen=True, eq=False)
class Prompts:
    """The first axis of each array is the prompt."""

    menus: np.ndarray
    """(prompts, MENU) words."""
    traits: np.ndarray
    """(prompts, MENU, TRAITS): how each word relates to a real query. Zero if there is none."""
    grades: np.ndarray
    """(prompts, documents)."""

    def __len__(self) -> int:
        return len(self.menus)

    def take(self, rows: np.ndarray) -> "Prompts":
        return Prompts(*(getattr(self, field.name)[rows] for field in dataclasses.fields(self)))


class Split:
    """The words of five documents, mixed. Each search should go after a different one.

    There is no end of these prompts, so none is met twice.
    """

    def __init__(self, collection: Collection) -> None:
        weights = collection.weights.T
        lengths = (weights > 0).sum(axis=1)
        self._eligible = collection.long_documents
        self._words = np.argsort(-weights, axis=1, kind="stable")[:, : lengths.max()]
        self._chances = np.take_along_axis(weights, self._words, axis=1) ** 2

    def training(self, count: int, seed: int, rng: np.random.Generator) -> Prompts:
        each = MENU // WORDS_A_DOCUMENT
        documents = np.array([rng.choice(self._eligible, each, False) for _ in range(count)])
        chances = self._chances[documents]
        places = np.argsort(-chances / rng.exponential(size=chances.shape))[..., :WORDS_A_DOCUMENT]
        words = np.take_along_axis(self._words[documents], places, axis=-1).reshape(count, -1)
        grades = np.zeros((count, len(self._words)), np.float32)
        np.put_along_axis(grades, documents, 1, axis=1)
        traits = np.zeros((count, MENU, TRAITS), np.float32)
        return Prompts(rng.permuted(words, axis=1), traits, grades)

    held_out = training


class Real:
    """The collection's own queries, with words from their top hits. A seed holds out a third."""

    def __init__(self, collection: Collection) -> None:
        menus, traits = zip(*(_menu(each, collection) for each in collection.queries), strict=True)
        grades = np.array([query.grades for query in collection.queries])
        self._prompts = Prompts(np.array(menus), np.array(traits, np.float32), grades)

    def training(self, count: int, seed: int, rng: np.random.Generator) -> Prompts:
        return self._prompts.take(rng.choice(self._parts(seed)[1], count))

    def held_out(self, count: int, seed: int, rng: np.random.Generator) -> Prompts:
        return self._prompts.take(np.resize(self._parts(seed)[0], count))

    def _parts(self, seed: int) -> list[np.ndarray]:
        order = np.random.default_rng(seed).permutation(len(self._prompts))
        return np.split(order, [round(len(order) * HELD_OUT_SHARE)])


Source = Split | Real


def _menu(query: Query, collection: Collection) -> tuple[list[int], np.ndarray]:
    """The query's first words, then the heaviest of its top hits; and their traits."""
    weights, own = collection.weights, query.words[:MOST_QUERY_WORDS]
    hits = np.argsort(-weights[query.words].sum(axis=0), kind="stable")[:FEEDBACK_DOCUMENTS]
    feedback = np.argsort(-weights[:, hits].sum(axis=1), kind="stable")[:MENU].tolist()
    menu = list(dict.fromkeys(own + feedback))[:MENU]
    in_hits, vectors = weights[np.ix_(menu, hits)], collection.vectors
    traits = np.column_stack(
        [
            np.arange(MENU) < len(own),
            in_hits.mean(axis=1),
            (in_hits > 0).mean(axis=1),
            vectors[menu] @ vectors[query.words].mean(axis=0),
        ]
    )
    return menu, (traits - traits.mean(axis=0)) / (traits.std(axis=0) + 1e-6)
