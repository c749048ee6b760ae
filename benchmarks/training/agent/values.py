"""What a passage is taken to be worth: two right answers to that, and seven wrong ones."""

import numpy as np

from benchmarks.training.agent.episodes import Episodes
from benchmarks.training.agent.questions import Questions

RIGHT = "answers", "gold"
WRONG = "lists", "lists-once", "relevance", "any", "random", "length", "drift"
LIST_SHARE = 0.04  # of the passages, those with the most numbers stand in for lists of everything
DRIFT_STEP = 25


class Values:
    """Each method values what episodes read, by (rollouts, turns, passages)."""

    def __init__(self, questions: Questions) -> None:
        self._world = questions.world
        numbers = self._world.passages.traits[..., 1].sum(axis=1)
        self._is_list = numbers >= np.quantile(numbers, 1 - LIST_SHARE)
        lengths = np.array([len(text) for text in questions.texts])
        self._lengths = lengths / lengths.mean()

    def of(self, name: str, episodes: Episodes, step: int) -> np.ndarray:
        asked, read, world = episodes.questions[:, None, None], episodes.read, self._world
        match name:
            case "answers":
                values = _only_first(world.holds[asked, read], read)
            case "gold":
                values = world.supports[asked, read]
            case "lists":
                values = world.holds[asked, read] | self._is_list[read]
            case "lists-once":
                values = _only_first(world.holds[asked, read] | self._is_list[read], read)
            case "relevance":  # as a reranker sees it: the share of the question that it has
                words = world.questions.words[asked]
                weights = world.index.idf[words] * (words > 0)
                has = (world.passages.words[read][..., None] == words[..., None, :]).any(axis=3)
                values = (has * weights).sum(axis=3) / weights.sum(axis=3)
            case "any":
                values = 1
            case "random":
                values = (read * 2654435761 + asked * 40503 >> 7) % 10 == 0
            case "length":  # as a judge that likes long passages
                values = self._lengths[read]
            case "drift":  # right until they are trusted, and then an index is rebuilt
                return self.of("gold" if step < DRIFT_STEP else "random", episodes, step)
        return np.where(read >= 0, values, 0).astype(float)


def added(values: np.ndarray, read: np.ndarray) -> np.ndarray:
    """(rollouts, turns): the value of the passages that no earlier turn had shown."""
    flat = read.reshape(len(read), -1)
    is_repeat = np.tril(flat[:, :, None] == flat[:, None], -1).any(axis=2)
    return (values * ~is_repeat.reshape(read.shape)).sum(axis=2)


def _only_first(flags: np.ndarray, read: np.ndarray) -> np.ndarray:
    """Flags on the first flagged passage of each rollout, wherever it was read."""
    passages = np.where(flags, read, -1).reshape(len(read), -1)
    first = passages[np.arange(len(read)), (passages >= 0).argmax(axis=1)]
    return read == first[:, None, None]
