"""Finds a plug-in, builds it with its settings, and reads what it declares."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import inspect
import json
import numbers
import operator
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from casi.errors import CasiError
from casi.evaluators.failures import explain
from casi.evaluators.sources import Sources
from casi.v1 import evaluator_pb2 as pb

Kind = Literal["evaluator", "scorer"]

ENTRY_POINTS = "casi.evaluators"
_MODELS = {
    "cross-encoder": "casi.evaluators.cross_encoder:CrossEncoderScorer",
    "logprob": "casi.context.probe:LogProbEvaluator",
}
_METHODS: dict[Kind, str] = {"evaluator": "evaluate", "scorer": "score"}


@dataclass(frozen=True)
class Plugin:
    kind: Kind
    declaration: pb.Declaration
    method: Callable[[list[Any]], Any]

    def answer(self, batch: list[Any]) -> list[Any]:
        """One answer for each item, not yet checked."""
        answers = _awaited(self.method(batch))
        if isinstance(answers, Mapping | str | bytes) or not hasattr(answers, "__iter__"):
            raise CasiError(f"returned {type(answers).__name__}, not a list of answers")
        # Copied, since the plug-in may reuse its buffers while these are still being packed.
        answers = answers.tolist() if hasattr(answers, "tolist") else answers
        return [answer.copy() if isinstance(answer, dict) else answer for answer in answers]


def load(target: object, settings: Mapping[str, Any], kind: Kind | None = None) -> Plugin:
    """Builds the plug-in that `target` names or is. Without `kind`, its methods decide."""
    title = target if isinstance(target, str) else _name_of(target)
    try:
        with Sources() as sources:
            if isinstance(target, str):
                spec, settings = _expand(target, settings)
                factory, name = _find(spec, sources)
            else:
                factory, name = target, _name_of(target)
            instance = _build(factory, settings)
        # What was imported before the plug-in was named can only be read as it now stands.
        digests = {**_digests(factory, type(instance)), **sources.digests}
        revision = json.dumps([name, settings, sorted(digests.values())], sort_keys=True)
        kind = kind or ("evaluator" if hasattr(instance, "evaluate") else "scorer")
        if not callable(method := getattr(instance, _METHODS[kind], None)):
            raise CasiError(
                f"{type(instance).__name__} has no `{_METHODS[kind]}` method. An evaluator "
                "(--evaluator) has `evaluate`, and a scorer (--scorer) has `score`"
            )
        declaration = _declare(instance, kind, name)
        declaration.revision = hashlib.sha256(revision.encode()).hexdigest()
    except (Exception, SystemExit) as error:
        raise CasiError(f"cannot load {title}: {explain(error)}") from error
    return Plugin(kind, declaration, method)


def _expand(spec: str, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Spells out a model's shorthand or an entry point."""
    prefix, _, model = spec.partition(":")
    if prefix in _MODELS:
        if not model or "model" in settings:
            raise CasiError(f"name the model once, as in {prefix}:MODEL")
        return _MODELS[prefix], {**settings, "model": model}
    if ":" in spec:
        return spec, dict(settings)
    installed = metadata.entry_points(group=ENTRY_POINTS)
    if spec not in installed.names:
        raise CasiError(
            "expected module:name, file.py:name, grpc://host:port, cross-encoder:MODEL, "
            f"logprob:MODEL or a {ENTRY_POINTS} entry point "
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


def _build(factory: object, settings: Mapping[str, Any]) -> object:
    built = not inspect.isclass(factory) and any(hasattr(factory, m) for m in _METHODS.values())
    if callable(factory) and not built:
        return _awaited(factory(**settings))
    if settings:
        raise CasiError("settings need a class or a function to take them, not an instance")
    return factory


def _name_of(target: object) -> str:
    return getattr(target, "__name__", type(target).__name__)


def _digests(*definitions: object) -> dict[str, str]:
    names = {getattr(each, "__module__", "") for each in definitions}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    return {
        name: hashlib.sha256(Path(file).read_bytes()).hexdigest()
        for name, file in files.items()
        if file and Path(file).is_file()
    }


def _declare(instance: object, kind: Kind, name: str) -> pb.Declaration:
    def declared(attribute: str, kinds: Any, expected: str, default: object = None) -> Any:
        value = getattr(instance, attribute, default)
        if not isinstance(value, kinds):
            raise CasiError(f"`{attribute}` must be {expected}, not {value!r}")
        return value

    def limit(attribute: str) -> int:
        most = declared(attribute, numbers.Integral | None, "a whole number")
        if most is not None and not 1 <= most < 2**32:
            raise CasiError(f"`{attribute}` must be at least 1 and below 2**32, not {most}")
        return int(most or 0)

    version = declared("version", str | int, "a string that changes whenever the answers do")
    tolerance = declared("tolerance", numbers.Real | None, "a number")
    provides = set()
    if kind == "scorer":
        expected = '"rank_score", "value" or a list of both'
        names = declared("provides", str | list | tuple | set | frozenset, expected)
        provides = {names} if isinstance(names, str) else set(names)
        if not provides or not provides <= {"rank_score", "value"}:
            raise CasiError(f"`provides` must be {expected}, not {names!r}")
    return pb.Declaration(
        name=declared("name", str, "a string", name),
        version=str(version),
        depth=limit("depth"),
        tolerance=None if tolerance is None else float(tolerance),
        ignores_query=not declared("uses_query", bool, "True or False", True),
        ignores_context=not declared("uses_context", bool, "True or False", True),
        provides_rank_score="rank_score" in provides,
        provides_value="value" in provides,
        max_batch_size=limit("max_batch_size"),
    )


def _awaited(result: Any) -> Any:
    """Lets async plug-ins share one lasting loop, and plain ones run with none in their way."""
    if not inspect.isawaitable(result):
        return result

    async def wait(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
            raise CasiError(explain(error)) from error

    with _loop_lock:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(wait(result), loop).result()


_loop_lock = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
