"""Groups from TREC runs and qrels: a group for each topic, an action for each run."""

from __future__ import annotations

import heapq
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from casi import limits
from casi.errors import InvalidInputError
from casi.files.entry import Entry
from casi.files.opening import FilePath, file_name
from casi.files.runs import Floats, Qrels, Run, read_qrels, read_run
from casi.groups import Action, Group, Rollout
from casi.options import Options


@dataclass(frozen=True)
class Collection:
    """Runs, by label, and the grades of documents, by topic."""

    runs: list[tuple[str, Run]]
    grades: Qrels
    topics: list[str]
    """Those that some run has."""

    @classmethod
    def read(cls, runs: Sequence[FilePath], qrels: FilePath) -> Collection:
        grades = read_qrels(qrels)
        read = [read_run(path) for path in runs]
        for path, run in zip(runs, read, strict=True):
            if run.keys().isdisjoint(grades):
                raise InvalidInputError(
                    f"{file_name(path)} has no topic in common with {file_name(qrels)}: "
                    f"their topics begin with {min(run)!r:.80} and {min(grades)!r:.80}"
                )
        if not any(_has_judged_documents(run, grades) for run in read):
            topic = min(read[0].keys() & grades.keys())
            found, judged = read[0][topic][0][:3], list(grades[topic])[:3]
            raise InvalidInputError(
                f"the runs have no document in common with {file_name(qrels)}, so their ids are "
                f"probably written differently: for topic {topic!r:.80}, {file_name(runs[0])} has "
                f"{found!r:.200} and the qrels have {judged!r:.200}"
            )
        labels = [os.path.basename(path).removesuffix(".gz") for path in runs]
        if len(set(labels)) < len(labels):
            labels = [file_name(path) for path in runs]
        return cls(list(zip(labels, read, strict=True)), grades, sorted(set().union(*read)))

    def entries(self, options: Options) -> Iterator[Entry]:
        """One rollout for each topic. The query is the topic's id, which is all that we know."""
        # Elsewhere scores are compared across runs, and must stay as they are.
        keeps_order = len(self.runs) == 1 or options.fusion == "rrf"
        for count, topic in enumerate(self.topics, 1):
            grades, actions = self.grades.get(topic, {}), []
            for label, run in self.runs:
                keys, scores = run.get(topic, ([], np.empty(0)))
                if keeps_order:
                    keys, scores = _rank_as_trec_eval(keys, scores)
                actions.append(Action(label, keys, scores, [grades.get(key, 0) for key in keys]))
            group = Group([Rollout(actions, 0.0)], id=topic, query=topic, options=options)
            yield Entry(group, topic, f"topic {topic!r:.80}", count)

    def ideal(self, topic: Group) -> Group:
        """A judged topic with one action, which ranks its documents by grade."""
        grades = self.grades[topic.id]
        keys = heapq.nlargest(limits.MAX_CANDIDATES, grades, key=grades.__getitem__)
        best = [grades[key] for key in keys]
        return Group([Rollout([Action("ideal", keys, best, best)])], options=topic.options)

    def gaps(self) -> Iterator[str]:
        """Where the files' topics differ, in words."""
        for label, run in self.runs:
            if missing := len(self.topics) - len(run):
                yield f"Topics missing from {label}, whose action is empty there: {missing:,}."
            if not _has_judged_documents(run, self.grades):
                yield f"No document of {label} is in the qrels: are its ids written differently?"
        if unjudged := len(set(self.topics) - self.grades.keys()):
            yield f"Topics missing from the qrels, kept with a value of 0: {unjudged:,}."
        if unanswered := len(self.grades.keys() - self.topics):
            yield f"Topics of the qrels that are in no run, left out: {unanswered:,}."


def _has_judged_documents(run: Run, grades: Qrels) -> bool:
    return any(not grades.get(topic, {}).keys().isdisjoint(run[topic][0]) for topic in run)


def _rank_as_trec_eval(keys: list[str], scores: Floats) -> tuple[list[str], Floats]:
    """By score in single precision, then by id, both highest first, as trec_eval 9 does.

    A pool breaks ties the other way, so each tied score is put just below the one before it.
    """
    with np.errstate(over="ignore"):
        rounded = scores.astype(np.float32)
    order = sorted(
        range(len(keys)),
        key=list(zip(rounded.tolist(), keys, strict=True)).__getitem__,
        reverse=True,
    )
    scores, rounded = scores[order], rounded[order]
    for i in np.flatnonzero(rounded[1:] == rounded[:-1]):
        scores[i + 1] = min(scores[i + 1], math.nextafter(scores[i], -math.inf))
    return [keys[i] for i in order], scores
