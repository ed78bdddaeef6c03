"""Taking turns with other users' queues.

A waiter binds `UUID/next`, which every claimant must pass, and connects to the claim to be woken.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable, Collection

from gpuce.devices import claims
from gpuce.model.device import Device

# A turn that is not used within this long is ignored, so a waiter that hangs or needs more blocks nobody.
TURN_SECONDS = 1.0


class Turns:
    """`released` is called when something has changed, with the devices that another queue has left."""

    def __init__(self, released: Callable[[list[str]], None]) -> None:
        # The devices that another queue holds or has the next turn on, with the reason.
        self.elsewhere: dict[str, str] = {}
        self._released = released
        self._turns: dict[str, socket.socket] = {}
        self._watches: dict[str, tuple[socket.socket | None, asyncio.TimerHandle | None]] = {}
        self._deferring_since: dict[str, float] = {}

    def claim(self, devices: list[Device], share: int) -> list[socket.socket] | None:
        """All the claims, or none. A queue that was in the way is then in `elsewhere`."""
        uuids = sorted(device.uuid for device in devices)
        if any([self._is_others_turn(uuid) for uuid in uuids]):  # noqa: C419 (each must be looked at)
            return None
        taken = (
            claims.take_shares({one.uuid: one.memory_bytes or 0 for one in devices}, share)
            if share
            else claims.take_all(uuids)
        )
        for uuid in uuids:
            if taken is None:
                self.look(uuid)
                if uuid not in self.elsewhere and claims.is_bound(uuid):
                    self._note(uuid, uuid, "its claim is held by a process that does not answer", None, 0.25)
            else:
                self._deferring_since.pop(uuid, None)
                if turn := self._turns.pop(uuid, None):
                    turn.close()
        return taken

    def look(self, uuid: str) -> None:
        """Notes whether another queue holds a device that we do not."""
        if uuid not in self.elsewhere and (holder := claims.holder(uuid)):
            self._deferring_since.pop(uuid, None)
            self._watch(uuid, uuid, f"held by {holder}")

    def wait_for(self, uuids: Collection[str]) -> None:
        """Takes the next turn on these devices where it can, and gives up all others."""
        for uuid in self._turns.keys() - uuids:
            self._turns.pop(uuid).close()
        for uuid in sorted(set(uuids) - self._turns.keys()):
            if turn := claims.take(f"{uuid}/next"):
                self._turns[uuid] = turn

    def _is_others_turn(self, uuid: str) -> bool:
        if uuid in self._turns or claims.holder(f"{uuid}/next") is None:
            self._deferring_since.pop(uuid, None)
            return False
        self.look(uuid)
        if uuid in self.elsewhere:
            return True
        left = self._deferring_since.setdefault(uuid, time.monotonic()) + TURN_SECONDS - time.monotonic()
        if left > 0:
            self._watch(uuid, f"{uuid}/next", "it is another user's turn", left)
        return left > 0

    def _watch(self, uuid: str, name: str, reason: str, timeout: float | None = None) -> None:
        try:
            connection = claims.watch(name)
            timeout = timeout if connection else 0
        except BlockingIOError:
            connection, timeout = None, timeout or 0.5
        self._note(uuid, name, reason, connection, timeout)

    def _note(
        self, uuid: str, name: str, reason: str, connection: socket.socket | None, timeout: float | None
    ) -> None:
        """The device is `elsewhere` until the connection closes or the time is up."""
        loop = asyncio.get_running_loop()
        if connection is not None:
            loop.add_reader(connection.fileno(), self._forget, uuid, name)
        timer = None if timeout is None else loop.call_later(timeout, self._forget, uuid, name)
        self.elsewhere[uuid], self._watches[uuid] = reason, (connection, timer)

    def _forget(self, uuid: str, name: str) -> None:
        connection, timer = self._watches.pop(uuid)
        if connection is not None:
            asyncio.get_running_loop().remove_reader(connection.fileno())
            connection.close()
        if timer is not None:
            timer.cancel()
        del self.elsewhere[uuid]
        # Its holder may only have drained its connections, or have passed it straight on.
        self.look(uuid)
        self._released([uuid] if name == uuid and uuid not in self.elsewhere else [])
