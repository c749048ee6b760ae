"""The logprob evaluator on an agent's group, beside a plain forward pass for each turn.

    python -m benchmarks.context_probe musique.jsonl [--passages 1]

A group is 8 rollouts of 5 turns. Each turn finds passages of the first question in the file, drawn
at random, so two rollouts seldom start alike. The evaluator is reached through a private server.
Both sides use one float32 model, and the times are this process's processor time.
"""

import argparse
import itertools
import random
import time

import numpy as np
import torch

import casi
from casi.context import LanguageModel, LogProbEvaluator
from casi.context.questions import read_questions

ROLLOUTS, TURNS = 8, 5


@torch.no_grad()
def plain_pass(model, question, passages, answer):
    """The answer's mean log-probability. Only the logits that predict it are computed."""
    target = model.answer_tokens(answer)
    tokens = torch.tensor([model.prompt_tokens(question, passages, room=len(target)) + target])
    logits = model.network(tokens, use_cache=False, logits_to_keep=len(target) + 1).logits[0]
    return logits.log_softmax(-1)[range(len(target)), target].mean().item()


def plain_credits(model, group):
    answer = group.context["answer"]
    empty = plain_pass(model, group.query, {}, answer)
    for rollout in group.rollouts:
        read, values = {}, [empty]
        for action in rollout.actions:
            read |= zip(action.keys, action.texts, strict=True)
            values.append(plain_pass(model, group.query, read, answer))
        yield np.diff(values)


def agents_group(question, per_turn):
    rng, texts = random.Random(0), [doc.titled() for doc in question.docs]
    rollouts = []
    for _ in range(ROLLOUTS):
        found = enumerate(rng.sample(range(len(texts)), TURNS * per_turn))
        actions = []
        for turn in range(TURNS):
            places, keys = zip(*itertools.islice(found, per_turn), strict=True)
            columns = [str(key) for key in keys], [-place for place in places]
            actions.append(casi.Action("", *columns, texts=[texts[n] for n in keys], turn=turn))
        rollouts.append(casi.Rollout(actions, 0.0))
    return casi.Group(
        rollouts,
        query=question.question,
        context={"answer": question.answers[-1][0]},
        options=casi.Options(backend="pr_rerun", method="loo"),
    )


def timed(function):
    started = time.process_time()
    return np.array(function()), time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--passages", type=int, default=1, help="found by each turn")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    _, question = next(iter(read_questions(arguments.file)))
    group = agents_group(question, arguments.passages)
    model = LanguageModel.load(arguments.model, device="cpu")
    plain_pass(model, group.query, {}, "Paris")  # pages the weights in
    with casi.Client.local(evaluator=LogProbEvaluator(model), evaluator_timeout=600) as client:
        ours, our_time = timed(lambda: [each.credits for each in client.assign(group).rollouts])
    plain, plain_time = timed(lambda: list(plain_credits(model, group)))
    print(
        f"The evaluator took {our_time:.1f} s and plain passes {plain_time:.1f} s, which is "
        f"{plain_time / our_time:.2f} times as long. Credits differ by at most "
        f"{abs(ours - plain).max():.0e}."
    )


if __name__ == "__main__":
    main()
