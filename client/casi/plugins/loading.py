"""Finds a plug-in, builds it with its settings, and reads what it declares."""

from __future__ import annotations

import asyncio
import copy
import functools
import hashlib
import inspect
import itertools
import json
import numbers
import operator
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from casi.errors import CasiError
from casi.plugins.calls import SCORE_COLUMNS
from casi.plugins.redaction import explain, secrets_in, without_secrets
from casi.plugins.sources import Sources
from casi.retrieval import background_loop
from casi.v1 import evaluator_pb2 as pb

Kind = Literal["evaluator", "scorer"]

ENTRY_POINTS = "casi.evaluators"
# What each prefix builds, and the setting that the rest of the spec fills.
_SHORTHANDS = {
    "cross-encoder": ("casi.evaluators.cross_encoder:CrossEncoderScorer", "model"),
    "judge": ("casi.evaluators.judge:JudgeEvaluator", "url"),
    "logprob": ("casi.context.probe:LogProbEvaluator", "model"),
    "rerank": ("casi.evaluators.rerank:RerankScorer", "url"),
}
_SECRET_PARTS_OF_A_URL = re.compile(r"(?<=://)[^/]*@|\?.*")
_VERSION = "a string that changes whenever the answers do"
_METHODS: dict[Kind, tuple[str, ...]] = {
    "evaluator": ("evaluate_table", "evaluate"),
    "scorer": ("score",),
}


@dataclass
class Plugin:
    instance: object
    method_name: str
    method: Callable[[Any], Any]
    declaration: pb.Declaration
    """With the version as it was last read."""
    secrets: Collection[str] = field(repr=False)
    loop: asyncio.AbstractEventLoop | None = None
    """Runs an async plug-in, while it is running itself."""

    def identify(self) -> pb.Declaration:
        """Reads the version."""
        version = _declared(self.instance, "version", str | numbers.Integral | None, _VERSION, None)
        if version == "":
            raise CasiError(f"`version` must be {_VERSION}, not ''")
        declaration = copy.copy(self.declaration)  # another thread may be sending the last one
        declaration.version = "" if version is None else str(version)
        declaration.unversioned = version is None
        self.declaration = declaration
        return declaration

    def call(self, argument: object) -> Any:
        return _awaited(self.method(argument), self.loop)

    def explain(self, error: BaseException) -> str:
        return explain(error, self.secrets)


def load(target: object, settings: Mapping[str, Any], kind: Kind | None = None) -> Plugin:
    """Builds the plug-in that `target` names or is. Without `kind`, its methods decide."""
    factory, name, instance = target, _name_of(target), None
    try:
        with Sources() as sources:
            if isinstance(target, str):
                spec, settings = _expand(target, settings)
                factory, name = _find(spec, sources)
            is_function = not settings and _is_function_of_a_batch(target)
            instance = factory if is_function else _build(factory, settings)
        plugin = _plugin_of(instance, name, kind, is_function)
        secret_names = _names(instance, "secret_settings")
        decisive = without_secrets(settings, secret_names | _names(instance, "operating_settings"))
        plugin.secrets = list(secrets_in(settings, secret_names))
        plugin.declaration.revision = _revision(name, decisive, sources.digests(factory, instance))
        plugin.declaration.version_changes |= instance is target
        if plugin.identify().unversioned and isinstance(target, str):
            raise CasiError(f"`version` must be {_VERSION}, not None")
    except (Exception, SystemExit) as error:
        names = getattr(factory if instance is None else instance, "secret_settings", ())
        secrets = secrets_in(settings, names if isinstance(names, Collection) else ())
        cause = explain(error, list(secrets))
        title = target if isinstance(target, str) else name
        raise CasiError(f"cannot load {_SECRET_PARTS_OF_A_URL.sub('', title)}: {cause}") from error
    return plugin


def _plugin_of(instance: Any, name: str, kind: Kind | None, is_function: bool) -> Plugin:
    kind = kind or ("scorer" if _is_scorer(instance) else "evaluator")
    names = _METHODS[kind]
    if is_function:
        methods = {name if name in names else names[-1]: instance}
    else:
        methods = {each: getattr(instance, each, None) for each in names}
    for method_name, method in methods.items():
        if callable(method):
            declaration = _declare(instance, kind, name, is_function)
            return Plugin(instance, method_name, method, declaration, ())
    raise CasiError(
        f"{type(instance).__name__} has no `{names[-1]}` method. An evaluator (--evaluator) has "
        "`evaluate` or `evaluate_table`, and a scorer (--scorer) has `score`"
    )


