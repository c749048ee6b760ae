"""Runs a model over many token sequences, computing a shared prefix once where that is safe."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from casi.context.families import Reuse, longest_short_pass, reuse

# After a cached prefix, attention takes a mask, and a CPU then computes the masked half as well.
# Short chunks keep that half small. A GPU would rather have few launches.
_CPU_CHUNK = 256
_GPU_CHUNK = 8192

# transformers renamed this argument. Models take any keyword, so the wrong one would be ignored.
_ARGUMENTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
_CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"


class PrefixCache:
    """The keys and values of one sequence, rewound to whatever the next one shares with it.

    It is only good for as long as the weights stay the same, and not after a failed pass.
    """

    def __init__(self, network: PreTrainedModel) -> None:
        self._network = network
        self._chunk = _CPU_CHUNK if network.device.type == "cpu" else _GPU_CHUNK
        self._reuse = reuse(network.config)
        self._short = longest_short_pass(network.config)
        self._cache: DynamicCache | None = None
        self._tokens: list[int] = []

    def fork(self) -> PrefixCache:
        """A copy that goes its own way."""
        return copy.deepcopy(self, {id(self._network): self._network})

    def order(self, sequences: Sequence[list[int]]) -> list[int]:
        """Indices that walk the sequences' prefix tree depth first, from the cached branch."""
        return sorted(
            range(len(sequences)), key=lambda i: (-self._shared(sequences[i]), sequences[i])
        )

    def logits(self, tokens: list[int], last: int = 1) -> torch.Tensor:
        """The next-token logits at each of the `last` final positions."""
        if self._reuse is Reuse.NONE:
            return self._forward(tokens, last, use_cache=False)
        self._advance(tokens, leaving=last)
        return self._extend(tokens[len(self._tokens) :], last)

    def generate(self, prompt: list[int], *, max_new_tokens: int, **settings: Any) -> list[int]:
        """The new tokens from transformers' `generate`, which starts from this cache if it can."""
        turns_long = len(prompt) <= self._short < len(prompt) + max_new_tokens
        if turns_long:
            settings["use_cache"] = False
        elif self._reuse is Reuse.PREFIX:
            self._advance(prompt, leaving=1)
            settings |= {_CACHE: self._cache, "use_cache": True, "cache_implementation": None}
        elif self._reuse is Reuse.NEXT_TOKEN:
            settings["use_cache"] = True  # trainers turn it off
        inputs = torch.tensor([prompt], device=self._network.device)
        tokens: list[int] = self._network.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            return_dict_in_generate=False,
            **settings,
        )[0].tolist()
        if _CACHE in settings:
            self._tokens = tokens[: settings[_CACHE].get_seq_length()]
        return tokens[len(prompt) :]

    def _advance(self, tokens: list[int], leaving: int) -> None:
        """Caches what it can of `tokens`, short of the final `leaving`, for one pass to finish."""
        stop = len(tokens) - leaving
        kept = self._reusable(tokens, stop)
        rewinds = self._reuse is Reuse.PREFIX
        if not kept or self._cache is None:
            # Without the model's config, sliding-window layers keep their whole past.
            self._cache = DynamicCache(config=None if rewinds else self._network.config)
        elif kept < len(self._tokens):
            self._cache.crop(kept - len(self._tokens))
        del self._tokens[kept:]
        if not rewinds:
            return
        for end in range(kept + self._chunk, stop, self._chunk):
            if self._is_long(end) == self._is_long(len(tokens)):
                self._extend(tokens[len(self._tokens) : end], last=1)

    def _reusable(self, tokens: list[int], stop: int) -> int:
        """How many of the cached tokens are as a plain pass over `tokens` would compute them."""
        if self._is_long(len(self._tokens)) != self._is_long(len(tokens)):
            return 0
        shared = min(self._shared(tokens), stop)
        one_more = shared == len(self._tokens) == len(tokens) - 1
        return shared if one_more or self._reuse is Reuse.PREFIX else 0

    def _is_long(self, length: int) -> bool:
        return length > self._short

    def _extend(self, tokens: list[int], last: int) -> torch.Tensor:
        logits = self._forward(tokens, last, use_cache=True, **{_CACHE: self._cache})
        self._tokens += tokens
        return logits

    def _forward(self, tokens: list[int], last: int, **caching: Any) -> torch.Tensor:
        inputs = torch.tensor([tokens], device=self._network.device)
        return self._network(inputs, logits_to_keep=last, **caching).logits[0, -last:].float()

    def _shared(self, tokens: list[int]) -> int:
        pairs = enumerate(zip(self._tokens, tokens, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self._tokens), len(tokens)))
