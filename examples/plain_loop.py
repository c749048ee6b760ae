"""A plain GRPO loop with tool output, in NumPy. It takes a few seconds.

    python examples/plain_loop.py

An agent is asked for a ship's port, flag or cargo, and must learn which register to search. It
answers from one of the entries that it read, so a wasted search can mislead it.

The lines marked `# casi` are all that casi adds. Delete them to train with plain GRPO.
"""

from types import SimpleNamespace

import numpy as np

import casi  # casi
from casi.trainers import Shaper  # casi

ENTRIES = {
    "port": "Brinewick",
    "flag": "Danish",
    "cargo": "timber",
    "master": "Okafor",
    "owner": "Lindqvist",
    "builder": "Harland",
    "rig": "schooner",
    "hull": "oak",
    "launch": "1871",
    "tonnage": "240",
    "crew": "nine",
    "route": "Baltic",
    "insurer": "Neptune",
    "agent": "Marlowe",
    "berth": "north",
    "fate": "wrecked",
}
REGISTERS = list(ENTRIES)
WORDS = ["<search>", "</search>", "<answer>", *ENTRIES, *ENTRIES.values()]
GROUPS, ROLLOUTS, SEARCHES, STEPS, RATE = 8, 8, 4, 30, 0.1

# A Hugging Face tokenizer serves as well.
tokenizer = SimpleNamespace(decode=lambda ids: " ".join(WORDS[token] for token in ids))
rng = np.random.default_rng(0)
logits = np.zeros((len(REGISTERS), len(REGISTERS)))  # the policy: by question, which to search


def roll_out(question):
    """Token ids, a loss mask, the reward, and the gradient of each token's log-probability."""
    chances = np.exp(logits[question]) / np.exp(logits[question]).sum()
    words, mask = [REGISTERS[question]], [0]
    gradients = np.zeros((4 * SEARCHES + 3, len(REGISTERS)))
    searched = rng.choice(len(REGISTERS), SEARCHES, p=chances)
    for register in searched:
        gradients[len(words) + 1] = np.eye(len(REGISTERS))[register] - chances
        words += ["<search>", REGISTERS[register], "</search>", ENTRIES[REGISTERS[register]]]
        mask += [1, 1, 1, 0]  # the tool's output is masked
    believed = rng.choice(np.unique(searched))
    words += ["<answer>", ENTRIES[REGISTERS[believed]]]
    return list(map(WORDS.index, words)), [*mask, 1, 1], believed == question, gradients


shaper = Shaper(casi.Client.local())  # casi
print("step  reward")
for step in range(1, STEPS + 1):
    uids = rng.choice(len(REGISTERS), GROUPS, replace=False).repeat(ROLLOUTS)
    answers = [ENTRIES[REGISTERS[question]] for question in uids]
    ids, mask, rewards, gradients = map(np.array, zip(*map(roll_out, uids), strict=True))
    rewards = rewards.reshape(GROUPS, ROLLOUTS)
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = (centred / (rewards.std(axis=1, keepdims=True) + 1e-6)).ravel()

    gold = {"tokenizer": tokenizer, "labels": [casi.HoldsAnswer(a) for a in answers]}  # casi
    advantages = shaper.shape_tokens(ids, mask, advantages, groups=uids, **gold).advantages  # casi

    by_token = advantages.reshape(len(ids), -1) * mask
    np.add.at(logits, uids, RATE * np.einsum("rt,rtw->rw", by_token, gradients))
    if step % 5 == 0:
        print(f"{step:4}  {rewards.mean():6.2f}")
