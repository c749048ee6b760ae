"""Adapters for RL trainers. Each of `trl` and `verl` is a thin layer over `Shaper`."""

from casi.trainers.shaper import Shaped, Shaper

__all__ = ["Shaped", "Shaper"]
