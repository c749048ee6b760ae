"""Per-action credit for verl. See docs/trainers.md.

Reward functions import this. It does not load verl: `python -m casi.trainers.verl` does.
"""

from casi.trainers.verl.rewards import reward, value_reward

__all__ = ["reward", "value_reward"]
