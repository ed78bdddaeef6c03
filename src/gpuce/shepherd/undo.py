"""Undoing a change to the node, such as a compute mode or a container, whatever is killed.

The shepherd undoes it when the job ends. If the shepherd is killed, a guardian process does, and holds the
job's claims until then. If both are, a note on the node's disk is left for the daemon or for a later job.
The two hold a lock on the note, so one that can be locked has been abandoned.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpuce.model.loading import load
from gpuce.system import tree

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt


class Undo:
    """Made before the change. `action` is a module's function that takes `facts` and returns complaints.

    It must do no harm if the change was never made. A change to `devices` is left to a job that has one.
    """

    def __init__(
        self, attempt: Attempt, action: Callable[[Any], list[str]], facts: Any, devices: Sequence[str] = ()
    ) -> None:
        self._attempt, self._action, self._facts = attempt, action, facts
        self._path = f"{_folder()}/{attempt.order['token']}-{action.__name__}"
        self._kept = [claim.fileno() for claim in attempt.claims]
        self._opened: list[int] = []
        try:
            self._write({"action": [action.__module__, action.__name__], "facts": facts, "devices": devices})
        except OSError as error:
            attempt.warn(f"cannot note in {_folder()} what to undo after a crash: {error.strerror}")
        self._guardian = self._start_guardian()
        self._birth = tree.birth(self._guardian)

    def now(self) -> None:
        for complaint in self._action(self._facts):
            self._attempt.warn(complaint)
        self.forget()

    def forget(self) -> None:
        """There is nothing left to undo."""
        _remove(self._path)
        if tree.birth(self._guardian) == self._birth:
            os.kill(self._guardian, signal.SIGKILL)
            os.waitpid(self._guardian, 0)
        for descriptor in self._opened:
            os.close(descriptor)

    def _write(self, note: dict[str, Any]) -> None:
        os.makedirs(_folder(), 0o700, exist_ok=True)
        if not _is_ours(_folder()):
            raise PermissionError(0, "the folder is another user's, or open to others")
        descriptor = os.open(self._path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._opened.append(descriptor)
        self._kept.append(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with open(descriptor, "w", closefd=False) as file:
            json.dump({**note, "boot": tree.boot_id(), "namespace": _namespace()}, file)
        os.rename(self._path + ".new", self._path)

    def _start_guardian(self) -> int:
        lifeline, our_end = os.pipe()
        ready, its_end = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                tree.name_this_process("gpuce-guardian")
                signal.set_wakeup_fd(-1)
                _close_all_but([lifeline, *self._kept])
                os.read(lifeline, 1)
                self._see_out_survivors()
                self._action(self._facts)
                _remove(self._path)
            finally:
                os._exit(0)
        os.close(lifeline)
        os.close(its_end)
        # Until it has its name, it would be taken for one of the job's processes.
        os.read(ready, 1)
        os.close(ready)
        self._opened.append(our_end)
        return pid

    def _see_out_survivors(self) -> None:
        """SIGTERM comes from the daemon or the batch system. A second one could spoil a checkpoint."""
        order = self._attempt.order
        kill_at = time.monotonic() + order["grace"] + 1
        while (left := tree.survivors(order["token"], None)) and time.monotonic() < kill_at:
            time.sleep(0.1)
        tree.send(left, signal.SIGKILL)


def recover(devices: Sequence[str]) -> list[str]:
    """Undoes what this user's killed attempts left on the node, for a job that holds `devices`."""
    notes = _abandoned("", wait=False, devices=set(devices))
    return [complaint for path, note in notes for complaint in _act(path, note)]


def settle(token: str) -> list[str]:
    """Returns once the changes of an attempt whose shepherd is gone have been undone."""
    return [complaint for path, note in _abandoned(token + "-", wait=True) for complaint in _act(path, note)]


def main() -> None:
    """`settle`, for a daemon that is not the job's owner."""
    for complaint in settle(sys.argv[1]):
        print(complaint)


def _abandoned(
    prefix: str, wait: bool, devices: set[str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each note is locked until the next is asked for. With `devices`, those about other devices are left out."""
    for name in os.listdir(_folder()) if _is_ours(_folder()) else ():
        if not name.startswith(prefix) or name.endswith(".new"):
            continue
        path = f"{_folder()}/{name}"
        try:
            with open(path) as file:
                note = json.load(file)
                is_outdated = note["boot"] != tree.boot_id()
                is_anothers = devices is not None and note["devices"] and devices.isdisjoint(note["devices"])
                if is_anothers and not is_outdated:
                    continue  # Even a moment's lock could make the job that has them pass it over.
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if is_outdated:
                    _remove(path)
                elif note["namespace"] == _namespace() and os.path.exists(path):
                    yield path, note
        except (BlockingIOError, FileNotFoundError):
            pass
        except ValueError:
            _remove(path)  # Cut short by a power failure, which has undone everything.


def _act(path: str, note: dict[str, Any]) -> list[str]:
    try:
        return list(load(":".join(note["action"]))(note["facts"]))
    except Exception as error:
        return [f"cannot clear up after a killed job: {error!r}"]
    finally:
        _remove(path)


def _folder() -> str:
    # Not the state folder, which a batch node may lack, or share with other nodes.
    return f"/var/tmp/gpuce-undo-{os.geteuid()}"


def _is_ours(folder: str) -> bool:
    """A note names code to run, so nobody else may be able to write one."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _close_all_but(kept: list[int]) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for stream in 0, 1, 2:
        os.dup2(null, stream)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            os.closerange(descriptor, descriptor + 1)
