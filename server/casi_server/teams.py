"""Who is calling, and which runs are theirs.

The run RUN of the team TEAM is TEAM/RUN everywhere past this module: in budgets, metrics and logs.
So one team has no way to name another's.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    TypeAdapter,
    ValidationError,
)

from casi.errors import InvalidInputError
from casi.limits import read_calls
from casi.transport.credentials import check_token
from casi_server.watched import Watched


class Team(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    tokens: list[Annotated[str, AfterValidator(check_token)]]
    cap: Annotated[int, BeforeValidator(read_calls)] | None = None
    """The most evaluator calls for all of its runs together. Left out, it is --budget."""


_FILE = TypeAdapter(dict[Annotated[str, StringConstraints(pattern=r"^[\w.@+-]{1,64}$")], Team])


@dataclass(frozen=True)
class Caller:
    name: str
    """For logs: "team search", "CASI_TOKEN", "CASI_BUDGET_TOKEN" or "anyone"."""
    token_id: str = ""
    """Tells a team's tokens apart in logs: the start of the token's SHA-256."""
    team: str | None = None
    other_teams: Container[str] = ()
    """For a caller without a team, the teams whose runs are closed to it."""

    def full_name(self, run: str) -> str:
        """The server's name for what this caller calls `run`."""
        if self.team is not None:
            return f"{self.team}/{run}"
        if self.own_name(run) is None:
            raise InvalidInputError(f"the run {run!r:.80} is a team's, and needs that team's token")
        return run

    def own_name(self, full_name: str) -> str | None:
        """This caller's name for a run, or None if the run is not its to see."""
        team, slash, run = full_name.partition("/")
        if self.team is not None:
            return run if slash and team == self.team else None
        return None if slash and team in self.other_teams else full_name


ANYONE = Caller("anyone")
current_caller = ContextVar("caller", default=ANYONE)


class Teams:
    """The teams of a file, if there is one, and the two tokens that belong to no team."""

    def __init__(
        self, file: Path | None = None, token: str | None = None, budget_token: str | None = None
    ) -> None:
        self._file, self._token, self._budget_token = file, token, budget_token
        self._names: dict[str, str] = {}  # by digest, also of tokens that have been withdrawn
        self._watched = Watched([file] if file else [], self._load)

    def identify(self, token: str) -> Caller | None:
        """None if the token is refused. Digests are compared, so timing shows nothing of one."""
        stranger = None if self._file or self._token else ANYONE
        return self._watched.refresh()[1].get(_digest(token), stranger)

    def last_holder(self, token: str) -> str:
        """Whose a refused token is or was, for the log."""
        return self._names.get(_digest(token), "an unknown token" if token else "no token")

    def may_change_budgets(self, caller: Caller) -> bool:
        return self._budget_token is None or caller.name == "CASI_BUDGET_TOKEN"

    def caps(self) -> dict[str, int | None]:
        return {name: team.cap for name, team in self._watched.latest[0].items()}

    def _load(self) -> tuple[dict[str, Team], dict[str, Caller]]:
        teams = _read_teams(self._file) if self._file else {}
        callers: dict[str, Caller] = {}

        def add(token: str, name: str, team: str | None, closed: Container[str] = ()) -> None:
            digest = _digest(token)
            known = callers.setdefault(digest, Caller(name, digest[:8], team, closed))
            if known.name != name:
                raise InvalidInputError(f"{known.name} and {name} must have different tokens")

        if self._token:
            add(self._token, "CASI_TOKEN", None, teams)
        if self._budget_token:
            add(self._budget_token, "CASI_BUDGET_TOKEN", None)
        for name, team in teams.items():
            for token in team.tokens:
                add(token, f"team {name}", name)
        self._names |= {digest: caller.name for digest, caller in callers.items()}
        return teams, callers


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _read_teams(file: Path) -> dict[str, Team]:
    try:
        return _FILE.validate_json(file.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read the teams in {file}: {error}") from None
    except ValidationError as invalid:  # its own text would repeat the tokens
        problems = [", ".join([*map(str, each["loc"]), each["msg"]]) for each in invalid.errors()]
        raise InvalidInputError(f"{file}: {'; '.join(problems)}") from None
