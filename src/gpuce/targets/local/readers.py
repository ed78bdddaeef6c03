"""The daemon's reader processes, driven from its loop, so that cards are read side by side.

They are processes and not threads, since a vendor's library may hold one lock for all its cards. One is enough
while readings are quick. More are started when readings wait for one another or a card is slow to answer,
and are ended when they have not been needed for a while.
"""

from __future__ import annotations

import asyncio
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf

from gpuce.devices.machine import Machine
from gpuce.devices.reader import Reader, ReaderCall
from gpuce.devices.vendor import Vendor
from gpuce.model.device import Device, Reading
from gpuce.system import owners

_MOST_READERS = 8
_MOST_CALLS = 32
# A caller takes the first reader that will be free within this time, and keeps to it for the second.
_SHORT_WAIT, _LONG_WAIT = 0.001, 0.05
# Readings that wait behind one that takes longer are sent to another reader too.
_SLOW_SECONDS = 0.1
# Another reader is started when callers have, within one second, waited this long in all.
_WORTH_A_READER = 0.1
_IDLE_SECONDS = 10.0


@dataclass(eq=False)
class _ReadingGroup:
    """One call of `ReaderPool.read`."""

    arrived: Callable[[Device, Reading], None]
    left: int
    finished: asyncio.Future[None]
    member: _PooledReader | None = None


@dataclass(eq=False)
class _CardRequest:
    device: Device
    group: _ReadingGroup
    made_at: float
    done: bool = False

    @property
    def card(self) -> tuple[str, int]:
        return self.device.vendor, self.device.index


@dataclass(eq=False)
class _PooledReader:
    """One reader, with the readings that it owes."""

    reader: Reader
    owed: deque[tuple[_CardRequest, ReaderCall[Reading]]] = field(default_factory=deque)
    # It takes no more for now: it is slow to answer, it is starting as an extra, or a thread has it.
    slow: bool = False
    warming: bool = False
    lent: bool = False
    used_at: float = 0.0
    connection: socket.socket | None = None
    watched: int = -1


