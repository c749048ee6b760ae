"""What `Client` and `AsyncClient` share: how they are made, and the calls that carry no group."""

from __future__ import annotations

import asyncio
import math
import numbers
import uuid
from collections.abc import Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from casi import limits
from casi.errors import InvalidInputError
from casi.limits import read_calls
from casi.local import LocalServer
from casi.results import Budget, ServerInfo
from casi.transport.addresses import Address
from casi.transport.credentials import Credentials, File
from casi.transport.session import Session
from casi.v1 import credit_pb2 as pb
from casi.wire.responses import decode_budget, decode_description

Self = TypeVar("Self", bound="BaseClient")

TIMEOUT = 600.0
WINDOW = 256
_CONTROL_SECONDS = 30.0  # these calls wait for no evaluator


class BaseClient:
    _server: LocalServer | None = None

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        run: str = "default",
        timeout: float = TIMEOUT,
        connect_timeout: float = 5.0,
        window: int = WINDOW,
        accept_changes: bool = False,
        token: str | None = None,
        token_file: File | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        insecure: bool = False,
    ) -> None:
        """Connects on first use.

        Args:
            address: HOST:PORT, or several. Every address that a host resolves to is a replica.
            run: The training job's name, for budgets and metrics.
            timeout: Seconds to wait for a group, through outages and retries. In a stream they
                count from the stream's latest answer.
            connect_timeout: Seconds to try addresses that have never answered.
            window: The most groups that a stream reads ahead of its results.
            accept_changes: Go on if the server's defaults or evaluator change.
            token: The server's bearer token.
            token_file: A file that holds it, and is read again for every call.
            tls: Use TLS, trusting the public authorities. Any of the files also turns it on.
            tls_ca: A PEM file of the authorities to trust instead.
            tls_cert: This client's certificate, for mutual TLS.
            tls_key: That certificate's key.
            insecure: Send the token to another machine even without TLS.
        """
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise InvalidInputError("a client needs at least one address")
        self._session = Session(
            tuple(map(Address.parse, addresses)),
            Credentials(
                token=token,
                token_file=token_file,
                tls=tls,
                tls_ca=tls_ca,
                tls_cert=tls_cert,
                tls_key=tls_key,
                insecure=insecure,
            ),
            _run_name(run),
            _positive("timeout", timeout),
            _positive("connect_timeout", connect_timeout),
            math.ceil(_positive("window", window)),
            accept_changes,
        )
        for each in addresses:
            self._session.credentials.check_destination(each)

    @classmethod
    def local(
        cls: type[Self],
        *,
        run: str = "default",
        timeout: float = TIMEOUT,
        window: int = WINDOW,
        accept_changes: bool = False,
        **server_flags: Any,
    ) -> Self:
        """A client of a private server, which runs until the client is closed.

        `server_flags` are those of `casi-server`, such as `evaluator="rank.py:Ranker"`.
        `evaluator` and `scorer` may also be an object, a class or a function of a batch, which
        runs on a thread of this process. Such a one may change its `version` at any time.
        For several, give a mapping by name.
        """
        server = LocalServer(server_flags, cls._loop_for_plugins())
        client = cls(
            server.address,
            run=run,
            timeout=timeout,
            connect_timeout=timeout,
            window=window,
            accept_changes=accept_changes or server.has_live_plugins,
            token=server.token,
        )
        client._server = server
        # If it cannot be started again, its groups must not wait out the timeout.
        session = client._session
        server.ending.add_done_callback(lambda ending: session.close(ending.result()))
        return client

    @staticmethod
    def _loop_for_plugins() -> asyncio.AbstractEventLoop | None:
        """Not the caller's, which a call of `Client` blocks."""
        return None

    @property
    def run(self) -> str:
        return self._session.run

    @property
    def evaluator_calls(self) -> int:
        """The calls that this client's results and values have cost so far."""
        return self._session.evaluator_calls

    def __repr__(self) -> str:
        addresses = list(map(str, self._session.addresses))
        return f"{type(self).__name__}({addresses}, run={self.run!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own connections, and uses a private server without owning it."""
        return {"_session": self._session}

    def _describe(self) -> ServerInfo:
        reply = self._call("Describe", pb.DescribeRequest())
        return decode_description(reply)

    def _set_budget(self, total: float, run: str | None) -> Budget:
        request = pb.SetBudgetRequest(run=self._named(run), total=read_calls(total))
        return decode_budget(self._call("SetBudget", request).budget)

    def _add_budget(self, calls: float, run: str | None) -> Budget:
        # Every retry carries this id, so the calls are added once.
        request = pb.AddBudgetRequest(
            run=self._named(run), calls=read_calls(calls), request_id=uuid.uuid4().hex
        )
        return decode_budget(self._call("AddBudget", request).budget)

    def _delete_budget(self, run: str | None) -> Budget:
        request = pb.DeleteBudgetRequest(run=self._named(run))
        return decode_budget(self._call("DeleteBudget", request).budget)

    def _list_budgets(self) -> list[Budget]:
        return list(map(decode_budget, self._call("ListBudgets", pb.ListBudgetsRequest()).budgets))

    def _budget(self, run: str | None) -> Budget:
        return decode_budget(
            self._call("GetBudget", pb.GetBudgetRequest(run=self._named(run))).budget
        )

    def _close(self) -> None:
        self._session.close()
        if self._server is not None:
            self._server.stop()

    def _named(self, run: str | None) -> str:
        return self.run if run is None else _run_name(run)

    def _call(self, method: str, request: Message) -> Any:
        seconds = min(self._session.timeout, _CONTROL_SECONDS)
        reply = self._session.channels().call(method, request.SerializeToString(), seconds)
        return getattr(pb, f"{method}Response").FromString(reply)


def _run_name(run: str) -> str:
    if not (isinstance(run, str) and 0 < len(run) <= limits.MAX_LABEL_LENGTH and run.isprintable()):
        raise InvalidInputError(
            f"a run's name is 1 to {limits.MAX_LABEL_LENGTH} printable characters, not {run!r:.80}"
        )
    return run


def _positive(name: str, number: float) -> float:
    if not (isinstance(number, numbers.Real) and 0 < number <= 1e9):
        raise InvalidInputError(f"{name} must be a number above 0, up to 1e9, not {number!r:.80}")
    return float(number)
