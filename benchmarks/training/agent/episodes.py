"""The agent and its tools, compiled by Numba because a benchmark plays millions of episodes.

The policy has about 700 weights and knows no word by name. Each turn it decides whether to go on,
and then points at three words of the question or of what it has been shown. BM25 returns three
passages. Where a search shows only titles, a turn may point at a title instead, to open that page.
"""

from typing import NamedTuple

import numba
import numpy as np

from benchmarks.training.agent.questions import PASSAGE_WORDS, QUESTION_WORDS, TRAITS, World
from benchmarks.training.grpo import Weights

WORDS, HITS = 3, 3  # in a query, and in its results
OPEN = WORDS  # the output that picks a page, after those for the query's words
HIDDEN, CUES = 24, 4
NOTHING, ANSWER, EVERYTHING = range(3)  # how much of the evidence has been read

# A word's features, after its traits: where it was shown, and then what has happened since.
BIAS, IN_QUESTION, TOP_HIT, RANK, TITLE_ASKED, TITLE_SEARCHED, OVERLAP = range(TRAITS, TRAITS + 7)
ASKED, SEARCHED, TITLED, AFTER_ASKED, NEWEST, FIRST_TURN, ELAPSED = range(OVERLAP + 1, OVERLAP + 8)
FEATURES = ELAPSED + 1
SIZE = (FEATURES + WORDS + 1) * HIDDEN + FEATURES + 2 * WORDS

compiled = numba.njit(cache=True, fastmath=True, error_model="numpy")


class Episodes(NamedTuple):
    """Axes start (rollouts, turns). Words and passages are -1 where there is none."""

    questions: np.ndarray
    queries: np.ndarray
    listed: np.ndarray
    """The passages that a turn's search returned."""
    read: np.ndarray
    """Those whose text the turn showed."""
    lengths: np.ndarray
    """By rollout: its turns."""
    evidence: np.ndarray
    """By rollout: NOTHING, ANSWER or EVERYTHING."""
    by_pointer: np.ndarray
    """The gradient of the log-probability of the turn's arguments."""
    by_decider: np.ndarray
    """The same for its decisions, which are to go on or stop, and to open or search."""


class _Network(NamedTuple):
    hidden: np.ndarray
    outputs: np.ndarray
    direct: np.ndarray
    near: np.ndarray
    """For a word that follows the one just written, and for one of the same text."""


class _Context(NamedTuple):
    """What a rollout has been shown, with a row for each word."""

    words: np.ndarray
    previous: np.ndarray
    sources: np.ndarray
    features: np.ndarray
    marks: np.ndarray
    """(vocabulary, 3): whether a word was asked, searched for, or in a title."""


def initial_weights(rng: np.random.Generator) -> Weights:
    pointer = np.zeros(SIZE, np.float32)
    network = _network(pointer)
    network.hidden[:] = 0.4 * rng.standard_normal(network.hidden.shape)
    network.hidden[BIAS] = 0
    network.outputs[:] = 0.01 * rng.standard_normal(network.outputs.shape)
    decider = np.zeros((2, CUES), np.float32)
    decider[0, 0] = 1.5  # at first it goes on four times in five
    return {"pointer": pointer, "decider": decider}


def play(
    world: World,
    weights: Weights,
    questions: np.ndarray,
    turns: int,
    titles_only: bool,
    rng: np.random.Generator,
) -> Episodes:
    """One rollout for each of `questions`."""
    shape = len(questions), turns
    episodes = Episodes(
        questions,
        *(np.full((*shape, size), -1) for size in (WORDS, HITS, HITS)),
        *np.zeros((2, len(questions)), int),
        np.zeros((*shape, SIZE), np.float32),
        np.zeros((*shape, 2, CUES), np.float32),
    )
    rows = QUESTION_WORDS + turns * HITS * PASSAGE_WORDS
    context = _Context(
        *np.zeros((3, rows), np.int32),
        np.zeros((rows, FEATURES), np.float32),
        np.zeros((len(world.index.idf), 3), bool),
    )
    _play(world, weights["pointer"], weights["decider"], titles_only, episodes, context, rng)
    return episodes


