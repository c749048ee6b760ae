"""Attribution-steered contrastive decoding, on transformers' own generation loop."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import LogitsProcessorList

from casi.context.model import LanguageModel
from casi.context.prefixes import PrefixCache
from casi.context.settings import Decoding


class Steering:
    """A logits processor for one sequence: l(q, C) + alpha * [l(q, C without O) - l(q, O)].

    `towards` and `away` are the prompts with C without O and with O. Each runs in its own fork of
    `cache`, followed by the answer so far.
    """

    def __init__(
        self, cache: PrefixCache, towards: list[int], away: list[int], decoding: Decoding
    ) -> None:
        self._streams = [(cache.fork(), prompt) for prompt in (towards, away)]
        self._decoding = decoding
        self._start: int | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._start is None:
            self._start = input_ids.shape[1]
        answer = input_ids[0, self._start :].tolist()
        towards, away = (cache.logits(prompt + answer) for cache, prompt in self._streams)
        steered = scores + self._decoding.alpha * (towards - away)
        return steered.masked_fill(_implausible(scores, self._decoding.eta), -math.inf)


def _implausible(logits: torch.Tensor, eta: float) -> torch.Tensor:
    """The tokens with p < eta * max p, before any steering or temperature."""
    return (logits - logits.max()).exp() < eta


def write_answer(
    model: LanguageModel,
    question: str,
    passages: Mapping[str, str],
    decoding: Decoding,
    *,
    seed: int,
    away_from: Collection[str] = (),
    cache: PrefixCache | None = None,
) -> str:
    """Samples an answer, steered away from the passages with the labels in `away_from`.

    If those are none of the passages, or all, there is no contrast, and sampling is plain.
    """

    def prompt(subset: Mapping[str, str]) -> list[int]:
        return model.prompt_tokens(question, subset, room=decoding.max_new_tokens)

    whole = prompt(passages)
    heavy = {label: text for label, text in passages.items() if label in away_from}
    rest = {label: text for label, text in passages.items() if label not in away_from}
    cache = cache or PrefixCache(model.network)
    device = model.network.device
    with model.inference(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        processors = LogitsProcessorList()
        if heavy and rest:
            cache.logits(whole)  # so that the forks start from what they share with it
            processors.append(Steering(cache, prompt(rest), prompt(heavy), decoding))
        _seed(device, seed)
        tokens = cache.generate(whole, logits_processor=processors, **_sampling(decoding))
    return str(model.tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def _seed(device: torch.device, seed: int) -> None:
    """Seeds just the generator that was forked: torch.manual_seed would reseed every GPU."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _sampling(decoding: Decoding) -> dict[str, Any]:
    """Overrides the model's own generation settings, and transformers' default top-k of 50."""
    plain = {"max_new_tokens": decoding.max_new_tokens, "num_beams": 1, "repetition_penalty": 1.0}
    if decoding.temperature == 0:
        return plain | {"do_sample": False}
    uncut = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
    return plain | uncut | {"do_sample": True, "temperature": float(decoding.temperature)}
