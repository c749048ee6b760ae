"""The budget gauges, for the runs whose budgets changed last."""

from __future__ import annotations

from collections import OrderedDict

from casi.results import Budget
from casi_server import metrics

_GAUGES = (metrics.budget_total, metrics.budget_spent, metrics.budget_remaining)


class BudgetGauges:
    """Runs past the limit have no series: a sum of different budgets would mean nothing."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, None] = OrderedDict()

    def show(self, budget: Budget) -> None:
        if budget.total is None:
            self.hide(budget.run)
            return
        self._runs[budget.run] = None
        self._runs.move_to_end(budget.run)
        figures = (budget.total, budget.spent, budget.remaining or 0)
        for gauge, calls in zip(_GAUGES, figures, strict=True):
            gauge.labels(budget.run).set(calls)
        if len(self._runs) > metrics.MAX_RUN_LABELS:
            self.hide(next(iter(self._runs)))

    def hide(self, run: str) -> None:
        if run in self._runs:
            del self._runs[run]
            for gauge in _GAUGES:
                gauge.remove(run)
