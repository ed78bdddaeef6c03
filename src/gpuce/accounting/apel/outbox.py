"""Hands messages to SSM exactly once, whenever the process is killed.

A message is first written where SSM does not look. One commit then records it as pending, together with what
it publishes. Last, it is renamed into the queue. So a pending message that is gone was delivered, and a
staged one that is not pending was never promised.
"""

from __future__ import annotations

import os
import random
import shutil
import stat
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress

from gpuce.accounting.apel.records import PER_MESSAGE, message
from gpuce.accounting.apel.server import Record
from gpuce.store.accounts.published import Published
from gpuce.system.disk import sync_folder

LAYOUTS = ("dirq", "directory")


class Outbox:
    """`owner` tells our staged messages from another state folder's. `queues` has a folder for each kind of record."""

    def __init__(self, published: Published, owner: str, layout: str, queues: Mapping[str, str]) -> None:
        self.counts = dict.fromkeys(queues, 0)
        self._queues = queues
        self._waiting: dict[str, list[Record]] = {kind: [] for kind in queues}
        self._published = published
        self._layout = layout
        # Not a `.tmp` file in the queue, which SSM would delete after five minutes.
        self._staging = f".gpuce-{zlib.crc32(os.fsencode(owner)):08x}"

    def add(self, kind: str, records: Iterable[Record]) -> None:
        """This and `flush` belong in the transaction that records what they publish."""
        for record in records:
            self.counts[kind] += 1
            self._waiting[kind].append(record)
            if len(self._waiting[kind]) == PER_MESSAGE:
                self._stage(kind)

    def flush(self) -> None:
        for kind in self._queues:
            if self._waiting[kind]:
                self._stage(kind)

    def deliver(self) -> int:
        """All that is pending, an earlier run's too. Returns how many messages that was."""
        delivered = 0
        with self._published.transaction():
            folders = {os.path.join(queue, self._staging) for queue in self._queues.values()}
            for staged, layout in self._published.pending():
                folders.add(os.path.dirname(staged))
                if os.path.exists(staged):
                    _enqueue(staged, os.path.dirname(os.path.dirname(staged)), layout)
                    delivered += 1
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
            self._published.clear_pending()
        return delivered

    def _stage(self, kind: str) -> None:
        queue, text = self._queues[kind], message(kind, self._waiting[kind])
        self._waiting[kind] = []
        folder = os.path.join(queue, self._staging)
        if kind == "accelerators" and not os.path.exists(queue):
            _make_for_sender(queue)
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, os.urandom(8).hex())
        with open(
            path, "x", encoding="ascii", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            _open_to_sender(file.fileno(), os.stat(queue))
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        for parent in folder, queue:
            sync_folder(parent)
        self._published.add_pending(path, self._layout)


def _open_to_sender(descriptor: int, queue: os.stat_result) -> None:
    """A message names users' subjects. SSM deletes what it sends, so it is among those who may write to the queue."""
    _give_to_owner_of(queue, descriptor)
    # dirq locks a message with a hard link, which Linux allows only to those who may write to the file.
    group = 0o060 if queue.st_mode & stat.S_IWGRP else 0
    others = 0o006 if queue.st_mode & stat.S_IWOTH else 0
    os.fchmod(descriptor, 0o600 | group | others)


def _make_for_sender(folder: str) -> None:
    """SSM must be able to write to a subfolder, so it gets its parent's owner and mode."""
    os.makedirs(folder, exist_ok=True)
    parent = os.stat(os.path.dirname(folder))
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(descriptor).st_uid == os.geteuid():
            os.fchmod(descriptor, stat.S_IMODE(parent.st_mode) | stat.S_IRWXU)
            _give_to_owner_of(parent, descriptor)
    finally:
        os.close(descriptor)


def _give_to_owner_of(folder: os.stat_result, descriptor: int) -> None:
    # Only root can give a file away, but anyone can give it to a group of their own.
    for uid, gid in (-1, folder.st_gid), (folder.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, uid, gid)


def _enqueue(staged: str, queue: str, layout: str) -> None:
    while True:
        seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
        folder = os.path.join(queue, f"{seconds - seconds % 60:08x}") if layout == "dirq" else queue
        path = os.path.join(folder, f"{seconds:08x}{microseconds:05x}{random.randrange(16):x}")
        if not os.path.lexists(path):
            break
    if folder != queue:
        _make_for_sender(folder)
    os.rename(staged, path)
    for parent in {folder, queue}:
        sync_folder(parent)
