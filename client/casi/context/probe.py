"""The causal probe: how much likelier do these passages make a frozen answer?"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from casi.context.model import LanguageModel
from casi.context.prefixes import PrefixCache
from casi.context.weights import training_stamp
from casi.errors import CasiError, EvaluatorError, InvalidInputError
from casi.pools import Pool


class _Variant(NamedTuple):
    """An answer under one choice of passages."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...]


class LogProbEvaluator:
    """Values a pool S at [log p(y | q, S) - log p(y | q, no passage)] / |y|.

    q is the query, y is `context["answer"]`, and the passages are the candidates' texts. Each is
    labelled with its key: unlike a position or a fused score, that is the same in every subset's
    pool, and the service's cache already tells pools apart by it.

    `model` is a `LanguageModel`, or a name for `LanguageModel.load` to load with `settings`.
    """

    def __init__(self, model: str | LanguageModel, **settings: Any) -> None:
        if isinstance(model, str):
            model = LanguageModel.load(model, **settings)
        elif settings:
            raise InvalidInputError(f"a loaded model takes no settings: {', '.join(settings)}")
        self.model = model
        # Which prefixes a batch happens to share moves a value by about this much.
        self.tolerance = max(1e-5, model.epsilon)
        # On a CPU a pool takes seconds, and a full batch would outlast the server's time-out.
        self.max_batch_size = 32 if model.network.device.type == "cpu" else None

    @property
    def version(self) -> str:
        """The weights are hashed once. If the model then trains, a stamp tells its steps apart."""
        first_stamp, fingerprint = self._as_first_seen
        stamp = training_stamp(self.model.network)
        return fingerprint if stamp == first_stamp else f"{fingerprint}-{stamp}"

    @functools.cached_property
    def _as_first_seen(self) -> tuple[str, str]:
        return training_stamp(self.model.network), self.model.fingerprint()

    def evaluate(self, pools: Sequence[Pool]) -> list[float | CasiError]:
        """Each pool's value, or in its place the reason that it has none."""
        games = [self._game(pool) for pool in pools]
        variants = [v for game in games if not isinstance(game, CasiError) for v in game]
        scores = self._score(variants, PrefixCache(self.model.network))
        return [
            game if isinstance(game, CasiError) else _gain(scores[game[0]], scores[game[1]])
            for game in games
        ]

    def leave_one_out(
        self,
        question: str,
        passages: Mapping[str, str],
        answer: str,
        cache: PrefixCache | None = None,
    ) -> NDArray[np.float64]:
        """The paper's raw score for each passage. Pass the generator's cache to start from it."""
        subsets = [{k: text for k, text in passages.items() if k != gone} for gone in passages]
        whole, *rest = self._variants(question, [passages, *subsets], answer)
        scores = self._score([whole, *rest], cache or PrefixCache(self.model.network))
        raw = np.array([scores[whole] - scores[variant] for variant in rest])
        if not np.isfinite(raw).all():
            raise _not_finite()
        return raw

    def _game(self, pool: Pool) -> list[_Variant] | CasiError:
        """The answer with the pool's passages, and with none."""
        if "answer" not in pool.context:
            return InvalidInputError('the probe needs the frozen answer in context["answer"]')
        if pool.texts is None:
            return InvalidInputError("the probe needs the passages as the candidates' texts")
        passages = dict(zip(pool.keys, pool.texts, strict=True))
        try:
            return self._variants(pool.query, [passages, {}], pool.context["answer"])
        except InvalidInputError as error:
            return error

    def _variants(
        self, question: str, subsets: Sequence[Mapping[str, str]], answer: str
    ) -> list[_Variant]:
        tokens = tuple(self.model.answer_tokens(answer))
        prompts = (self.model.prompt_tokens(question, s, room=len(tokens)) for s in subsets)
        return [_Variant(tuple(prompt), tokens) for prompt in prompts]

    def _score(self, variants: Sequence[_Variant], cache: PrefixCache) -> dict[_Variant, float]:
        """Each answer's mean log-probability. An empty answer is certain, whatever the prompt."""
        scores = dict.fromkeys(variants, 0.0)
        needed = [variant for variant in scores if variant.answer]
        # The last token predicts nothing, but it counts in the length that LongRoPE goes by.
        inputs = [[*variant.prompt, *variant.answer] for variant in needed]
        with self.model.inference():
            for i in cache.order(inputs):
                answer = needed[i].answer
                logits = cache.logits(inputs[i], last=len(answer) + 1)
                chosen = logits.log_softmax(dim=-1)[range(len(answer)), answer]
                scores[needed[i]] = chosen.cpu().double().mean().item()
        return scores


def _gain(with_passages: float, without: float) -> float | CasiError:
    gain = with_passages - without
    return gain if np.isfinite(gain) else _not_finite()


def _not_finite() -> EvaluatorError:
    return EvaluatorError("the answer's log-probability is not finite; try dtype float32")
