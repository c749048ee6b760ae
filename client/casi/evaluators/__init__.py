"""Write an evaluator or a scorer, and serve it from a process of its own."""

from casi.plugins.protocols import (
    Evaluator,
    PoolAnswer,
    ScoreAnswer,
    Scorer,
    TableEvaluator,
    TryAgain,
    TryLater,
)
from casi.plugins.serving import serve

__all__ = [
    "Evaluator",
    "PoolAnswer",
    "ScoreAnswer",
    "Scorer",
    "TableEvaluator",
    "TryAgain",
    "TryLater",
    "serve",
]
