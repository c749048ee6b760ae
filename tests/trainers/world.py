"""A retrieval task small enough to credit by hand."""

import numpy as np
import transformers

import casi
from casi.tokens import tagged
from casi.trainers import Shaper
from harness.small_tokenizers import END, byte_level

INDEX = {"red": ["d1", "d2"], "blue": ["d2", "d3"], "跑👟": ["d4"], "junk": ["d5"]}
LABELS = {"d1": 4.0, "d2": 2.0, "d3": 1.0, "d4": 2.5}


def search(text):
    keys = INDEX.get(text, [])
    return casi.Action(keys=keys, rank_scores=[-float(key[1:]) for key in keys])


def value(actions):
    return sum(LABELS.get(key, 0.0) for key in {key for text in actions for key in INDEX[text]})


def shifts(client, rollouts, in_turns=False):
    """For a group, given as each rollout's actions: how far each action's advantage moves."""
    snapshots = casi.Retriever(search).capture(rollouts, [LABELS] * len(rollouts))
    for snapshot in snapshots if in_turns else ():
        for turn, action in enumerate(snapshot):
            action.turn = turn
    result = client.assign(casi.Group([casi.Rollout(each, 0.0) for each in snapshots]))
    return [rollout.advantages for rollout in result.rollouts]


def shaper(address, timeout=60, **settings):
    client = casi.Client(address, timeout=timeout, connect_timeout=timeout)
    paper = {"options": casi.Options(method="shapley"), "trust": 1.0}
    return Shaper(client, tagged("search"), **paper | settings)


TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=byte_level(), eos_token=END, pad_token=END
)


def written(actions, preamble="Hm. ", tool_output="", ending=END):
    """A completion's ids, each token's owner, and its tool mask, known from how it is built."""
    pieces = [(preamble, -1, 1)]
    for index, action in enumerate(actions):
        pieces += [("<search>", -1, 1), (action, index, 1), ("</search>", -1, 1)]
        pieces.append((tool_output, -1, 0))
    pieces.append((ending, -1, 1))
    tokens = [(i, owner, kept) for text, owner, kept in pieces for i in TOKENIZER.encode(text)]
    return np.array(tokens).T