class ReaderPool:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._members = [_PooledReader(machine.reader)]
        self._unsent: deque[_CardRequest] = deque()
        self._seconds: dict[str, float] = {}
        self._waited, self._waited_since = 0.0, -inf
        self._grow_from = -inf
        self._discovering = asyncio.Lock()
        self._first_changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._retired = False

    async def read(self, devices: Sequence[Device], arrived: Callable[[Device, Reading], None]) -> None:
        """Returns once `arrived` has had a reading of each."""
        if devices:
            group = _ReadingGroup(arrived, len(devices), asyncio.get_running_loop().create_future())
            self._unsent += [_CardRequest(device, group, time.monotonic()) for device in devices]
            self._advance()
            await group.finished

    async def discover(self) -> None:
        """In a thread, with the first reader. The others go on reading."""
        # Shielded, since the reader must not be handed back while the thread still has it.
        await asyncio.shield(self._discover())

    def let_go(self) -> None:
        """Has the readers close the cards, until the next reading."""
        if not self._members[0].lent:
            for member in self._members:
                for vendor in member.reader.vendors if len(member.reader.calls) < 2 * _MOST_CALLS else ():
                    member.reader.send(vendor, Vendor.let_go)
                self._watch(member)
            self._machine.opened.clear()
            self._advance()

    def retire(self) -> None:
        """Ends the readers, once they have answered."""
        self._retired = True
        self._advance()

    async def _discover(self) -> None:
        async with self._discovering:
            first = self._members[0]
            first.lent = True
            try:
                while first.reader.calls and not first.slow:
                    self._first_changed.clear()
                    await self._first_changed.wait()
                if first.slow:
                    # It may hang, so it stays as one of the extra readers.
                    first.lent, self._machine.reader = False, first.reader.another()
                    first = _PooledReader(self._machine.reader, lent=True)
                    self._members.insert(0, first)
                self._unwatch(first)
                # Not as the user who asked, since a reader that it starts serves everyone.
                with owners.on_behalf_of(os.geteuid()):
                    await asyncio.to_thread(self._machine.discover)
            finally:
                first.lent = False
                self._advance()

    def _advance(self) -> None:
        """Sends what can be sent, and sees to it that the readers are looked at again."""
        for _ in range(len(self._unsent)):
            request = self._unsent.popleft()
            if request.done:
                continue
            if (refusal := self._machine.refusal(request.device)) is not None:
                self._finish(request, refusal)
            elif (member := self._choose(request)) is None:
                self._unsent.append(request)
            else:
                self._send(request, member)
        busy = self._unsent or self._discovering.locked() or any(one.reader.calls for one in self._members)
        if self._retired and not busy:
            for member in self._members:
                self._close(member)
            del self._members[1:]
        elif self._timer is None and (busy or len(self._members) > 1):
            self._timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._look)

    def _choose(self, request: _CardRequest) -> _PooledReader | None:
        # A card that has yet to answer would hold up a second reader too.
        if any(one.slow and one.owed and one.owed[0][0].card == request.card for one in self._members):
            return None
        waits = {
            one: sum(self._seconds.get(owed.device.uuid, 0) for owed, _ in one.owed)
            for one in self._members
            if not (one.slow or one.warming or one.lent or len(one.owed) >= _MOST_CALLS)
        }
        if not waits:
            if time.monotonic() - request.made_at >= _SLOW_SECONDS:
                self._grow(request.device.vendor)
            return None
        if request.group.member in waits and waits[request.group.member] < _LONG_WAIT:
            return request.group.member
        member = next((one for one in waits if waits[one] < _SHORT_WAIT), None)
        if member is None:
            member = min(waits, key=waits.__getitem__)
            self._note_wait(waits[member], request.device.vendor)
        request.group.member = member
        return member

    def _send(self, request: _CardRequest, member: _PooledReader) -> None:
        try:
            member.owed.append((request, self._machine.send_read(request.device, member.reader)))
        except OSError as error:
            self._finish(request, Reading(fault=f"cannot start a process to read it: {error.strerror}"))
        member.used_at = time.monotonic()
        self._watch(member)

    def _note_wait(self, seconds: float, vendor: str) -> None:
        if time.monotonic() - self._waited_since > 1:
            self._waited, self._waited_since = 0, time.monotonic()
        self._waited += seconds
        if self._waited > _WORTH_A_READER:
            self._waited = 0
            self._grow(vendor)

    def _grow(self, vendor: str) -> None:
        """One at a time, and not while a driver starts, which a second process would only slow."""
        starting = any(one.warming or (one.reader.calls and one.reader.starting) for one in self._members)
        if not starting and len(self._members) < _MOST_READERS and time.monotonic() >= self._grow_from:
            member = _PooledReader(self._machine.reader.another(), warming=True, used_at=time.monotonic())
            try:
                member.reader.send(vendor, Vendor.count)
            except OSError:
                self._grow_from = time.monotonic() + _IDLE_SECONDS
                return
            self._members.append(member)
            self._watch(member)

    def _hear(self, member: _PooledReader, action: Callable[[], None]) -> None:
        action()
        reader = member.reader
        while member.owed and member.owed[0][1].done:
            request, call = member.owed.popleft()
            member.slow, self._seconds[request.device.uuid] = False, call.seconds
            if not request.done:
                self._finish(request, self._machine.reading_from(request.device, call))
        if reader.connection is None:
            self._close(member)
            self._unsent += [request for request, _ in member.owed]
            member.owed.clear()
            if member.warming:
                self._grow_from = time.monotonic() + _IDLE_SECONDS
            if member is not self._members[0]:
                self._members.remove(member)
        if not reader.calls:
            member.slow = member.warming = False
            if member is self._members[0]:
                self._first_changed.set()
        self._advance()

    def _look(self) -> None:
        self._timer, now = None, time.monotonic()
        for member in list(self._members):
            reader = member.reader
            if member.connection is None:
                continue
            if not reader.calls:
                if member is not self._members[0] and now - member.used_at > _IDLE_SECONDS:
                    self._close(member)
                    self._members.remove(member)
            elif now >= reader.deadline and not _is_readable(member.watched):
                self._hear(member, reader.expire)
            elif now - reader.busy_since >= _SLOW_SECONDS and not (member.slow or reader.starting):
                member.slow = True
                self._first_changed.set()
                self._unsent += [request for request, call in member.owed if call is not reader.calls[0]]
        self._advance()

    def _finish(self, request: _CardRequest, reading: Reading) -> None:
        request.done, group = True, request.group
        if not group.finished.done():
            try:
                group.arrived(request.device, reading)
            except Exception as error:
                group.finished.set_exception(error)
                return
            group.left -= 1
            if not group.left:
                group.finished.set_result(None)

    def _watch(self, member: _PooledReader) -> None:
        """Through a descriptor of our own, since a reader closes and replaces its own when its process ends."""
        if (connection := member.reader.connection) is not member.connection:
            self._unwatch(member)
            if connection is not None:
                member.connection, member.watched = connection, os.dup(connection.fileno())
                asyncio.get_running_loop().add_reader(
                    member.watched, self._hear, member, member.reader.receive
                )

    def _unwatch(self, member: _PooledReader) -> None:
        if member.connection is not None:
            asyncio.get_running_loop().remove_reader(member.watched)
            os.close(member.watched)
            member.connection = None

    def _close(self, member: _PooledReader) -> None:
        self._unwatch(member)
        member.reader.close(0)


def _is_readable(descriptor: int) -> bool:
    """If the daemon itself was held up, the answer may have come long ago."""
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    return bool(waiting.poll(0))