@compiled
def _play(world, pointer, decider, titles_only, episodes, context, rng):
    network, turns = _network(pointer), episodes.read.shape[1]
    scores = np.zeros(world.supports.shape[1], np.float32)
    for row, question in enumerate(episodes.questions):
        size = newest = _ask(world.questions, question, context)
        is_listed, is_read = np.zeros((2, len(scores)), np.bool_)
        missing, evidence = world.supports[question].sum(), NOTHING
        for turn in range(turns):
            by_decider, read = episodes.by_decider[row, turn], episodes.read[row, turn]
            if turn and not _goes_on(decider[0], by_decider[0], turn / turns, evidence, rng):
                break
            _update(context, size, newest, turn / turns)
            gradient, newest = _network(episodes.by_pointer[row, turn]), size
            closed = _closed_titles(context, size if titles_only else 0, is_read)
            if closed.any() and _opens(decider[1], by_decider[1], context, closed, rng):
                [title] = _point(network, gradient, context, closed, OPEN, 1, rng)
                read[0] = context.sources[title]
                rank = round(context.features[title, RANK] * HITS)
                size = _show(world, read[0], rank, False, context, size)
            else:
                chosen = _point(network, gradient, context, np.ones(size, np.bool_), 0, WORDS, rng)
                query, hits = episodes.queries[row, turn], episodes.listed[row, turn]
                for place in range(WORDS):
                    query[place] = context.words[chosen[place]]
                    context.marks[query[place], 1] = True
                _search(world.index, query, scores, hits)
                for rank, hit in enumerate(hits):
                    if not is_listed[hit]:
                        size = _show(world, hit, rank, titles_only, context, size)
                    is_listed[hit], read[rank] = True, -1 if titles_only else hit
            for passage in read:
                if passage >= 0 and not is_read[passage]:
                    is_read[passage] = True
                    if world.supports[question, passage]:
                        missing -= 1
                        holds = ANSWER if world.holds[question, passage] else NOTHING
                        evidence = max(evidence, holds) if missing else EVERYTHING
            episodes.lengths[row], episodes.evidence[row] = turn + 1, evidence
        for word in context.words[:size]:
            context.marks[word] = False


@compiled
def _network(flat):
    outputs = FEATURES * HIDDEN
    direct = outputs + (WORDS + 1) * HIDDEN
    return _Network(
        flat[:outputs].reshape(FEATURES, HIDDEN),
        flat[outputs:direct].reshape(WORDS + 1, HIDDEN),
        flat[direct : direct + FEATURES],
        flat[direct + FEATURES :].reshape(WORDS, 2),
    )


@compiled
def _append(menus, text, source, title_only, context, size):
    """Adds a text's words to the context, and returns its new size."""
    for place, word in enumerate(menus.words[text]):
        if not word or (title_only and not menus.traits[text, place, 0]):
            break
        context.words[size], context.previous[size] = word, menus.previous[text, place]
        context.sources[size] = source
        for feature in range(FEATURES):
            trait = menus.traits[text, place, feature] if feature < TRAITS else feature == BIAS
            context.features[size, feature] = trait
        size += 1
    return size


@compiled
def _ask(menus, question, context):
    size = _append(menus, question, -1, False, context, 0)
    for row in range(size):
        context.features[row, IN_QUESTION] = context.marks[context.words[row], 0] = True
    return size


@compiled
def _show(world, passage, rank, title_only, context, start):
    end = _append(world.passages, passage, passage, title_only, context, start)
    title, title_asked, title_searched, overlap = 1e-6, 0.0, 0.0, 0.0
    for row in range(start, end):
        word = context.words[row]
        idf, marks = world.index.idf[word], context.marks[word]
        overlap += idf * marks[0]
        if context.features[row, 0]:
            title, marks[2] = title + idf, True
            title_asked += idf * marks[0]
            title_searched += idf * marks[1]
    for features in context.features[start:end]:
        features[TOP_HIT], features[RANK], features[OVERLAP] = rank == 0, rank / HITS, overlap / 15
        features[TITLE_ASKED] = 2 * title_asked / title
        features[TITLE_SEARCHED] = 2 * title_searched / title
    return end


@compiled
def _update(context, size, newest, elapsed):
    features, marks = context.features, context.marks
    for row in range(size):
        for mark in range(3):
            features[row, ASKED + mark] = marks[context.words[row], mark]
        features[row, AFTER_ASKED] = marks[context.previous[row], 0]
        features[row, NEWEST] = row >= newest
        features[row, FIRST_TURN], features[row, ELAPSED] = elapsed == 0, elapsed


@compiled
def _closed_titles(context, size, is_read):
    """Flags on the words of the titles whose pages have not been opened."""
    closed = np.zeros(size, np.bool_)
    for row in range(size):
        closed[row] = context.sources[row] >= 0 and not is_read[context.sources[row]]
    return closed


@compiled
def _goes_on(weights, gradient, elapsed, evidence, rng):
    """It has only noisy hunches of whether it has read enough."""
    has_all = (evidence == EVERYTHING) - 0.5 + 0.5 * rng.standard_normal()
    has_answer = (evidence >= ANSWER) - 0.5 + 0.5 * rng.standard_normal()
    return _decide(weights, gradient, (1.0, elapsed, has_all, has_answer), rng)