def _expand(spec: str, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Spells out a shorthand or an entry point."""
    prefix, _, rest = spec.partition(":")
    is_name = all(map(str.isidentifier, rest.split(".")))  # a user's module may be called judge
    if prefix in _SHORTHANDS and not (_SHORTHANDS[prefix][1] == "url" and is_name):
        target, setting = _SHORTHANDS[prefix]
        if not rest or setting in settings:
            raise CasiError(f"name the {setting} once, as in {prefix}:{setting.upper()}")
        return target, {**settings, setting: rest}
    if ":" in spec:
        return spec, dict(settings)
    installed = metadata.entry_points(group=ENTRY_POINTS)
    if spec not in installed.names:
        raise CasiError(
            "expected module:name, file.py:name, grpc://host:port, cross-encoder:MODEL, "
            f"logprob:MODEL, rerank:URL, judge:URL or a {ENTRY_POINTS} entry point "
            f"(installed: {', '.join(sorted(installed.names)) or 'none'})"
        )
    return f"{installed[spec].module}:{installed[spec].attr}", dict(settings)


def _find(spec: str, sources: Sources) -> tuple[object, str]:
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        module = sources.import_file(Path(place).expanduser())
    else:
        module = sources.import_module(place)
    return operator.attrgetter(name)(module), name


def _is_instance(target: object) -> bool:
    methods = itertools.chain(*_METHODS.values())
    return not inspect.isclass(target) and any(hasattr(target, name) for name in methods)


def _is_function_of_a_batch(target: object) -> bool:
    """As against one that builds a plug-in, which has no required argument."""
    if not callable(target) or inspect.isclass(target) or _is_instance(target):
        return False
    parameters = inspect.signature(target).parameters.values()
    return any(each.default is each.empty and each.kind != each.VAR_KEYWORD for each in parameters)


def _build(factory: object, settings: Mapping[str, Any]) -> object:
    if callable(factory) and not _is_instance(factory):
        return _awaited(factory(**settings))
    if settings:
        raise CasiError("settings need a class or a function to take them, not an instance")
    return factory


def _is_scorer(instance: object) -> bool:
    evaluates = any(hasattr(instance, name) for name in _METHODS["evaluator"])
    return not evaluates and (hasattr(instance, "score") or hasattr(instance, "provides"))


def _name_of(target: object) -> str:
    target = target.func if isinstance(target, functools.partial) else target
    return getattr(target, "__name__", type(target).__name__).strip("<>")


def _revision(*facts: object) -> str:
    """A live class may be given any object as a setting, of which only the `repr` can be seen."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()


def _declared(instance: object, attribute: str, kinds: Any, expected: str, default: object) -> Any:
    value = getattr(instance, attribute, default)
    if not isinstance(value, kinds):
        raise CasiError(f"`{attribute}` must be {expected}, not {value!r}")
    return value


def _names(
    instance: object, attribute: str, expected: str = "a list of names", default: object = ()
) -> set[str]:
    names = _declared(instance, attribute, str | list | tuple | set | frozenset, expected, default)
    return {names} if isinstance(names, str) else set(names)


def _declare(instance: object, kind: Kind, name: str, function: bool) -> pb.Declaration:
    declared = functools.partial(_declared, instance)

    def limit(attribute: str) -> int:
        most = declared(attribute, numbers.Integral | None, "a whole number", None)
        if most is not None and not 1 <= most < 2**32:
            raise CasiError(f"`{attribute}` must be at least 1 and below 2**32, not {most}")
        return int(most or 0)

    tolerance = declared("tolerance", numbers.Real | None, "a number", None)
    provides = set()
    if kind == "scorer":
        expected = '"rank_score", "value" or a list of both'
        default = SCORE_COLUMNS if function else None
        provides = _names(instance, "provides", expected, default)
        if not provides or not provides <= set(SCORE_COLUMNS):
            raise CasiError(f"`provides` must be {expected}, not {sorted(provides)}")
    return pb.Declaration(
        name=declared("name", str, "a string", name),
        depth=limit("depth"),
        tolerance=None if tolerance is None else float(tolerance),
        ignores_query=not declared("uses_query", bool, "True or False", True),
        ignores_context=not declared("uses_context", bool, "True or False", True),
        provides_rank_score="rank_score" in provides,
        provides_value="value" in provides,
        max_batch_size=limit("max_batch_size"),
        cache_ttl_seconds=limit("cache_ttl"),
        version_changes=isinstance(inspect.getattr_static(instance, "version", None), property),
    )


def _awaited(result: Any, loop: asyncio.AbstractEventLoop | None = None) -> Any:
    """Lets async plug-ins share one lasting loop, and plain ones run with none in their way."""
    if not inspect.isawaitable(result):
        return result

    async def wait(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
            raise CasiError(explain(error)) from error

    loop = loop if loop and loop.is_running() else background_loop()
    return asyncio.run_coroutine_threadsafe(wait(result), loop).result()
