"""The query and context that an evaluator or scorer sees with a rollout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from casi_server.credit.snapshot import digest


@dataclass(frozen=True)
class Prompt:
    """Shared by a group's rollouts, so that a long context is copied and hashed once."""

    query: str
    context: dict[str, str]
    digest: bytes
    """The same for equal prompts, whether their context came from the group or the rollout."""
    _query_digest: bytes
    _entry_digests: dict[str, bytes]

    @classmethod
    def of(cls, query: str) -> Prompt:
        query_digest = digest(query.encode())
        return cls(query, {}, query_digest, query_digest, {})

    def overlaid(self, context: Mapping[str, str]) -> Prompt:
        if not context:
            return self
        given = dict(context)
        entries = self._entry_digests | {
            name: digest(name.encode()) + digest(text.encode()) for name, text in given.items()
        }
        whole = digest(b"".join([self._query_digest, *sorted(entries.values())]))
        return Prompt(self.query, self.context | given, whole, self._query_digest, entries)
