"""What the adapters on `Shaper.shape_tokens` share, for trainers that keep their rows in torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from casi.errors import InvalidInputError
from casi.labels import Labels
from casi.trainers.record import group_id
from casi.trainers.shaper import Shaper


def token_shifts(
    shaper: Shaper,
    ids: Sequence[Any],
    mask: Sequence[Any],
    advantages: Sequence[Any],
    *,
    step: int | None,
    groups: Sequence[Any],
    sources: Sequence[Any],
    tokenizer: Any,
    labels: Callable[[Any], Labels] | None = None,
    context: Callable[[Any], dict[str, Any]] | None = None,
    scores: Callable[[Any, Any, Any], Sequence[float | None]] | None = None,
    **arguments: Any,
) -> tuple[list[Any], dict[str, float]]:
    """What to add to each token's advantage, row by row, and the metrics to log.

    Args:
        advantages: For each token, as the trainer computed them.
        step: Counts from 1, and has one call. None if the trainer does not say.
        sources: For each row, what it was sampled from, such as a row of the data set. `labels`
            and `context` are functions of that, and `scores` of that, the row's ids and its mask.
        arguments: Passed on to `shape_tokens`.
    """
    if step is not None:
        groups = [group_id("train", step, group) for group in groups]
        if shaper.record and step > 1:  # takes nothing out unless the job has just resumed
            shaper.record.rewind("train", step)
    plain = list(map(_one_advantage, advantages, mask))
    shaped = shaper.shape_tokens(
        ids,
        mask,
        plain,
        groups=groups,
        tokenizer=None if scores else tokenizer,
        labels=labels and list(map(labels, sources)),
        context=context and list(map(context, sources)),
        scores=scores and list(map(scores, sources, ids, mask)),
        **arguments,
    )
    rows = zip(shaped.advantages, plain, mask, strict=True)
    return (
        [(new - old) * kept for new, old, kept in rows],
        {name: number for name, number in shaped.metrics.items() if not math.isnan(number)},
    )


def _one_advantage(advantages: Any, mask: Any) -> float:
    """A row with no token to train may still have an advantage, on its masked tokens."""
    own = advantages[mask != 0] if mask.any() else advantages[advantages != 0]
    if len(own) and own.max() - own.min() > 1e-6 * own.abs().max():
        raise InvalidInputError(
            "casi shifts one advantage for each rollout, but these differ by token; use an "
            "estimator such as GRPO's"
        )
    return float(own[0]) if len(own) else 0.0
