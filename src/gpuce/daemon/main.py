"""Becoming the daemon. Many may try at once, so the losers must find out before importing much."""

from __future__ import annotations

import os
import signal
import socket
import sys
from contextlib import suppress

from gpuce.connections.starting import locate, unusable
from gpuce.daemon.listeners import listen
from gpuce.daemon.lock import lock_queue
from gpuce.home import SYSTEM_LINK, SYSTEM_STATE, Home
from gpuce.model.errors import GpuceError, Refused
from gpuce.system import context, tree
from gpuce.system.interpreter import restore_locale
from gpuce.system.notify import take_notify_socket

_MAX_LOG_BYTES = 1 << 20


def main() -> None:
    """Standard error is a pipe to whoever started us. It gets the reason if we cannot serve."""
    tree.name_this_process("gpuce-daemon")
    restore_locale()
    own_context = context.capture()
    _shed_inheritance()
    home = Home()
    try:
        if (lock := lock_queue(home)) is not None:
            with lock:
                listeners = listen(home)
                from gpuce.daemon.lifetime import serve
                from gpuce.daemon.logout import leave_login

                # Inside a batch job, the daemon must end with that job.
                if "+" not in home.instance:
                    leave_login()
                serve(home, listeners, own_context, ready=lambda: _log_to(home.log))
    except GpuceError as error:
        print(error, file=sys.stderr)
    except OSError as error:
        print(unusable(home, error), file=sys.stderr)
    # Threads may be stuck in a driver or a scheduler's command, and there is nothing to save.
    sys.stderr.flush()
    os._exit(0)


def read_only_main() -> None:
    """Standard input is the socket of the one client, which cannot write the state folder."""
    tree.name_this_process("gpuce-daemon")
    _shed_inheritance()
    import asyncio

    from gpuce.daemon.readonly import serve_reads

    home, client = Home(), socket.socket(fileno=0)
    client.setblocking(False)
    try:
        locate(home)
        asyncio.run(serve_reads(home, client, ready=lambda: _log_to(os.devnull)))
    except (GpuceError, OSError) as error:
        print(f"cannot read the read-only state folder {home.base}: {error}", file=sys.stderr)


def serve_system(state: str | None) -> None:
    """The machine's one queue, in the foreground. A folder from GPUCE_SYSTEM is not made known to users."""
    if os.geteuid() != 0:
        raise Refused("only root can run the system daemon, since it starts jobs as their owners")
    take_notify_socket()
    published = state is not None or not os.environ.get("GPUCE_SYSTEM")
    os.environ["GPUCE_SYSTEM"] = os.path.abspath(state or os.environ.get("GPUCE_SYSTEM") or SYSTEM_STATE)
    for name in "GPUCE_HOME", "GPUCE_PRETEND":
        os.environ.pop(name, None)
    os.environ.setdefault("GPUCE_CONFIG", "/etc/gpuce/config.toml")
    tree.name_this_process("gpuce-daemon")
    os.chdir("/")
    # Users may pass through its folders to their own, and read nothing on the way.
    os.umask(0o066)
    home = Home()
    home.create()
    if os.stat(home.base).st_uid != 0 or os.stat(home.base).st_mode & 0o022:
        raise Refused(f"{home.base} must be root's, and writable by nobody else")
    if (lock := lock_queue(home)) is None:
        raise GpuceError(f"a system daemon serves {home.base} already")
    with lock:
        listeners = listen(home)
        if published:
            os.symlink(home.base, f"{SYSTEM_LINK}.{os.getpid()}")
            os.replace(f"{SYSTEM_LINK}.{os.getpid()}", SYSTEM_LINK)
        from gpuce.daemon.lifetime import serve

        serve(home, listeners, context.capture(), ready=lambda: None)


def _shed_inheritance() -> None:
    """Neither the daemon nor its jobs may keep anything of the client that happened to start it."""
    if os.fork():
        os._exit(0)
    os.setsid()
    # A session's leader would adopt the first terminal that it opened.
    if os.fork():
        os._exit(0)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.closerange(descriptor, descriptor + 1)
    os.chdir("/")
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    environ = context.outside_job(os.environ)
    os.environ.clear()
    os.environ.update(environ)


def _log_to(path: str) -> None:
    try:
        if os.path.exists(path) and os.path.getsize(path) > _MAX_LOG_BYTES:
            os.replace(path, path + ".old")
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 2)
    # On NFS, closing the log reports a write of an earlier daemon's that failed, also once there is room again.
    with suppress(OSError):
        os.close(log)
