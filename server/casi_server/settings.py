"""The server's flags. Each is also a CASI_* variable, and a flag wins over its variable."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    create_model,
)
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from casi.credit.rules import BUILT_IN_OPTIONS
from casi.errors import InvalidInputError
from casi.limits import read_calls
from casi.options import DECLARATIONS, Options
from casi.plugins.loading import Kind
from casi.transport.credentials import Credentials, check_token, is_exposed

Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[ByteSize, Field(ge=2**20)]

_NAMED = re.compile(r"(?:([\w.@+-]+)=)?(\S.*)")
# --evaluator gives a spec, and that option's default is --default-evaluator.
_OPTIONS = {name: option for name, option in DECLARATIONS.items() if name != "evaluator"}


class EvaluatorFlags(BaseModel):
    """How to run an evaluator or scorer."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, frozen=True)

    evaluator_settings: dict[str, Any] = Field(default={})
    """Keyword arguments for the evaluator, as a JSON object."""
    scorer_settings: dict[str, Any] = Field(default={})
    """Keyword arguments for the scorer, as a JSON object."""
    repeats: PositiveInt = 1
    """Ask a noisy evaluator or scorer this many times, and take the median."""
    batch_size: PositiveInt = 256
    """The most pools, or candidates to score, in one batch."""
    evaluator_concurrency: PositiveInt | None = None
    """Batches at once. Left unset, it is 1 for a plug-in, 2 for a remote and 8 for an endpoint."""
    evaluator_timeout: PositiveFloat = 300.0
    """Seconds that one batch may take."""
    evaluator_token: SecretStr | None = None
    """The bearer token to send to a remote evaluator or scorer."""
    evaluator_tls: bool = False
    """Use TLS toward it, trusting the public authorities."""
    evaluator_tls_ca: Path | None = None
    """Use TLS toward it, trusting this authority."""
    evaluator_tls_cert: Path | None = None
    """The client certificate to show it."""
    evaluator_tls_key: Path | None = None
    """That certificate's private key."""
    evaluator_insecure: bool = False
    """Allow sending it the token without TLS, beyond loopback."""

    @property
    def credentials(self) -> Credentials:
        return Credentials(
            token=reveal(self.evaluator_token),
            tls=self.evaluator_tls,
            tls_ca=self.evaluator_tls_ca,
            tls_cert=self.evaluator_tls_cert,
            tls_key=self.evaluator_tls_key,
            insecure=self.evaluator_insecure,
        )


class Served(NamedTuple):
    kind: Kind
    name: str | None
    spec: str
    flags: EvaluatorFlags


