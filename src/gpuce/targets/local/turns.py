"""Taking turns with other users' queues. `placement.waiting` decides which turns this queue wants.

A waiter binds `UUID/next`, which every claimant must pass. Others connect to it and send a line: since when
they have waited for that card, or `inf`. It gives the turn up to one who has waited longer, and otherwise
answers with its own time. A turn stands for as long as its holder answers. Release 0.1.1 binds the same name
and never answers, so its turns stand for a second, as they always did.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from gpuce.devices import claims
from gpuce.model.device import Device
from gpuce.model.users import user_name
from gpuce.placement.policy import NodeState, Waiting
from gpuce.placement.waiting import PlaceInLine
from gpuce.system.sockets import peer

# How long a free card is left to a waiter that has never answered, and to one that has stopped answering.
SILENT_SECONDS, HUNG_SECONDS = 1.0, 5.0
_POLL_SECONDS = 0.25
# A queue whose jobs have not been considered for this long is stuck, although its daemon could still answer.
_STUCK_SECONDS = 15.0
_MOST_CALLERS = 64
# So many sharing jobs may fill the room on a shared card that the waiter does not use. Then the card drains.
_PASSES = 8


@dataclass
class Rival:
    """Another queue that has the turn on a card."""

    user: str
    # Since when it has waited, once it has said so.
    since: float | None = None
    # When it was asked the question that it has yet to answer.
    asked_at: float = inf
    # When a job of ours first left the free card to it.
    deferred_at: float | None = None
    # Whether jobs share the card, and how many of ours have joined them during this turn.
    shared: bool = False
    passes: int = 0

    def keeps_turn(self, now: float) -> bool:
        if self.since is not None and not (self.shared and self.passes < _PASSES):
            return now - self.asked_at < HUNG_SECONDS
        return self.deferred_at is not None and now - self.deferred_at < SILENT_SECONDS


class Turns:
    """`released` is called when something has changed, with the devices that another queue has left."""

    def __init__(self, released: Callable[[list[str]], None]) -> None:
        # The devices that another queue holds or has the turn on, with the reason.
        self.elsewhere: dict[str, str] = {}
        # The uid of the queue that holds each, where that is known.
        self.holders: dict[str, int] = {}
        self._released = released
        self._place = PlaceInLine()
        self._placed_at = -inf
        self._wanted: set[str] = set()
        self._turns: dict[str, _OwnTurn] = {}
        # When a turn was given up to an older waiter, and to whose.
        self._yielded: dict[str, tuple[float, str]] = {}
        self._rivals: dict[str, tuple[Rival, socket.socket]] = {}
        # The two parts of `elsewhere`: why a device is held, and for which user one is kept.
        self._held: dict[str, str] = {}
        self._kept: dict[str, str] = {}
        self._timer: asyncio.TimerHandle | None = None

    def claim(self, devices: list[Device], share: int) -> list[claims.Claim] | None:
        """All the claims, or none. A queue that was in the way is then in `elsewhere`."""
        uuids = sorted(device.uuid for device in devices)
        if any([self._is_others_turn(uuid) for uuid in uuids]):  # noqa: C419 (each must be looked at)
            self._update()
            return None
        taken = (
            claims.take_shares({one.uuid: one.memory_bytes or 0 for one in devices}, share)
            if share
            else claims.take_all(uuids)
        )
        if taken is None:
            for uuid in uuids:
                self.look(uuid)
                if uuid not in self._held and claims.is_bound(uuid):
                    self._hold(uuid, "its claim is held by a process that does not answer", None)
        elif uuids:
            for rival in (self._rivals[uuid][0] for uuid in uuids if uuid in self._rivals):
                if rival.since is not None:
                    rival.passes, rival.deferred_at = rival.passes + 1, None
            self._take_turns(set())
        return taken

    def lock(self, devices: list[Device], held: list[claims.Claim]) -> bool:
        """The rest of `claim`, for once the devices have been read. False if another network namespace has one."""
        if (foreign := claims.lock_files(devices, held)) is not None:
            self._held[foreign.device.uuid] = f"held by {claims.OTHER_NAMESPACE}"
            self._update()
            self._await_unlocking(foreign)
        return foreign is None

    def look(self, uuid: str) -> None:
        """Notes whether another queue holds a device that we do not."""
        if uuid not in self._held and (holder := claims.holder(uuid)):
            try:
                connection = claims.watch(uuid)
            except BlockingIOError:
                connection = None
            self._hold(uuid, f"held by {holder}", connection)

    def wait_for(self, waiting: Sequence[Waiting], node: NodeState, shared: Collection[str] = ()) -> None:
        """For when none of these jobs can start. Other queues' jobs have shares of the `shared` devices."""
        now = self._placed_at = time.monotonic()
        older = {uuid: -inf for uuid, (at, _) in self._yielded.items() if now - at < SILENT_SECONDS}
        for uuid, (rival, _) in self._rivals.items():
            if rival.since is not None and rival.keeps_turn(now):
                older[uuid] = rival.since
        self._take_turns(self._place.turns(waiting, node, {*self.elsewhere, *shared}, older, now))

    def give_up(self) -> None:
        """For when no job waits, or none may start."""
        self._take_turns(set())
        # One that does not answer is remembered, so that it delays no second job.
        for uuid in [uuid for uuid, (rival, _) in self._rivals.items() if rival.asked_at == inf]:
            self._drop_rival(uuid)
        self._update()

    def whose_turn(self, uuids: Iterable[str]) -> str | None:
        """The user for whose job one of these devices is being kept idle, if there is one."""
        return next(
            (self._kept[uuid] for uuid in uuids if uuid in self._kept and uuid not in self._held), None
        )

    def _take_turns(self, wanted: set[str]) -> None:
        self._wanted = wanted
        for uuid in self._turns.keys() - wanted:
            self._turns.pop(uuid).close()
        for uuid in sorted(wanted - self._turns.keys()):
            if listener := claims.take(f"{uuid}/next"):
                self._drop_rival(uuid)
                self._turns[uuid] = _OwnTurn(listener, uuid, self._answer)
            else:
                self._ask(uuid)
        if wanted:
            self._update()

    def _answer(self, uuid: str, theirs: float, uid: int) -> float | None:
        if theirs >= self._place.since:
            return self._place.since
        self._turns.pop(uuid).close()
        self._yielded[uuid] = time.monotonic(), user_name(uid)
        self._update()
        self._released([])
        return None

    def _is_others_turn(self, uuid: str) -> bool:
        if uuid in self._turns:
            return False
        now = time.monotonic()
        if (rival := self._ask(uuid)) is None:
            return uuid in self._kept
        self.look(uuid)
        if uuid in self._held:
            return True
        rival.deferred_at = rival.deferred_at or now
        return rival.keeps_turn(now)

    def _ask(self, uuid: str) -> Rival | None:
        """Asks whoever has the turn on a device, unless it still owes an answer."""
        if uuid not in self._rivals:
            try:
                if (connection := claims.watch(f"{uuid}/next")) is None:
                    return None
            except BlockingIOError:
                return None  # It has long stopped listening.
            self._rivals[uuid] = Rival(user_name(peer(connection)[1])), connection
            asyncio.get_running_loop().add_reader(connection, self._hear, uuid)
        rival, connection = self._rivals[uuid]
        rival.shared = bool(claims.shares(uuid))
        if rival.asked_at == inf:
            rival.asked_at = time.monotonic()
            _send_time(connection, self._place.since if uuid in self._wanted else inf)
        return rival

    def _hear(self, uuid: str) -> None:
        rival, connection = self._rivals[uuid]
        before, since = rival.since, _receive_time(connection)
        if since is None:
            self._drop_rival(uuid)
        else:
            rival.since, rival.asked_at = since, inf
        if self._update() or since is None or since != before:
            self._released([])

    def _drop_rival(self, uuid: str) -> None:
        if uuid in self._rivals:
            _close(self._rivals.pop(uuid)[1])

    def _poll(self) -> None:
        self._timer = None
        if time.monotonic() - self._placed_at > _STUCK_SECONDS:
            self._take_turns(set())
        for uuid in list(self._rivals):
            self._ask(uuid)
        if self._update():
            self._released([])

    def _update(self) -> bool:
        """Brings `elsewhere` up to date. Returns whether that changed it."""
        now, before = time.monotonic(), self.elsewhere
        # One to whom we have just given a turn may not have taken it yet.
        kept = self._kept = {
            uuid: user for uuid, (at, user) in self._yielded.items() if now - at < _POLL_SECONDS
        }
        kept.update({uuid: rival.user for uuid, (rival, _) in self._rivals.items() if rival.keeps_turn(now)})
        self.elsewhere = {
            uuid: f"it is another user's turn: it is kept for a job of {user}'s"
            for uuid, user in kept.items()
        }
        self.elsewhere.update(self._held)
        if self._timer is None and (kept or self._wanted):
            self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)
        return self.elsewhere != before

    def _hold(self, uuid: str, reason: str, connection: socket.socket | None) -> None:
        """The device counts as held until the connection closes, or for a moment if there is none."""
        loop = asyncio.get_running_loop()
        if connection is None:
            loop.call_later(_POLL_SECONDS, self._let_go, uuid, None)
        else:
            loop.add_reader(connection, self._let_go, uuid, connection)
            self.holders[uuid] = peer(connection)[1]
        self._held[uuid] = reason
        self._update()

    def _let_go(self, uuid: str, connection: socket.socket | None) -> None:
        if connection is not None:
            _close(connection)
        self._held.pop(uuid, None)
        self.holders.pop(uuid, None)
        # Its holder may only have drained its connections, or have passed it straight on.
        self.look(uuid)
        self._update()
        self._released([] if uuid in self._held else [uuid])

    def _await_unlocking(self, foreign: claims.ForeignLock) -> None:
        """Nothing wakes a waiter across network namespaces."""
        if foreign.stands():
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._await_unlocking, foreign)
        else:
            foreign.file.close()
            self._let_go(foreign.device.uuid, None)


