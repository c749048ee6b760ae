"""Adapters for RL trainers. Each of `trl` and `verl` is a thin layer over `Shaper`."""

from casi.trainers.record import CreditedAction, RecordedGroup, read_record
from casi.trainers.shaper import Shaped, Shaper

__all__ = ["CreditedAction", "RecordedGroup", "Shaped", "Shaper", "read_record"]
