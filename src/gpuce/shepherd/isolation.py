"""`--isolate`: the node's other accelerators cannot be opened, whatever the job does to its variables.

Root denies them in a cgroup. Other users cover them with mounts that allow no devices, in namespaces of
the job's own. Either is tried out on a child before the program is started.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from collections.abc import Callable, Sequence
from glob import glob

from gpuce.shepherd import cgroups
from gpuce.shepherd.environment import confine
from gpuce.shepherd.steps import Failure, Step
from gpuce.shepherd.undo import Undo

# By name rather than by asking the drivers, so that a card which does not answer is hidden too.
_ACCELERATORS = "nvidia[0-9]*", "nvidia-caps/*", "kfd", "dri/*", "accel/*", "mic[0-9]*", "mic/*"
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_NODEV, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x4, 0x20, 0x1000, 0x4000, 0x80000
_libc = ctypes.CDLL(None, use_errno=True)


class Isolation(Step):
    _undo: Undo | None = None
    _enter: Callable[[], None] | None = None

    def begin(self) -> None:
        attempt, order = self.attempt, self.attempt.order
        if "image" in order["spec"]:
            return  # A container has only its own devices anyway.
        confine(attempt)
        if not (denied := _other_nodes(order["grant"]["nodes"])):
            return
        if os.geteuid() == 0 and (group := cgroups.child_path(f"gpuce-{order['token']}")):
            self._undo = Undo(attempt, cgroups.remove, group)
            if _attempt(lambda: cgroups.create(group, denied)) == 0:
                self._enter = lambda: cgroups.join(group)
        self._enter = self._enter or (lambda: _cover(denied))
        attempt.child_setup.append(self._enter)
        if refusal := _try_out(self._enter, denied):
            raise Failure("not_started", refusal)

    def end(self) -> None:
        if self._enter:
            self.attempt.child_setup.remove(self._enter)
        if self._undo:
            self._undo.now()


def main() -> None:
    """Prints why this user could not isolate a job on this machine, if so."""
    if os.geteuid() != 0 or not cgroups.child_path("gpuce"):
        print(_try_out(lambda: _cover([os.devnull]), [os.devnull]) or "", end="")


def _other_nodes(granted: Sequence[str]) -> list[str]:
    own = {os.stat(node).st_rdev for node in granted if os.path.exists(node)}
    found = {path: os.lstat(path) for pattern in _ACCELERATORS for path in glob("/dev/" + pattern)}
    return [path for path, node in found.items() if stat.S_ISCHR(node.st_mode) and node.st_rdev not in own]


def _cover(nodes: Sequence[str]) -> None:
    """The process keeps its user, and loses at `exec` the power to take the mounts away again."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0))
    if user:
        for name, line in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(line)
    _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
    for node in map(os.fsencode, nodes):
        # A user may not clear these flags, and `mount` numbers them as `statvfs` does.
        kept = os.statvfs(node).f_flag & (os.ST_RDONLY | os.ST_NOSUID | os.ST_NOEXEC)
        _call("mount", node, node, None, _MS_BIND, None)
        _call("mount", None, node, None, _MS_REMOUNT | _MS_BIND | _MS_NODEV | kept, None)


def _try_out(enter: Callable[[], None], nodes: Sequence[str]) -> str | None:
    """Returns why a process that calls `enter` would not be kept from the nodes, if so."""
    if (child := os.fork()) == 0:
        number = errno.EINVAL
        try:
            number = _attempt(enter) or (0 if all(map(_is_denied, nodes)) else errno.ENOTSUP)
        finally:
            os._exit(number)
    if not (status := os.waitpid(child, 0)[1]):
        return None
    return (
        f"cannot isolate a job on {os.uname().nodename} ({os.strerror(os.WEXITSTATUS(status))}): it takes root "
        "or unprivileged user namespaces. Allow those, use a container, or leave out --isolate"
    )


def _is_denied(node: str) -> bool:
    return _attempt(lambda: os.open(node, os.O_RDONLY | os.O_NONBLOCK)) in (errno.EPERM, errno.EACCES)


def _attempt(action: Callable[[], object]) -> int:
    """The error's number, or 0."""
    try:
        action()
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0


def _call(function: str, *arguments: object) -> None:
    if getattr(_libc, function)(*arguments):
        raise OSError(ctypes.get_errno(), function)
