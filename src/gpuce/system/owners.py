"""Acting as a job's owner. Only a daemon that root runs changes anything; for any other, all this is a no-op.

Work is done on behalf of a user, which is a context variable. A thread from `OwnerPool` opens files as
that user, and `spawn_options` starts a program as them. The change is to the thread's file-system ids
alone, so the user gains no right to signal or trace the daemon.
"""

from __future__ import annotations

import ctypes
import errno
import os
import pwd
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from gpuce.system.variables import passed_on

T = TypeVar("T")
# The C library's setgroups changes every thread, so the system call is made directly.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81, "s390x": 206}
_OPENAT2, _AT_FDCWD, _RESOLVE_NO_MAGICLINKS = 437, -100, 2
_NO_GROUP = 65534
_libc = ctypes.CDLL(None, use_errno=True)
_behalf: ContextVar[int] = ContextVar("behalf")


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    home: str
    shell: str


def account(uid: int) -> Account:
    """Groups come from the system, never from a request, and are looked up anew every minute."""
    return _account(uid, int(time.monotonic() // 60))


@lru_cache(maxsize=1024)
def _account(uid: int, minute: int) -> Account:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return Account(uid, _NO_GROUP, (), str(uid), "/", "/bin/sh")
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(uid, entry.pw_gid, groups, entry.pw_name, entry.pw_dir, entry.pw_shell)


def current_uid() -> int:
    return _behalf.get(os.getuid())


def is_other(uid: int) -> bool:
    return os.geteuid() == 0 and uid != 0


@contextmanager
def on_behalf_of(uid: int) -> Iterator[None]:
    """For a coroutine: the threads that it waits for act as this user."""
    token = _behalf.set(uid)
    try:
        yield
    finally:
        _behalf.reset(token)


@contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """This thread opens files as the user. A coroutine must not await inside it."""
    before = _libc.setfsuid(-1) if os.geteuid() == 0 else uid
    with on_behalf_of(uid):
        if before == uid:
            yield
            return
        try:
            _open_files_as(account(uid))
            yield
        finally:
            _open_files_as(account(before))


class OwnerPool(ThreadPoolExecutor):
    """Each user has threads of their own, so one whose files hang holds up nobody else."""

    def __init__(self, threads: int, name: str = "") -> None:
        super().__init__(threads, name)
        self._others: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(threads, name))

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        uid = current_uid()

        def act() -> T:
            with acting_as(uid):
                return work(*arguments, **keywords)

        submit = self._others[uid].submit if is_other(uid) else super().submit
        return submit(copy_context().run, act)


def open_to_read(path: str, flags: int = os.O_RDONLY) -> int:
    """An opener for a path that a user named, which must not lead through /proc to what the daemon has open."""
    if is_other(current_uid()) and "\0" not in path:
        how = (ctypes.c_uint64 * 3)(flags | os.O_CLOEXEC, 0, _RESOLVE_NO_MAGICLINKS)
        size = ctypes.c_size_t(ctypes.sizeof(how))
        if (descriptor := _libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), how, size)) >= 0:
            return int(descriptor)
        if (number := ctypes.get_errno()) != errno.ENOSYS:  # The call came with Linux 5.6.
            raise OSError(number, os.strerror(number), path)
    return os.open(path, flags)


def spawn_options(uid: int) -> dict[str, Any]:
    """For `subprocess`, which sets the groups, then the gid, then the uid."""
    if not is_other(uid):
        return {}
    user = account(uid)
    return {"extra_groups": user.groups, "group": user.gid, "user": uid, "umask": 0o077}


def login_environment(uid: int, base: Mapping[str, str], also: tuple[str, ...] = ()) -> dict[str, str]:
    """The daemon's environment, made this user's. `also` has patterns for more variables than jobs need."""
    if not is_other(uid):
        return dict(base)
    user, environ = account(uid), passed_on(base, also)
    environ.pop("XDG_RUNTIME_DIR", None)
    return environ | {"HOME": user.home, "USER": user.name, "LOGNAME": user.name, "SHELL": user.shell}


def provide_folder(path: str, uid: int) -> None:
    """A folder that is the user's alone. Its parent stays root's, so it cannot be swapped for a link."""
    with acting_as(os.geteuid()):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        if is_other(uid):
            os.chown(path, uid, account(uid).gid, follow_symlinks=False)


@contextmanager
def filling(path: str, uid: int) -> Iterator[str]:
    """A new folder, which becomes the user's only once it is filled, so that they can put nothing in the way."""
    os.makedirs(path, 0o700, exist_ok=not is_other(uid))
    yield path
    if is_other(uid):
        for entry in [*os.scandir(path), path]:
            os.chown(entry, uid, account(uid).gid, follow_symlinks=False)


def remove_folder(path: str, uid: int) -> None:
    """One from `provide_folder`."""
    remove_tree(path, uid)
    with acting_as(os.geteuid()), suppress(OSError):
        os.rmdir(path)


def remove_tree(path: str, uid: int) -> None:
    """As much of it as the user may delete."""
    with acting_as(uid):
        try:
            shutil.rmtree(path, ignore_errors=True)
        except RecursionError:
            # `rm` can go to any depth.
            subprocess.run(["rm", "-rf", "--", path], stderr=subprocess.DEVNULL, **spawn_options(uid))


def _open_files_as(user: Account) -> None:
    groups = (ctypes.c_uint * len(user.groups))(*user.groups)
    failed = _libc.syscall(_SETGROUPS[os.uname().machine], len(groups), groups)
    _libc.setfsgid(user.gid)
    _libc.setfsuid(user.uid)
    # Those two report no error, but say what is in force when they are given an id that cannot be.
    if failed or (_libc.setfsuid(-1), _libc.setfsgid(-1)) != (user.uid, user.gid):
        raise PermissionError(f"cannot act as the user {user.name}")
