"""How many groups, and bytes of them, may be in flight: for an evaluator, and for a sender."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from casi_server.allowance import Allowance
from casi_server.evaluators import builtin

_SENDER_SHARE = 0.25
# The rest of an evaluator's room is kept for senders with nothing in flight, so that none starves.
_BUSY_SENDERS_SHARE = 0.75


class Capacity:
    def __init__(self, groups: int, size: int) -> None:
        self.groups = Allowance(groups)
        self.size = Allowance(size)

    def has_room(self, share: float = 1.0) -> bool:
        return self.groups.has_room(share) and self.size.has_room(share)

    def take(self, groups: int, size: int) -> None:
        self.groups.take(groups)
        self.size.take(size)

    def give_back(self, groups: int, size: int) -> None:
        self.size.give_back(size)
        self.groups.give_back(groups)


class Sender:
    """A request holds its evaluator's room until it is answered, and its sender's share until the
    answer is written. So a caller that stops reading holds up only itself."""

    def __init__(self, groups: int, size: int) -> None:
        self.share = Capacity(groups, size)
        self._unanswered = 0

    def has_room(self, capacity: Capacity) -> bool:
        return self._full(capacity) is None

    async def room(self, capacity: Capacity) -> None:
        while full := self._full(capacity):
            await full.groups.freed()

    def admit(self, capacity: Capacity, size: int) -> None:
        self._unanswered += 1
        for each in (self.share, capacity):
            each.take(1, size)

    def release(self, capacity: Capacity, groups: int, size: int) -> None:
        self._unanswered -= groups
        for each in (self.share, capacity):
            each.give_back(groups, size)

    def _full(self, capacity: Capacity) -> Capacity | None:
        if not self.share.has_room():
            return self.share
        share = _BUSY_SENDERS_SHARE if self._unanswered else 1.0
        return None if capacity.has_room(share) else capacity


class Admission:
    """Each evaluator has a capacity of its own, so that one that is stuck holds up no other."""

    def __init__(self, evaluators: Sequence[str], groups: int, size: int) -> None:
        self.capacities = {name: Capacity(groups, size) for name in evaluators}
        self._default = evaluators[0]
        self._share = [max(int(_SENDER_SHARE * limit), 1) for limit in (groups, size)]
        self._senders = weakref.WeakValueDictionary[str | bytes, Sender]()

    def capacity(self, evaluator: str) -> Capacity:
        """An unknown name is soon refused, so it goes with the evaluator that is never stuck."""
        return self.capacities.get(evaluator or self._default, self.capacities[builtin.NAME])

    def sender(self, name: str | bytes | None) -> Sender:
        """Calls that give the same name share one. A call that gives none has its own."""
        new = Sender(*self._share)
        return self._senders.setdefault(name, new) if name else new
