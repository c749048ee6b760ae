"""The probe beside plain passes and captum, in one run: the same scores, and the CPU time.

    python -m benchmarks.context_probe musique.jsonl

All three use the same float32 model, with transformers' default attention. Needs captum.
"""

import argparse
import itertools
import time

import numpy as np
import torch
from captum.attr import FeatureAblation, LLMAttribution, TextTemplateInput

from benchmarks.context_models import SMALL_MODEL
from casi import Pool
from casi.context.model import LanguageModel
from casi.context.probe import LogProbEvaluator
from casi.context.questions import read_questions


def chat(model, question, passages):
    message = {"role": "user", "content": model.prompt.render(question, passages)}
    return model.tokenizer.apply_chat_template(
        [message], add_generation_prompt=True, tokenize=False
    )


@torch.no_grad()
def plain_pass(model, question, passages, answer):
    """The answer's mean log-probability, as one would first write it."""
    prompt = model.tokenizer.encode(chat(model, question, passages), add_special_tokens=False)
    target = model.tokenizer.encode(answer, add_special_tokens=False)
    tokens = torch.tensor([prompt + target], device=model.network.device)
    logits = model.network(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(target)), target].mean().item()


def plain_leave_one_out(model, question, passages, answer):
    subsets = [{k: v for k, v in passages.items() if k != gone} for gone in [None, *passages]]
    whole, *rest = (plain_pass(model, question, subset, answer) for subset in subsets)
    return whole - np.array(rest)


def captum_leave_one_out(model, question, passages, answer):
    def template(*texts):
        kept = {label: text for label, text in zip(passages, texts, strict=True) if text}
        return chat(model, question, kept)

    target = torch.tensor(model.tokenizer.encode(answer, add_special_tokens=False))
    attribution = LLMAttribution(FeatureAblation(model.network), model.tokenizer).attribute(
        TextTemplateInput(template, values=list(passages.values())),
        target=target,
        forward_in_tokens=False,
    )
    return attribution.seq_attr.cpu().numpy() / len(target)


def timed(function, *arguments):
    started = time.process_time()
    return np.array(function(*arguments), dtype=float), time.process_time() - started


def compare(name, ours, theirs):
    print(
        f"{name}: {theirs[1]:.1f} s against the probe's {ours[1]:.1f} s, "
        f"{theirs[1] / ours[1]:.2f} times; largest difference {abs(ours[0] - theirs[0]).max():.1e}",
        flush=True,
    )


def leave_one_out(model, *case):
    ours = timed(LogProbEvaluator(model).leave_one_out, *case)
    compare("k = 12, captum", ours, timed(captum_leave_one_out, model, *case))
    compare("k = 12, 13 plain passes", ours, timed(plain_leave_one_out, model, *case))


def every_subset(model, question, passages, answer):
    """What `shapley` asks of an evaluator. The plain side is given the empty prompt for nothing."""
    sizes = range(1, len(passages) + 1)
    subsets = [dict(s) for n in sizes for s in itertools.combinations(passages.items(), n)]
    pools = [
        Pool(question, {"answer": answer}, list(s), np.zeros(len(s)), texts=list(s.values()))
        for s in subsets
    ]
    empty = plain_pass(model, question, {}, answer)
    compare(
        f"k = 5, {len(subsets)} plain passes",
        timed(LogProbEvaluator(model).evaluate, pools),
        timed(lambda: [plain_pass(model, question, s, answer) - empty for s in subsets]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--questions", type=int, default=1)
    parser.add_argument("--model", default=SMALL_MODEL)
    arguments = parser.parse_args()

    model = LanguageModel.load(arguments.model, device="cpu")
    for _, question in itertools.islice(read_questions(arguments.file), arguments.questions):
        passages = [(str(n), doc.titled()) for n, doc in enumerate(question.docs, 1)]
        answer = f"The answer is {question.answers[-1][0]}."
        plain_pass(model, question.question, {}, answer)  # pages the weights in
        leave_one_out(model, question.question, dict(passages[:12]), answer)
        every_subset(model, question.question, dict(passages[:5]), answer)


if __name__ == "__main__":
    main()
