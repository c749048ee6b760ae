"""A small autoregressive policy in NumPy, which writes searches by pointing at words of a menu.

A hidden layer scores each word from its vector, the place in the text, the words written so far,
and how the word relates to them. It never sees a label.
"""

from dataclasses import dataclass

import numpy as np

from benchmarks.training.grpo import Weights
from benchmarks.training.parallel.collection import Collection
from benchmarks.training.parallel.prompts import MENU, TRAITS, Prompts

SEARCHES = 5  # in a rollout
WORDS = 3  # in a search
DEPTH = 5  # documents that a search returns
HIDDEN = 32
RELATIONS = 4


@dataclass(frozen=True, eq=False)
class Token:
    """One word of every rollout, with what its gradient needs. Axes start (prompts, rollouts)."""

    written: np.ndarray
    """(..., 2, MENU): counts of the words in this search, and in the earlier ones."""
    relations: np.ndarray
    hidden: np.ndarray
    surprise: np.ndarray
    """(..., MENU): the gradient of the chosen word's log-probability by the logits."""


@dataclass(frozen=True, eq=False)
class Sample:
    found: np.ndarray
    """(prompts, rollouts, SEARCHES, DEPTH) documents, best first."""
    features: np.ndarray
    encoded: np.ndarray
    tokens: list[Token]


def initial_weights(collection: Collection, rng: np.random.Generator) -> Weights:
    shapes_and_scales = {
        "encoder": ((collection.vectors.shape[1] + 1 + TRAITS, HIDDEN), 0.5),
        "key": ((HIDDEN, HIDDEN), HIDDEN**-0.5),
        "written": ((2 * HIDDEN, HIDDEN), 0.2 * HIDDEN**-0.5),
        "position": ((SEARCHES * WORDS, HIDDEN), 0.5),
        "relations": ((RELATIONS, HIDDEN), 0.5),
        "output": ((HIDDEN,), 0.01),
    }
    return {
        name: scale * rng.standard_normal(shape, np.float32)
        for name, (shape, scale) in shapes_and_scales.items()
    }


def sample(
    weights: Weights,
    collection: Collection,
    prompts: Prompts,
    rollouts: int,
    rng: np.random.Generator,
) -> Sample:
    """Writes and runs each rollout's searches, one after another."""
    vectors, word_weights = collection.vectors[prompts.menus], collection.weights[prompts.menus]
    features = np.dstack([vectors, collection.rarity[prompts.menus], prompts.traits])
    encoded = np.tanh(features @ weights["encoder"])
    keys, cosines = (encoded @ weights["key"])[:, None], vectors @ vectors.transpose(0, 2, 1)

    shape = len(prompts), rollouts, MENU
    earlier = np.zeros(shape, np.float32)
    tokens, found = [], []
    for _ in range(SEARCHES):
        search = np.zeros(shape, np.float32)
        to_earlier = [earlier @ cosines, earlier > 0, earlier > 1]
        for _ in range(WORDS):
            written = np.stack([search, earlier], axis=2)
            relations = np.stack([3 * (search @ cosines), *to_earlier], axis=-1)
            state = _summary(written, encoded) @ weights["written"]
            hidden = _times(relations, weights["relations"])
            hidden += keys
            hidden += (state + weights["position"][len(tokens)])[:, :, None]
            np.tanh(hidden, out=hidden)
            logits = np.where(search > 0, -np.inf, _times(hidden, weights["output"]))
            chosen, probabilities = _choose(logits, rng)
            tokens.append(Token(written, relations, hidden, chosen - probabilities))
            search += chosen
        found.append(_best_documents(search @ word_weights))
        earlier = earlier + search
    return Sample(np.stack(found, axis=2), features, encoded, tokens)


def gradient(weights: Weights, sample: Sample, advantages: np.ndarray) -> Weights:
    """Of the mean of each search's log-probability times its advantage."""
    total = {name: np.zeros_like(weight) for name, weight in weights.items()}
    by_keys, by_encoded = np.zeros_like(sample.encoded), np.zeros_like(sample.encoded)
    scaled = (advantages / advantages.size).astype(np.float32)
    for position, token in enumerate(sample.tokens):
        by_logits = scaled[:, :, position // WORDS, None] * token.surprise
        total["output"] += by_logits.ravel() @ token.hidden.reshape(-1, HIDDEN)
        # The next three products sum over words or rollouts, and apply `output` afterwards.
        slopes = 1 - token.hidden**2
        by_state = (by_logits[:, :, None] @ slopes)[:, :, 0] * weights["output"]
        by_keys += np.einsum("prw,prwh->pwh", by_logits, slopes) * weights["output"]
        by_relations = _outer(token.relations * by_logits[..., None], slopes)
        total["relations"] += by_relations * weights["output"]
        total["position"][position] = by_state.sum(axis=(0, 1))
        total["written"] += _outer(_summary(token.written, sample.encoded), by_state)
        by_summary = (by_state @ weights["written"].T).reshape(len(by_state), -1, HIDDEN)
        by_encoded += token.written.reshape(len(by_state), -1, MENU).transpose(0, 2, 1) @ by_summary
    total["key"] = _outer(sample.encoded, by_keys)
    by_encoded += by_keys @ weights["key"].T
    total["encoder"] = _outer(sample.features, by_encoded * (1 - sample.encoded**2))
    return total


def _best_documents(scores: np.ndarray) -> np.ndarray:
    """The DEPTH highest along the last axis, in order. It overwrites `scores`."""
    rows, best = scores.reshape(-1, scores.shape[-1]), []
    for _ in range(DEPTH):
        best.append(rows.argmax(axis=1))
        rows[np.arange(len(rows)), best[-1]] = -np.inf
    return np.stack(best, axis=1).reshape(*scores.shape[:-1], DEPTH)


def _choose(logits: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Flags on one word drawn from each softmax, and the softmax."""
    probabilities = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    drawn = (probabilities / rng.standard_exponential(logits.shape)).argmax(axis=-1)
    return drawn[..., None] == np.arange(MENU), probabilities


def _summary(written: np.ndarray, encoded: np.ndarray) -> np.ndarray:
    """The sums of this search's encoded words and of the earlier ones, side by side."""
    return (written.reshape(len(written), -1, MENU) @ encoded).reshape(*written.shape[:2], -1)


def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`rows @ matrix` as one large product, which is several times faster than many small ones."""
    return (rows.reshape(-1, len(matrix)) @ matrix).reshape(*rows.shape[:-1], *matrix.shape[1:])


def _outer(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return inputs.reshape(-1, inputs.shape[-1]).T @ outputs.reshape(-1, outputs.shape[-1])
