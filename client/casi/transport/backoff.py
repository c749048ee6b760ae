"""How long to wait before trying again."""

from __future__ import annotations

import random

_FIRST_SECONDS = 0.05
_LONGEST_SECONDS = 2.0

# Not the module's generator: trainers seed that one, and every rank would retry in step.
_jitter = random.SystemRandom()


def backoff(failures: int) -> float:
    """The seconds to wait after this many earlier failures in a row."""
    ceiling = min(_FIRST_SECONDS * 2.0 ** min(failures, 16), _LONGEST_SECONDS)
    return _jitter.uniform(ceiling / 2, ceiling)
