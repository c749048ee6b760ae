"""How many groups, and how many bytes of them, may be in flight: in all, and for one sender."""

from __future__ import annotations

import weakref

from casi_server.allowance import Allowance

_SENDER_SHARE = 0.25
# The rest of the server is kept for senders with nothing in flight, so that none is starved.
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
    """A request holds room in the server until it is answered, and in its sender's share until the
    answer is written. So a caller that stops reading holds up only itself."""

    def __init__(self, server: Capacity) -> None:
        self._server = server
        groups, size = (max(int(_SENDER_SHARE * a.limit), 1) for a in (server.groups, server.size))
        self.share = Capacity(groups, size)
        self._unanswered = 0

    def has_room(self) -> bool:
        return self._full() is None

    async def room(self) -> None:
        while full := self._full():
            await full.groups.freed()

    def admit(self, size: int) -> None:
        self._unanswered += 1
        for capacity in (self.share, self._server):
            capacity.take(1, size)

    def release(self, groups: int, size: int) -> None:
        self._unanswered -= groups
        for capacity in (self.share, self._server):
            capacity.give_back(groups, size)

    def _full(self) -> Capacity | None:
        if not self.share.has_room():
            return self.share
        share = _BUSY_SENDERS_SHARE if self._unanswered else 1.0
        return None if self._server.has_room(share) else self._server


class Admission:
    def __init__(self, groups: int, size: int) -> None:
        self.capacity = Capacity(groups, size)
        self._senders = weakref.WeakValueDictionary[str | bytes, Sender]()

    def sender(self, name: str | bytes | None) -> Sender:
        """Calls that give the same name share one. A call that gives none has its own."""
        if not name:
            return Sender(self.capacity)
        return self._senders.get(name) or self._senders.setdefault(name, Sender(self.capacity))
