"""Credit for passages at answer time: see docs/context.md.

`model`, `prefixes`, `probe`, `decoding` and `loop` need the `llm` extra, and so does loading an
embedder. The other modules, the schedulers among them, need no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from casi.context.embeddings import load_embedder
from casi.context.questions import Passage, Question
from casi.context.rounds import Plan, Round
from casi.context.settings import Decoding

if TYPE_CHECKING:
    from casi.context.loop import Portfolio
    from casi.context.model import LanguageModel
    from casi.context.probe import LogProbEvaluator

__all__ = [
    "Decoding",
    "LanguageModel",
    "LogProbEvaluator",
    "Passage",
    "Plan",
    "Portfolio",
    "Question",
    "Round",
    "load_embedder",
]

_NEED_TORCH = {"LanguageModel": "model", "LogProbEvaluator": "probe", "Portfolio": "loop"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