@compiled
def _opens(weights, gradient, context, closed, rng):
    is_new, asked, searched = 0.0, 0.0, 0.0
    for row, features in enumerate(context.features[: len(closed)]):
        if closed[row]:
            is_new = max(is_new, features[NEWEST])
            asked = max(asked, features[TITLE_ASKED])
            searched = max(searched, features[TITLE_SEARCHED])
    return _decide(weights, gradient, (1.0, 2 * is_new - 1, asked - 1, searched - 1), rng)


@compiled
def _decide(weights, gradient, cues, rng):
    logit = 0.0
    for cue in range(CUES):
        logit += weights[cue] * cues[cue]
    chance = 1 / (1 + np.exp(-logit))
    yes = rng.random() < chance
    for cue in range(CUES):
        gradient[cue] = (yes - chance) * cues[cue]
    return yes


@compiled
def _point(network, gradient, context, allowed, first_output, count, rng):
    """Draws the rows of `count` different words, and adds their log-probability's gradient."""
    size, features = len(allowed), context.features[: len(allowed)]
    hidden = features @ network.hidden
    flat = hidden.reshape(-1)
    for unit in range(len(flat)):  # shaped like tanh, and several times as fast
        flat[unit] /= np.sqrt(np.float32(1) + flat[unit] * flat[unit])
    logits, direct = network.outputs @ hidden.T, features @ network.direct

    chosen, near = np.zeros(count, np.int64), np.zeros((2, size), np.float32)
    surprises = np.zeros((WORDS + 1, size), np.float32)
    for place in range(count):
        scores, surprise = logits[first_output + place], surprises[first_output + place]
        follows, shares_text = network.near[place]
        for row in range(size):
            score = scores[row] + direct[row] + follows * near[0, row] + shares_text * near[1, row]
            scores[row] = score if allowed[row] else np.float32(-1e9)
        chosen[place] = _draw(scores, surprise, rng)
        word, source = context.words[chosen[place]], context.sources[chosen[place]]
        for kind in range(2):
            gradient.near[place, kind] += surprise @ near[kind]
        for row in range(size):
            allowed[row] &= context.words[row] != word
            near[0, row] = 3 * (context.previous[row] == word)
            near[1, row] = 3 * (context.sources[row] == source)
    _backpropagate(network, gradient, features, hidden, surprises)
    return chosen


@compiled
def _draw(logits, surprise, rng):
    """Samples from a softmax, and fills `surprise` with the log-probability's gradient."""
    top, total = logits.max(), np.float32(0)
    for row, logit in enumerate(logits):
        if logit > top - 12:  # most words are too unlikely to be worth an exponential
            surprise[row] = np.exp(logit - top)
            total += surprise[row]
    left, chosen = rng.random() * total, 0
    for row, weight in enumerate(surprise):
        if weight and left >= 0:
            chosen, left = row, left - weight
        surprise[row] = -weight / total
    surprise[chosen] += 1
    return chosen


@compiled
def _backpropagate(network, gradient, features, hidden, surprises):
    rows, count = np.empty(len(features), np.int64), 0
    for row in range(len(features)):
        size = 0.0
        for output in range(WORDS + 1):
            size += abs(surprises[output, row])
        rows[count] = row
        count += size > 1e-3
    inputs, units = np.empty((count, FEATURES), np.float32), np.empty((count, HIDDEN), np.float32)
    by_logits = np.empty((count, WORDS + 1), np.float32)
    for place, row in enumerate(rows[:count]):
        total = np.float32(0)
        for output in range(WORDS + 1):
            by_logits[place, output] = surprises[output, row]
            total += surprises[output, row]
        for feature in range(FEATURES):
            inputs[place, feature] = features[row, feature]
            gradient.direct[feature] += total * features[row, feature]
        for unit in range(HIDDEN):
            units[place, unit] = hidden[row, unit]
    if count:
        np.dot(by_logits.T, units, gradient.outputs)
        by_units = by_logits @ network.outputs
        flat, activations = by_units.reshape(-1), units.reshape(-1)
        for unit in range(len(flat)):
            slack = max(np.float32(1) - activations[unit] * activations[unit], np.float32(0))
            flat[unit] *= slack * np.sqrt(slack)
        np.dot(inputs.T, by_units, gradient.hidden)


@compiled
def _search(index, query, scores, hits):
    """Fills `hits` with the best passages. `scores` is all zeros, before and after."""
    for word in query:
        for cell in range(index.starts[word], index.starts[word + 1]):
            scores[index.passages[cell]] += index.weights[cell]
    best = np.zeros(HITS, np.float32)
    for rank in range(HITS):
        hits[rank] = len(scores) - 1 - rank
    for word in query:
        for passage in index.passages[index.starts[word] : index.starts[word + 1]]:
            score, scores[passage], rank = scores[passage], 0, HITS - 1
            if score > best[rank]:
                while rank and best[rank - 1] < score:
                    best[rank], hits[rank] = best[rank - 1], hits[rank - 1]
                    rank -= 1
                best[rank], hits[rank] = score, passage
