"""Per-action credit for retrieval rollouts."""

from casi.async_client import AsyncClient
from casi.client import Client
from casi.errors import (
    BudgetError,
    CasiError,
    EvaluatorError,
    InvalidInputError,
    ServerChangedError,
    UnavailableError,
)
from casi.groups import Action, Group, Rollout
from casi.labels import HoldsAnswer
from casi.options import Options
from casi.pools import Candidate, Pool, PoolTable
from casi.results import Budget, RankedPool, Result, RolloutResult, ServerInfo
from casi.retrieval import Retriever
from casi.tokens import token_advantages
from casi.tools import ToolCalls, search_tool

__all__ = [
    "Action",
    "AsyncClient",
    "Budget",
    "BudgetError",
    "Candidate",
    "CasiError",
    "Client",
    "EvaluatorError",
    "Group",
    "HoldsAnswer",
    "InvalidInputError",
    "Options",
    "Pool",
    "PoolTable",
    "RankedPool",
    "Result",
    "Retriever",
    "Rollout",
    "RolloutResult",
    "ServerChangedError",
    "ServerInfo",
    "ToolCalls",
    "UnavailableError",
    "search_tool",
    "token_advantages",
]
