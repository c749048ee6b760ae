"""What the service needs from an evaluator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from casi.credit.plans import BlockPlan
from casi.credit.subsets import Floats
from casi.errors import EvaluatorError
from casi.plugins.runners.base import EvaluatorInfo
from casi.results import EvaluatorKind
from casi_server.batches import Batch, plan_snapshots


class NoGainsError(EvaluatorError):
    """The evaluator returned a total where each candidate's gain was wanted."""


class ServedEvaluator(ABC):
    """Its methods take a batch of any number of groups, and return it with their calls added."""

    kind: ClassVar[EvaluatorKind]
    name: str

    @property
    def uses_top_k(self) -> bool:
        """Whether pools are valued as the built-in evaluator values them."""
        return self.kind != "evaluator"

    @property
    @abstractmethod
    def info(self) -> EvaluatorInfo:
        """The last that was seen."""

    @property
    @abstractmethod
    def is_quick(self) -> bool:
        """Whether groups can go together, without one keeping the others waiting."""

    @abstractmethod
    async def identify(self) -> EvaluatorInfo:
        """Who is to serve groups that have just arrived."""

    def plan(self, batch: Batch) -> list[BlockPlan]:
        """Raises whatever is wrong with the groups, before any call is made."""
        return plan_snapshots(batch.snapshots, batch.rules)

    @abstractmethod
    async def price(self, batch: Batch, plans: list[BlockPlan]) -> int:
        """The most calls that `prepare` and `evaluate` would make now. Spends none."""

    async def prepare(self, batch: Batch, plans: list[BlockPlan]) -> tuple[Batch, list[BlockPlan]]:
        """Fills in the columns that a scorer provides."""
        return batch, plans

    @abstractmethod
    async def evaluate(self, batch: Batch, plans: list[BlockPlan]) -> tuple[Batch, list[Floats]]:
        """For each plan and rollout, gains by column if the backend needs those, or else totals."""
