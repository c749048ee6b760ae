"""The server's flags. Each is also a CASI_* variable, and a flag wins over its variable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    create_model,
)
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from casi.budgets import read_calls
from casi.credentials import check_token, is_exposed
from casi.errors import InvalidInputError
from casi.options import DECLARATIONS
from casi_server.credit.rules import OptionsInForce
from casi_server.requests.reader import BUILT_IN_OPTIONS

Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[ByteSize, Field(ge=2**20)]


class Settings(BaseSettings):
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
    tls_cert: Path | None = None
    """The server's certificate chain, in PEM."""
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
    """Seconds that a cached value lives."""
    cache_bytes: Size = ByteSize(64 * 2**20)
    """The size of the in-process store, such as 512MiB."""
    budget: Annotated[int, BeforeValidator(read_calls)] | None = None
    """Each run's default allowance of evaluator calls, such as 1e6. Needs Redis."""
    budget_token: SecretStr | None = None
    """A second bearer token. If it is set, only callers that send it can change budgets."""

    evaluator: str | None = None
    """Your evaluator: module:name, file.py:name, an entry point, or grpc://host:port."""
    evaluator_settings: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the evaluator, as a JSON object."""
    scorer: str | None = None
    """A scorer that feeds the built-in evaluator, named in the same ways."""
    scorer_settings: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the scorer, as a JSON object."""
    repeats: PositiveInt = 1
    """Ask a noisy evaluator or scorer this many times, and take the median."""
    batch_size: PositiveInt = 256
    """The most pools, or candidates to score, in one batch."""
    evaluator_concurrency: PositiveInt | None = None
    """Batches that the evaluator or scorer works on at once."""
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

    max_groups_in_flight: PositiveInt = 4096
    """Stop reading requests at this many; one stream gets a quarter."""
    max_bytes_in_flight: Size = ByteSize(128 * 2**20)
    """Stop reading requests at this size; one stream gets a quarter."""
    max_connection_age: PositiveInt = Field(300, le=2_000_000)
    """Seconds after which a connection takes no new calls, so that callers find new replicas."""
    grace: PositiveFloat = 25.0
    """Seconds to finish accepted groups after SIGTERM."""
    stop_on_stdin_close: bool = False
    """Stop when standard input closes, so as not to outlive a parent process."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    @property
    def defaults(self) -> OptionsInForce:
        return OptionsInForce(**{name: getattr(self, name) for name in DECLARATIONS})


def read_settings(arguments: Sequence[str]) -> Settings:
    """From the command line and the environment, with a flag for each of a group's options."""
    options: dict[str, Any] = {
        name: (option.type, Field(option.default, description=f"{option.help} ({option.allowed})"))
        for name, option in DECLARATIONS.items()
    }
    model: Callable[..., Settings] = create_model(
        "Settings", __base__=Settings, __doc__=Settings.__doc__, **options
    )
    try:
        settings = model(_cli_parse_args=list(arguments))
    except ValidationError as invalid:  # its own text would repeat the input, secrets too
        problems = [f"{_flag(error['loc'][0])}: {error['msg']}" for error in invalid.errors()]
        raise InvalidInputError("; ".join(problems)) from None
    except SettingsError as error:
        raise InvalidInputError(str(error)) from None
    _check(settings)
    return settings


def _check(settings: Settings) -> None:
    _ = settings.defaults
    for token in filter(None, (settings.token, settings.budget_token)):
        check_token(token.get_secret_value())
    if settings.budget_token and settings.budget_token == settings.token:
        raise InvalidInputError("--budget-token must differ from --token, which trainers have")
    _check_exposure(settings)
    given = settings.model_fields_set
    if settings.evaluator and (ignored := given & {"scorer", *BUILT_IN_OPTIONS}):
        raise InvalidInputError(
            f"{_flag(min(ignored))} is for the built-in evaluator, which --evaluator replaces"
        )
    if settings.repeats > 1 and not (settings.evaluator or settings.scorer):
        raise InvalidInputError("--repeats needs --evaluator or --scorer")
    for kind in ("evaluator", "scorer"):
        if f"{kind}_settings" in given and kind not in given:
            raise InvalidInputError(f"--{kind}-settings needs --{kind}")


def _check_exposure(settings: Settings) -> None:
    host, cert, client_ca = settings.host, settings.tls_cert, settings.tls_client_ca
    exposed = is_exposed(host, tls_cert=cert, token=settings.token, client_ca=client_ca)
    if exposed and not settings.insecure:
        raise InvalidInputError(
            f"--host {host} is open to the network, so it needs TLS (--tls-cert and --tls-key, "
            "which `casi certificates` makes) with --token or --tls-client-ca. To go without, "
            "give --insecure"
        )


def _flag(name: object) -> str:
    return f"--{name}".replace("_", "-")
