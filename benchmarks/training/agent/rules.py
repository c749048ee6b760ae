"""The rules under comparison: three baselines in NumPy, and casi through a real `Shaper`."""

import numpy as np

import casi
from benchmarks.training.agent.episodes import Episodes
from benchmarks.training.agent.questions import Questions
from benchmarks.training.agent.values import Values, added
from benchmarks.training.grpo import standardised
from casi.labels import labelled
from casi.tokens import Completion
from casi.trainers import Shaper

BONUS = 0.25  # the weight of the values in the reward
TAGS = "<search>", "</search>", "<open>", "</open>", "<answer>"
SEARCH, OPEN, ANSWER = 0, 2, 4

Advantages = tuple[np.ndarray, np.ndarray]


class Transcriber:
    """A tokenizer with a token for each tag, word, title and passage."""

    def __init__(self, questions: Questions) -> None:
        self._tokens = [*TAGS, *questions.vocabulary, *questions.titles, *questions.texts]
        self._words = len(TAGS)
        self._titles = self._words + len(questions.vocabulary)
        self._texts = self._titles + len(questions.titles)

    def decode(self, ids: list[int]) -> str:
        return " ".join([self._tokens[token] for token in ids])

    def turns(self, episodes: Episodes, row: int) -> list[tuple[list[int], list[int], list[int]]]:
        """For each turn, the tokens written, the passages that came back, and their tokens."""
        turns, columns = [], (episodes.queries, episodes.listed, episodes.read)
        made = (column[row, : episodes.lengths[row]].tolist() for column in columns)
        for query, listed, read in zip(*made, strict=True):
            if listed[0] < 0:
                written, found = [OPEN, self._titles + read[0], OPEN + 1], read[:1]
            else:
                written, found = [SEARCH, *(self._words + w for w in query), SEARCH + 1], listed
            first = self._titles if read[0] < 0 else self._texts
            turns.append((written, found, [first + passage for passage in found]))
        return turns


class Rules:
    """Each public method is a `training.Rule`. One object serves one run."""

    def __init__(self, questions: Questions, values: str, shaper: Shaper) -> None:
        self._name, self._shaper = values, shaper
        self._values, self._transcriber = Values(questions), Transcriber(questions)
        self._labels = [casi.HoldsAnswer([each.answers]) for each in questions.asked]

    def grpo(self, episodes: Episodes, rewards: np.ndarray, step: int) -> Advantages:
        advantages = standardised(rewards).reshape(-1, 1)
        return advantages, advantages

    def bonus(self, episodes: Episodes, rewards: np.ndarray, step: int) -> Advantages:
        """GRPO, with the value of what a rollout read added to its reward."""
        totals = self._added(episodes, step).sum(axis=1).reshape(rewards.shape)
        return self.grpo(episodes, rewards + BONUS * totals, step)

    def igpo(self, episodes: Episodes, rewards: np.ndarray, step: int) -> Advantages:
        """IGPO's rule (arXiv 2510.14967), with what a turn added in place of its information gain.

        The gains of all a group's turns are standardised together, and all of a turn's tokens get
        its own number plus the later ones and GRPO's advantage. On 2WikiMultihopQA that ended
        higher than standardising the reward among the gains, with a discount or without.
        """
        plain, _ = self.grpo(episodes, rewards, step)
        is_made = np.arange(episodes.read.shape[1]) < episodes.lengths[:, None]
        gains = np.where(is_made, self._added(episodes, step), np.nan).reshape(len(rewards), -1)
        gains -= np.nanmean(gains, axis=1, keepdims=True)
        gains /= np.nanstd(gains, axis=1, keepdims=True) + 1e-6
        returns = plain + np.nancumsum(gains.reshape(is_made.shape)[:, ::-1], axis=1)[:, ::-1]
        return returns, returns

    def tool(self, episodes: Episodes, rewards: np.ndarray, step: int) -> Advantages:
        """`Shaper.shape`, as for marked tools: only the arguments of a call are shifted."""
        plain, _ = self.grpo(episodes, rewards, step)
        values = self._values.of(self._name, episodes, step).tolist()
        rollouts, completions = [], []
        for row, advantage in enumerate(plain.ravel().tolist()):
            actions = self._actions(episodes, row, values[row])
            rollouts.append(casi.Rollout(actions, advantage))
            completions.append(Completion([each.key for each in actions], np.arange(len(actions))))
        size = rewards.shape[1]
        groups = [casi.Group(rollouts[n : n + size]) for n in range(0, len(rollouts), size)]
        shifted = plain.repeat(episodes.read.shape[1], axis=1)
        for row, result in enumerate(self._shaper.shape(groups, completions).rollouts):
            shifted[row, : episodes.lengths[row]] = result.advantages
        return shifted, plain

    def tokens(self, episodes: Episodes, rewards: np.ndarray, step: int) -> Advantages:
        """`Shaper.shape_tokens`, which shifts a whole turn, with its decision to go on."""
        plain, _ = self.grpo(episodes, rewards, step)
        ids, masks, starts = [], [], []
        for row in range(len(plain)):
            tokens, mask, firsts = [], [], []
            for written, _, shown in self._transcriber.turns(episodes, row):
                firsts.append(len(tokens))
                tokens += written + shown
                mask += [1] * len(written) + [0] * len(shown)
            ids.append([*tokens, ANSWER])
            masks.append([*mask, 1])
            starts.append(np.array(firsts))
        if self._name == "answers":
            labels = [self._labels[question] for question in episodes.questions]
            worth = {"tokenizer": self._transcriber, "labels": labels}
        else:
            scores = zip(self._added(episodes, step).tolist(), episodes.lengths, strict=True)
            worth = {"scores": [each[:length] for each, length in scores]}
        groups = np.arange(len(plain)) // rewards.shape[1]
        shaped = self._shaper.shape_tokens(ids, masks, plain.ravel(), groups=groups, **worth)
        shifted = np.tile(plain, (2, 1, episodes.read.shape[1]))
        for row, (by_token, firsts) in enumerate(zip(shaped.advantages, starts, strict=True)):
            shifted[:, row, : len(firsts)] = np.asarray(by_token)[[firsts + 1, firsts]]
        return shifted[0], shifted[1]

    def _added(self, episodes: Episodes, step: int) -> np.ndarray:
        return added(self._values.of(self._name, episodes, step), episodes.read)

    def _actions(self, episodes: Episodes, row: int, values: list) -> list[casi.Action]:
        decode, actions = self._transcriber.decode, []
        for turn, (written, found, shown) in enumerate(self._transcriber.turns(episodes, row)):
            action = casi.Action(decode(written[1:-1]), found, turn=turn)
            if self._name == "answers":
                action.texts = [decode([token]) for token in shown]
            else:
                action.values = values[turn][: len(found)]
            actions.append(action)
        if self._name == "answers":
            return labelled(actions, self._labels[episodes.questions[row]])
        return actions