class _OwnTurn:
    """This queue's turn on one device. `answer` gets a caller's time and uid, and returns ours or closes the turn."""

    def __init__(
        self, listener: socket.socket, uuid: str, answer: Callable[[str, float, int], float | None]
    ) -> None:
        self._listener, self._uuid, self._answer = listener, uuid, answer
        self._callers: list[socket.socket] = []
        asyncio.get_running_loop().add_reader(listener, self._accept)

    def close(self) -> None:
        for connection in self._listener, *self._callers:
            _close(connection)

    def _accept(self) -> None:
        with suppress(OSError):
            caller = self._listener.accept()[0]
            caller.setblocking(False)
            self._callers.append(caller)
            asyncio.get_running_loop().add_reader(caller, self._hear, caller)
        if len(self._callers) > _MOST_CALLERS:
            _close(self._callers.pop(0))

    def _hear(self, caller: socket.socket) -> None:
        if (theirs := _receive_time(caller)) is None:
            self._callers.remove(caller)
            _close(caller)
        elif (ours := self._answer(self._uuid, theirs, peer(caller)[1])) is not None:
            _send_time(caller, ours)


def _send_time(connection: socket.socket, since: float) -> None:
    with suppress(OSError):  # The other side has gone, which reading will show.
        connection.send(b"%r\n" % since, socket.MSG_NOSIGNAL)


def _receive_time(connection: socket.socket) -> float | None:
    """None if the other side has gone, or talks nonsense."""
    try:
        return float(connection.recv(64))
    except (OSError, ValueError):
        return None


def _close(connection: socket.socket) -> None:
    asyncio.get_running_loop().remove_reader(connection)
    connection.close()