class Settings(BaseSettings, EvaluatorFlags):
    """Serves per-action credit for retrieval rollouts. Each flag is also a CASI_* variable."""

    model_config = SettingsConfigDict(
        env_prefix="CASI_",
        env_ignore_empty=True,
        cli_prog_name="casi-server",
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Port = 50051
    """The gRPC port; 0 picks a free one."""
    health_port: Port | None = None
    """A plain-text port with only the health service, for probes when the main port has TLS."""
    metrics: bool = True
    """Serve Prometheus metrics."""
    metrics_host: str = "127.0.0.1"
    """The address to serve metrics on."""
    metrics_port: Port = 9464
    """The metrics port; 0 picks a free one."""

    token: SecretStr | None = None
    """The bearer token that callers must send. Prefer the variable, which `ps` does not show."""
    teams: Path | None = None
    """A JSON file that gives each team its tokens and its cap. It is read again when it changes."""
    tls_cert: Path | None = None
    """The server's certificate chain, in PEM. The TLS files are read again when they change."""
    tls_key: Path | None = None
    """The certificate's private key."""
    tls_client_ca: Path | None = None
    """Require client certificates signed by this authority."""
    insecure: bool = False
    """Allow listening beyond loopback without TLS, or with no check on callers."""

    redis_url: SecretStr | None = None
    """Keep values and budgets in this Redis. Without it, values are kept in this process."""
    redis_timeout: PositiveFloat = 1.0
    """Seconds to wait for Redis before going on without it."""
    cache_ttl: PositiveInt = 86_400
    """The longest that a cached value lives, in seconds. It lives at least half as long."""
    cache_bytes: Size = ByteSize(64 * 2**20)
    """The size of the in-process store, such as 512MiB."""
    budget: Annotated[int, BeforeValidator(read_calls)] | None = None
    """The default budget of each run and cap of each team, in calls, such as 1e6. Needs Redis."""
    budget_token: SecretStr | None = None
    """A second bearer token. If it is set, only callers that send it can change budgets."""

    evaluator: str | None = None
    """Your evaluator: module:name, file.py:name, an entry point, grpc://host:port, logprob:MODEL or
    judge:URL. For several, repeat it as NAME=SPEC, or give one a line in the variable."""
    scorer: str | None = None
    """A scorer that feeds the built-in evaluator: named in the same ways, or cross-encoder:MODEL or
    rerank:URL."""
    default_evaluator: str | None = None
    """The NAME that serves the groups that name none, if every evaluator and scorer has a name."""
    per_evaluator: dict[str, EvaluatorFlags] = Field(default={})
    """Flags for one NAME alone, as JSON: {"big": {"batch_size": 32, "scorer_settings": {...}}}."""

    max_groups_in_flight: PositiveInt = 4096
    """Stop reading an evaluator's requests at this many; one stream gets a quarter."""
    max_bytes_in_flight: Size = ByteSize(128 * 2**20)
    """Stop reading an evaluator's requests at this size; one stream gets a quarter."""
    max_connection_age: PositiveInt = Field(30, le=2_000_000)
    """Seconds after which a connection takes no new calls, so that callers find new replicas."""
    grace: PositiveFloat = 25.0
    """Seconds to finish accepted groups after SIGTERM."""
    stop_on_stdin_close: bool = False
    """Stop when standard input closes, so as not to outlive a parent process."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    _kinds: list[Kind]  # in the order that their flags first came

    @property
    def defaults(self) -> Options:
        """Only those that a flag or a variable names."""
        named = self.model_fields_set & _OPTIONS.keys()
        return Options(**{name: getattr(self, name) for name in named})

    @property
    def served(self) -> list[Served]:
        """The one that serves the groups that name none comes first."""
        served = []
        for kind in self._kinds:
            for name, spec in _NAMED.findall(getattr(self, kind) or ""):
                own = self.per_evaluator.get(name, EvaluatorFlags())
                flags = self.model_copy(update={f: getattr(own, f) for f in own.model_fields_set})
                served.append(Served(kind, name or None, spec.strip(), flags))
        default = self.default_evaluator
        if default == "builtin" and all(each.name != default for each in served):
            served.append(Served("evaluator", default, default, self))
        return sorted(served, key=lambda each: each.name != default)


def reveal(secret: SecretStr | None) -> str | None:
    return None if secret is None else secret.get_secret_value()


def read_settings(arguments: Sequence[str]) -> Settings:
    """From the command line and the environment, with a flag for each of a group's options."""
    options: dict[str, Any] = {
        name: (option.type, Field(option.default, description=f"{option.help} ({option.allowed})"))
        for name, option in _OPTIONS.items()
    }
    model: Callable[..., Settings] = create_model(
        "Settings", __base__=Settings, __doc__=Settings.__doc__, **options
    )
    specs, others = _repeated_flags(arguments)
    try:
        settings = model(_cli_parse_args=others, **specs)
    except ValidationError as invalid:  # its own text would repeat the input, secrets too
        problems = [f"{_flag(*error['loc'])}: {error['msg']}" for error in invalid.errors()]
        raise InvalidInputError("; ".join(problems)) from None
    except SettingsError as error:
        raise InvalidInputError(str(error)) from None
    settings._kinds = list(dict.fromkeys([*specs, *get_args(Kind)]))
    _check(settings)
    return settings


def _repeated_flags(arguments: Sequence[str]) -> tuple[dict[Kind, str], list[str]]:
    """Joins each kind's specs by lines, as its variable has them. Pydantic would keep the last."""
    parser = argparse.ArgumentParser("casi-server", add_help=False, allow_abbrev=False)
    for kind in get_args(Kind):
        parser.add_argument(f"--{kind}", action="append", default=argparse.SUPPRESS)
    given, others = parser.parse_known_args(arguments)
    return {cast(Kind, kind): "\n".join(specs) for kind, specs in vars(given).items()}, others


def _check(settings: Settings) -> None:
    _ = settings.defaults
    for token in filter(None, (settings.token, settings.budget_token)):
        check_token(token.get_secret_value())
    if settings.budget_token and settings.budget_token == settings.token:
        raise InvalidInputError("--budget-token must differ from --token, which trainers have")
    _check_exposure(settings)
    _check_evaluators(settings)
    _check_default(settings)


def _check_evaluators(settings: Settings) -> None:
    given, served = settings.model_fields_set, settings.served
    uses_top_k = not served or any(s.kind == "scorer" or s.spec == "builtin" for s in served)
    if not uses_top_k and (ignored := given & {*BUILT_IN_OPTIONS}):
        raise InvalidInputError(
            f"{_flag(min(ignored))} is for the built-in evaluator, which --evaluator replaces"
        )
    if settings.repeats > 1 and not served:
        raise InvalidInputError("--repeats needs --evaluator or --scorer")
    for kind in get_args(Kind):
        count = sum(each.kind == kind and each.spec != "builtin" for each in served)
        if f"{kind}_settings" in given and not count:
            raise InvalidInputError(f"--{kind}-settings needs --{kind}")
        if f"{kind}_settings" in given and count > 1:
            raise InvalidInputError(
                f"--{kind}-settings does not say which {kind} it is for: use "
                f"""--per-evaluator '{{"NAME": {{"{kind}_settings": {{...}}}}}}'"""
            )
    if unknown := settings.per_evaluator.keys() - {each.name for each in served}:
        raise InvalidInputError(f"--per-evaluator has {min(unknown)!r}, which no NAME=SPEC names")


def _check_default(settings: Settings) -> None:
    """The order of the flags decides nothing, or adding one could change other jobs' credit."""
    names, default = [each.name for each in settings.served], settings.default_evaluator
    if names.count(None) > 1:
        raise InvalidInputError("to serve several evaluators or scorers, give them as NAME=SPEC")
    if None in names and default is not None:
        raise InvalidInputError(
            "with --default-evaluator, give every evaluator and scorer as NAME=SPEC"
        )
    if default not in (names or [None]):
        raise InvalidInputError(
            "say which evaluator serves the groups that name none: give --default-evaluator "
            f"with one of {', '.join(sorted({*map(str, names), 'builtin'}))}"
        )


def _check_exposure(settings: Settings) -> None:
    host, cert, client_ca = settings.host, settings.tls_cert, settings.tls_client_ca
    exposed = is_exposed(
        host, tls_cert=cert, token=settings.token or settings.teams, client_ca=client_ca
    )
    if exposed and not settings.insecure:
        raise InvalidInputError(
            f"--host {host} is open to the network, so it needs TLS (--tls-cert and --tls-key, "
            "which `casi certificates` makes) with --token, --teams or --tls-client-ca. To go "
            "without, give --insecure"
        )


def _flag(name: object, *within: object) -> str:
    return " ".join([f"--{name}".replace("_", "-"), *map(str, within)])
