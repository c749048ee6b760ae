"""Everything that casi raises is a `CasiError`."""

from __future__ import annotations


class CasiError(Exception):
    """A group could not be served. The message says why."""


class InvalidInputError(CasiError, ValueError):
    """The input is malformed or past a limit. Sending it again cannot help."""


class EvaluatorError(CasiError):
    """The user's evaluator or scorer failed on something that the group needs."""


class BudgetError(CasiError):
    """The run's budget cannot pay for the group."""

    def __init__(self, message: str, calls_needed: int = 0, calls_left: int = 0) -> None:
        super().__init__(message)
        self.calls_needed = calls_needed
        self.calls_left = calls_left


class UnavailableError(CasiError):
    """A passing fault. The client retries on it, and raises it once the deadline has passed."""


class ServerChangedError(CasiError):
    """The server's defaults or evaluator are not those that this client first saw."""
