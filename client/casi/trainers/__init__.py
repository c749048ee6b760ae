"""Adapters for RL trainers. Each is a thin layer over `Shaper`."""

from casi.trainers.episodes import Shaped
from casi.trainers.record import CreditedAction, RecordedGroup, read_record
from casi.trainers.shaper import Shaper

__all__ = ["CreditedAction", "RecordedGroup", "Shaped", "Shaper", "read_record"]
