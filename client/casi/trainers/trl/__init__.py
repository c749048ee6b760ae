"""Per-action credit for TRL. See docs/trainers.md."""

from casi.trainers.trl.trainer import GRPOTrainer, value_reward

__all__ = ["GRPOTrainer", "value_reward"]
