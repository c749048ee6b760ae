"""What the dispatcher needs from the place where an evaluator runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, Protocol

import grpc

from casi import limits
from casi.errors import CasiError, EvaluatorError, UnavailableError

SERVICE = "/casi.v1.EvaluatorService"
CHANNEL_OPTIONS: Mapping[str, int] = {
    "grpc.max_receive_message_length": 2 * limits.MAX_MESSAGE_BYTES,
    "grpc.enable_retries": 0,  # a call that is made again must be charged again
}

Reason = Literal["error", "invalid", "timeout", "crash", "unavailable"]


class Failure(EvaluatorError):
    """A batch, or one question, got no usable answer. The message follows the evaluator's name.

    `crowded` means that other batches were running, and one of those may be to blame.
    """

    def __init__(self, message: str, reason: Reason, *, crowded: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        self.crowded = crowded


class Host(Protocol):
    slots: int  # how many batches to keep sent
    max_batch_bytes: int

    async def refresh(self) -> None:
        """Looks for a change of identity, without keeping the caller long."""

    async def ready(self) -> None:
        """Returns when a batch can be sent, or raises a `CasiError`."""

    async def call(self, method: str, request: bytes) -> bytes:
        """The serialised reply. Raises a `Failure` or `UnavailableError`."""


def timed_out(seconds: float, *, crowded: bool = False) -> Failure:
    message = f"timed out after {seconds:g} s; raise --evaluator-timeout or lower --batch-size"
    return Failure(message, "timeout", crowded=crowded)


def from_status(error: grpc.aio.AioRpcError) -> CasiError:
    code = error.code()
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return UnavailableError(f"cannot reach the evaluator: {error.details()}")
    name = "" if code is grpc.StatusCode.UNKNOWN else f"{code.name}: "
    return Failure(f"failed: {name}{error.details()}", "error")
