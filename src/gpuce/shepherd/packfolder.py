"""A pack's folder, through which a daemon gives orders to whichever allocation is free first.

It has a file for each batch that may still have orders to take. The file's name says which batch, and its length says
how many bytes of the batch's orders have been taken. A length is read and set in one step, even over NFS, and takes no
room. It only spares the takers a search, since each attempt's mark decides who has it.
A purge deletes a job's marks, so one that is void is first moved beside this folder.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import BinaryIO

from gpuce.model.attempt import Order
from gpuce.shepherd import files
from gpuce.system import disk

# While it is there, the daemon has further jobs at hand.
_MORE = "more"
_PURGED = "purged"
_BATCH = re.compile(r"[0-9]{18}\.(\w+)")


def add_batch(folder: str, first_job: int, tag: str, is_last: bool) -> None:
    """The batch's own folder, named by its tag, is beside the pack's."""
    os.makedirs(folder, exist_ok=True)
    for name in [f"{first_job:018}.{tag}"] + [_MORE] * (not is_last):
        os.close(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
    if is_last:
        with suppress(FileNotFoundError):
            os.unlink(f"{folder}/{_MORE}")
    disk.sync_folder(folder)
    disk.sync_folder(os.path.dirname(folder))


def remove_batches(folder: str, but: Collection[str]) -> None:
    """Attempts that had to be closed without their marks have left orders in them."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if (batch := _BATCH.fullmatch(entry.name)) and batch[1] not in but:
                with suppress(FileNotFoundError):
                    os.unlink(entry.path)


def bar_for_good(submission_folder: str, job: int, serial: int, attempt_files: str) -> None:
    """Before an attempt's files are deleted. Its order may be still to come."""
    if files.void(attempt_files):
        os.rename(attempt_files + files.MARK, f"{submission_folder}/{_PURGED}.{job}.{serial}")


class WaitingOrders:
    """One taker's view of them, in the order of their jobs."""

    def __init__(self, folder: str) -> None:
        self.are_more_coming = False
        self._folder = folder
        self._finished: set[str] = set()
        self._batch = ""
        self._orders: BinaryIO | None = None
        # Where the first order begins and ends.
        self._start = self._end = 0

    def first(self) -> Order | None:
        """The first that no other is known to have taken."""
        while orders := self._orders or self._open_batch():
            with suppress(FileNotFoundError), open(path := f"{self._folder}/{self._batch}", "rb") as taken:
                if (length := os.fstat(taken.fileno()).st_size) < self._start:
                    self._set_length()  # A slower taker has set it back.
                self._start = max(self._start, length)
                orders.seek(self._start)
                if line := orders.readline():
                    self._end = self._start + len(line)
                    order: Order = json.loads(line)
                    if not self._is_purged(order):
                        return order
                    self.drop_first()
                    continue
                os.unlink(path)
            orders.close()
            self._finished.add(self._batch)
            self._orders, self._start = None, 0
        return None

    def drop_first(self) -> None:
        """It has a mark, whoever made that."""
        self._start = self._end
        self._set_length()

    def _set_length(self) -> None:
        with suppress(OSError):
            os.truncate(f"{self._folder}/{self._batch}", self._start)

    def _is_purged(self, order: Order) -> bool:
        job_and_serial = order["token"].partition(".")[2]
        return os.path.lexists(f"{os.path.dirname(self._folder)}/{_PURGED}.{job_and_serial}")

    def _open_batch(self) -> BinaryIO | None:
        names = os.listdir(self._folder)
        self.are_more_coming = _MORE in names
        for name in sorted(set(names) - self._finished):
            if batch := _BATCH.fullmatch(name):
                path = f"{os.path.dirname(self._folder)}/{batch[1]}/orders"
                self._batch, self._orders = name, open(path, "rb")  # noqa: SIM115
                return self._orders
        return None
