"""Seeing one login through, with or without a person at the terminal."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL, PIPE

from gpuce.connections.answers import plain
from gpuce.connections.ssh.failures import MOST_COMPLAINTS, is_chatter
from gpuce.connections.ssh.wire import Selector


def can_prompt(environ: Mapping[str, str]) -> bool:
    """With nobody to ask, ssh would send empty passwords."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        has_screen = any(map(environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
        return "SSH_ASKPASS" in environ and (has_screen or environ.get("SSH_ASKPASS_REQUIRE") == "force")
    return True


def log_in_quietly(command: list[str], environ: Mapping[str, str], seconds: float) -> tuple[int, bytes]:
    """Returns ssh's status and its complaints."""
    deadline, complaints = time.monotonic() + seconds, b""
    with _started(command, environ, start_new_session=True) as ssh:
        for data in _errors_of(ssh):
            complaints = (complaints + data)[-MOST_COMPLAINTS:]
            if time.monotonic() > deadline and ssh.poll() is None:
                os.killpg(ssh.pid, signal.SIGKILL)
                raise subprocess.TimeoutExpired(command, seconds)
        return ssh.wait(), complaints


def log_in_with_prompts(
    command: list[str], environ: Mapping[str, str], is_indirect: bool
) -> tuple[int, bytes]:
    """Likewise, but it takes as long as the person does, and shows them the host's banner and instructions.

    The ssh for a jump host lasts as long as the master, and stays in the process group that it began in. In ours,
    it would end at the first Ctrl-C. So such a login gets a group of its own, and the loan of the terminal.
    """
    is_apart = is_indirect and _has_terminal()
    complaints = unshown = b""
    with ExitStack() as stack:
        ssh = stack.enter_context(_started(command, environ, process_group=0 if is_apart else None))
        if is_apart:
            stack.enter_context(_terminal_lent(ssh.pid))
        for data in _errors_of(ssh):
            complaints = (complaints + data)[-MOST_COMPLAINTS:]
            *lines, unshown = (unshown + data).split(b"\n")
            for line in lines:
                text = line.decode(errors="replace").rstrip("\r")
                # ssh signs the words with which it gives up, and our own message has those.
                if not (is_chatter(text) or text.startswith("ssh: ")):
                    print(plain(text), file=sys.stderr, flush=True)
            if is_apart:
                # It may have asked before the loan, and no shell would undo a Ctrl-Z.
                with suppress(OSError):
                    os.killpg(ssh.pid, signal.SIGCONT)
        if ssh.wait() == -signal.SIGINT:
            raise KeyboardInterrupt
        return ssh.returncode, complaints


@contextmanager
def _started(
    command: list[str],
    environ: Mapping[str, str],
    start_new_session: bool = False,
    process_group: int | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        command,
        stdin=DEVNULL,
        stdout=DEVNULL,
        stderr=PIPE,
        env=environ,
        cwd="/",
        start_new_session=start_new_session,
        process_group=process_group,
    ) as ssh:
        try:
            yield ssh
        finally:
            ssh.terminate()


def _errors_of(ssh: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Often empty. The master may keep the pipe open, so it is ssh's exit that ends them."""
    assert ssh.stderr is not None
    with Selector() as selector:
        selector.register(ssh.stderr, selectors.EVENT_READ)
        while ssh.poll() is None:
            if not selector.select(0.02):
                yield b""
            elif data := os.read(ssh.stderr.fileno(), MOST_COMPLAINTS):
                yield data
            else:
                return
        if selector.select(0):
            yield os.read(ssh.stderr.fileno(), MOST_COMPLAINTS)


def _has_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            # A group outside our PID namespace is 0, and could not get the terminal back.
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp() != 0
    except OSError:
        return False


@contextmanager
def _terminal_lent(group: int) -> Iterator[None]:
    # That signal would stop us for writing to the terminal meanwhile, and for taking it back.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    with open("/dev/tty", "rb", buffering=0) as terminal:
        try:
            os.tcsetpgrp(terminal.fileno(), group)
            yield
        finally:
            os.tcsetpgrp(terminal.fileno(), os.getpgrp())
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
