"""`--isolate`: the node's other accelerators cannot be opened, whatever the job does to its variables.

Root denies them in a cgroup. Other users get a /dev without them, in namespaces of the job's own.
Either is tried out on a child before the program is started.
"""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpuce.devices.nodes import accelerator_nodes, other_nodes
from gpuce.shepherd import cgroups
from gpuce.shepherd.environment import confine
from gpuce.shepherd.steps import Failure, Step
from gpuce.shepherd.undo import Undo
from gpuce.system import tree

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC = 0x1, 0x20, 0x1000, 0x4000
_MS_UNBINDABLE, _MS_PRIVATE, _MS_SLAVE = 0x20000, 0x40000, 0x80000
_REAL_DEV = "/dev/.real"
_libc = ctypes.CDLL(None, use_errno=True)


class Isolation(Step):
    _undo: Undo | None = None
    _enter: Callable[[], None] | None = None

    def begin(self) -> None:
        variables = dict(self.attempt.variables)
        try:
            self._isolate()
        except Failure:
            if "isolate" in self.attempt.order["spec"]:
                raise
            # It was only the site's wish, and `gpuce doctor` tells the site.
            self.attempt.variables = variables
            self.end()

    def _isolate(self) -> None:
        attempt, order = self.attempt, self.attempt.order
        if "isolate" in order["spec"]:
            self._warn_of_one_file_for_all()
        if "image" in order["spec"]:
            return  # A container has only its own devices anyway.
        cards = {device["pci"] for device in order["devices"]}
        denied = other_nodes(accelerator_nodes(), order["grant"]["nodes"], cards)
        if denied or "isolate" in order["spec"]:
            confine(attempt)
        if not denied or ("cgroup" in order and "isolate" not in order):
            return
        if os.geteuid() == 0 and (group := cgroups.child_path(f"gpuce-{order['token']}")):
            self._undo = Undo(attempt, cgroups.remove, group)
            if _attempt(lambda: cgroups.create(group, denied)) == 0:
                self._enter = lambda: cgroups.join(group)
        self._enter = self._enter or (lambda: _hide(denied))
        attempt.child_setup.append(self._enter)
        if refusal := _try_out(self._enter, denied):
            raise Failure("not_started", refusal)

    def end(self) -> None:
        if self._enter:
            self.attempt.child_setup.remove(self._enter)
        if self._undo:
            self._undo.now()
        self._enter = self._undo = None

    def _warn_of_one_file_for_all(self) -> None:
        order = self.attempt.order
        if "/dev/dxg" in order["grant"]["nodes"]:
            own = {device["uuid"] for device in order["devices"]}
            devices = self.attempt.shepherd.machine(order).discover()
            if any(device.vendor == "nvidia" and device.uuid not in own for device in devices):
                self.attempt.warn(
                    "it was not isolated: under WSL2 every card is reached through /dev/dxg, "
                    "so only CUDA_VISIBLE_DEVICES kept it from the others"
                )


def main() -> None:
    """Prints why this user could not isolate a job on this machine, if so."""
    if os.geteuid() != 0 or not cgroups.child_path("gpuce"):
        print(_try_out(lambda: _hide([os.devnull]), [os.devnull]) or "", end="")


def _hide(nodes: Sequence[str]) -> None:
    """The process keeps its user, and loses at `exec` the power to take the mounts away again."""
    user, group = os.geteuid(), os.getegid()
    tree.set_traceable(True)  # Otherwise a system daemon's shepherd could not write its own maps.
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0))
    if user:
        for name, line in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(line)
    _mount(None, "/", _MS_REC | _MS_SLAVE)
    descriptor = os.open("/dev", os.O_PATH)
    real = f"/proc/self/fd/{descriptor}"
    _mount("tmpfs", "/dev", 0, "tmpfs", "mode=755")
    # It lies on top of the real one, and must not be copied along with that.
    _mount(None, "/dev", _MS_UNBINDABLE)
    _mirror(real, "/dev", nodes)
    if not os.path.islink("/dev/ptmx") and os.path.exists("/dev/ptmx"):
        _keep_terminals(real, nodes)
    os.close(descriptor)
    _mount(None, "/dev", _MS_PRIVATE)
    # NVIDIA's libraries make a missing card's file anew, if they may.
    _mount(None, "/dev", _MS_REMOUNT | _MS_BIND | _MS_RDONLY)


def _mirror(real: str, folder: str, hidden: Sequence[str]) -> None:
    """Fills an empty folder with all that the real one has, except what is hidden."""
    for entry in os.scandir(real):
        path = f"{folder}/{entry.name}"
        if path in hidden:
            continue
        with suppress(FileNotFoundError):  # It was unplugged just now.
            if entry.is_symlink():
                os.symlink(os.readlink(entry), path)
            elif any(node.startswith(f"{path}/") for node in hidden):
                os.mkdir(path)
                _mirror(entry.path, path, hidden)
            else:
                os.mkdir(path) if entry.is_dir() else os.mknod(path)
                _mount(entry.path, path, _MS_BIND | _MS_REC)


def _keep_terminals(real: str, hidden: Sequence[str]) -> None:
    """The kernel makes a terminal only through a `ptmx` that is on one mount with its `pts` folder."""
    os.mkdir(_REAL_DEV)
    _mount(f"{real}/.", _REAL_DEV, _MS_BIND | _MS_REC)
    for node in hidden:
        _mount("/dev/full", _REAL_DEV + node.removeprefix("/dev"), _MS_BIND)
    _call("umount", b"/dev/ptmx")
    os.unlink("/dev/ptmx")
    os.symlink(f"{_REAL_DEV}/ptmx", "/dev/ptmx")


def _mount(
    source: str | None, target: str, flags: int, kind: str | None = None, data: str | None = None
) -> None:
    texts = [text and os.fsencode(text) for text in (source, target, kind, data)]
    _call("mount", *texts[:3], ctypes.c_ulong(flags), texts[3])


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
    """ROCm passes over a card that gives one of these errors. After any other it finds no card at all."""
    return _attempt(lambda: os.open(node, os.O_RDONLY | os.O_NONBLOCK)) in (errno.EPERM, errno.ENOENT)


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
