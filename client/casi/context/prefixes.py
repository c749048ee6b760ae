"""Runs a model over many token sequences, computing each shared prefix once."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

# After a cached prefix, attention takes a mask, and a CPU then computes the masked half as well.
# Short chunks keep that half small. A GPU would rather have few launches.
_CPU_CHUNK = 256
_GPU_CHUNK = 8192


class PrefixCache:
    """The keys and values of one sequence, rewound to whatever the next one shares with it.

    It is only good for as long as the weights stay the same, and not after a failed pass.
    """

    def __init__(self, network: PreTrainedModel) -> None:
        self._network = network
        self._chunk = _CPU_CHUNK if network.device.type == "cpu" else _GPU_CHUNK
        # Made without the model's config, so that sliding-window layers keep their whole past.
        self._cache = DynamicCache()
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
        self._advance(tokens, leaving=last)
        return self._forward(tokens[len(self._tokens) :], last)

    def generate(self, prompt: list[int], **settings: Any) -> list[int]:
        """The new tokens from transformers' `generate`, which starts from this cache."""
        self._advance(prompt, leaving=1)
        inputs = torch.tensor([prompt], device=self._network.device)
        tokens: list[int] = self._network.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            cache=self._cache,
            use_cache=True,
            cache_implementation=None,
            return_dict_in_generate=False,
            **settings,
        )[0].tolist()
        self._tokens = tokens[: self._cache.get_seq_length()]
        return tokens[len(prompt) :]

    def _advance(self, tokens: list[int], leaving: int) -> None:
        """Caches a prefix of `tokens` that stops less than a chunk before the final `leaving`."""
        stop = len(tokens) - leaving
        kept = min(self._shared(tokens), stop)
        if kept < len(self._tokens):
            self._cache.crop(kept - len(self._tokens))
            del self._tokens[kept:]
        for start in range(kept, stop - self._chunk, self._chunk):
            self._forward(tokens[start : start + self._chunk], last=1)

    def _forward(self, tokens: list[int], last: int) -> torch.Tensor:
        output = self._network(
            torch.tensor([tokens], device=self._network.device),
            cache=self._cache,
            use_cache=True,
            logits_to_keep=last,
        )
        self._tokens += tokens
        return output.logits[0, -last:].float()

    def _shared(self, tokens: list[int]) -> int:
        pairs = enumerate(zip(self._tokens, tokens, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self._tokens), len(tokens)))
