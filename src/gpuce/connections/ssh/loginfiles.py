"""The files that go with a login: its master's socket, its lock, and the note that it was refused."""

from __future__ import annotations

import fcntl
import hashlib
import os
import pwd
import socket
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from gpuce.connections.backoff import Backoff
from gpuce.connections.ssh.failures import WOULD_PROMPT
from gpuce.home import Home

# A server allows ten commands on one login, unless it is set otherwise.
_MOST_MASTERS = 8


class LoginFiles:
    """All of a user's processes that share a state folder find the same ones for the same `identity`."""

    def __init__(self, identity: str, environ: Mapping[str, str]) -> None:
        # Pretending makes it the user's own state folder, even on a machine that has a system daemon.
        self._folder = os.path.join(Home({**environ, "GPUCE_PRETEND": "1"}).base, "ssh")
        self._name = hashlib.sha256(os.fsencode(f"{self._folder} {identity}")).hexdigest()[:20]
        self._refusal = f"{self._folder}/{self._name}.refused"

    def sockets(self) -> list[str]:
        """ssh takes no path over 86 bytes on a Mac, and $TMPDIR may differ between a command and the daemon."""
        folder = f"/tmp/gpuce-ssh-{os.geteuid()}"
        with suppress(OSError):
            os.mkdir(folder, 0o700)
        if not _is_private(folder):
            folder = self._made_folder()
        return [f"{folder}/{self._name}.{number}" for number in range(_MOST_MASTERS)]

    @contextmanager
    def lock(self, seconds: float) -> Iterator[bool]:
        """Gives False if another login has been under way for all that time."""
        backoff = Backoff(0.01, 0.2, seconds)
        with open(f"{self._made_folder()}/{self._name}.lock", "a") as file:
            while not (is_ours := _try_lock(file.fileno())) and backoff.pause():
                pass
            yield is_ours

    def refusal(self) -> str | None:
        try:
            with open(self._refusal, errors="replace") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def note_refusal(self, message: str) -> bool:
        """On a full disk the note may be empty, or missing."""
        with suppress(OSError), open(self._refusal, "w", errors="replace") as file:
            file.write(message)
        return os.path.exists(self._refusal)

    def lift_refusal(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._refusal)

    def settings_without_prompts(self, connect_seconds: int) -> str:
        """For `ssh -F`. Unlike an option on the command line, such a file also reaches the ssh for a jump host."""
        own = os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".ssh", "config")
        return self._write(
            f"{self._name}.config",
            f'BatchMode yes\nLogLevel INFO\nConnectTimeout {connect_seconds}\nInclude "{own}"\n'
            "Include /etc/ssh/ssh_config\n",
        )

    def askpass(self) -> str:
        """It ends the ssh that asks, such as that of a ProxyCommand, which would go on to send empty passwords."""
        return self._write(
            f"{self._name}.askpass", f"#!/bin/sh\necho '{WOULD_PROMPT}' >&2\nkill -KILL $PPID\n"
        )

    def _write(self, name: str, text: str) -> str:
        """Only under the lock."""
        path = f"{self._made_folder()}/{name}"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
            file.write(os.fsencode(text))
        return path

    def _made_folder(self) -> str:
        for folder in os.path.dirname(self._folder), self._folder:
            os.makedirs(folder, 0o700, exist_ok=True)
        return self._folder


def is_listening(path: str) -> bool:
    """Whether a master runs there. Its link may be cut all the same."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError as error:
            return isinstance(error, TimeoutError | BlockingIOError)
        return True


def _is_private(folder: str) -> bool:
    """Anyone can make a name in /tmp, and a master's socket is as good as a login."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # The file system has no locks.
    return True
