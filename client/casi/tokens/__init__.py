"""From completions to token advantages, for any trainer."""

from casi.tokens.advantages import SHARED, batch_advantages, token_advantages

__all__ = ["SHARED", "batch_advantages", "token_advantages"]
