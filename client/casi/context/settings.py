"""How answers are written. The defaults are the paper's, but for the length."""

from __future__ import annotations

import math
from dataclasses import dataclass

from casi.errors import InvalidInputError


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Sampling from the whole vocabulary, greedy at temperature 0.

    When an answer is steered, `alpha` weighs the contrast, and a token must be at least `eta`
    times as likely as the likeliest.
    """

    temperature: float = 0.7
    max_new_tokens: int = 128
    alpha: float = 0.5
    eta: float = 0.1

    def __post_init__(self) -> None:
        for name, least, most in [
            ("temperature", 0, 100),
            ("max_new_tokens", 1, math.inf),
            ("alpha", 0, 100),
            ("eta", 0, 1),
        ]:
            value = getattr(self, name)
            if not least <= value <= most:
                raise InvalidInputError(f"{name} must be from {least} to {most}, not {value}")
