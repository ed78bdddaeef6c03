"""Keeps a container alive after its shell script has exited, until what that left running has been judged.

Docker and Podman kill the rest when the first process exits. So the first is a few lines of the script's own
shell, which run the script as their child, and talk to the shepherd through two named pipes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress

from gpuce.shepherd.containers.runtime import ContainerPlan, Mount
from gpuce.system import tree

_SHELLS = "sh", "bash", "dash"
_FIRST_LINE = re.compile(rb"#![ \t]*((?:/\S*/env[ \t]+|/\S*/)(?:ba|da)?sh)[ \t\n]")
_FOLDER = "/gpuce-keeper"
_SIGNALS = "HUP INT QUIT TERM USR1 USR2 ALRM XCPU"
_SCRIPT = """\
# A shepherd that cannot see or signal this container needs the program to be its first process.
gpuce_stat=; read -r gpuce_stat 2>/dev/null </proc/{shepherd}/stat || :
case $gpuce_stat in *" {born} "*) ;; *) exec "$@" ;; esac
[ -O {folder} ] && [ "${{{mark}-}}" = {token} ] || exec "$@"
# Signals are the program's business, and so is any remark on its death.
trap : {signals}
exec 9>&2 2>/dev/null
(echo $$ 1<>{folder}/news; exec "$@" 2>&9 9>&-) || exit
trap '' {signals}
# Opened like this, the pipe ends when the shepherd does.
exec 7<>{folder}/release 8<{folder}/release 7>&-
echo exited 1<>{folder}/news
read -r gpuce_stat <&8 || :
"""


def shell_for(plan: ContainerPlan, has_entry_point: Callable[[], bool]) -> list[str] | None:
    """The words that start the shell which is certain to run the plan's command, if there is one."""
    program = plan.entrypoint or next(iter(plan.command), "")
    if os.path.basename(program) in _SHELLS:
        return [program]
    # An image's entry point may be what reads the script, and would then be given a shell to read.
    if (shell := _first_line_of(program, plan)) and (plan.entrypoint is not None or not has_entry_point()):
        return shell
    return None


def _first_line_of(program: str, plan: ContainerPlan) -> list[str] | None:
    path = os.path.normpath(os.path.join(plan.cwd, program))
    holders = [mount for mount in plan.mounts if path.startswith(f"{mount.destination}/")]
    if "/" not in program or not holders:
        return None
    holder = max(holders, key=lambda mount: len(mount.destination))
    path = holder.source + path.removeprefix(holder.destination)
    if not os.path.isfile(path) or not os.access(path, os.R_OK | os.X_OK):
        return None
    with open(path, "rb") as file:
        found = _FIRST_LINE.match(file.readline(256))
    return os.fsdecode(found[1]).split() if found else None


class Keeper:
    """`news` can be read when it is time to `listen`."""

    def __init__(self, scratch: str, token: str) -> None:
        # It is known once the program runs beneath it.
        self.pid: int | None = None
        self.session = 0
        # Whether the program has exited with 0, and the container is being kept.
        self.waiting = False
        self._token, self._marked = token, tree.Marked(token)
        self._folder = scratch + _FOLDER
        # The scratch folder is private. In the container, the settings may name another user.
        os.mkdir(self._folder)
        os.chmod(self._folder, 0o755)
        known = {"shepherd": os.getpid(), "born": tree.birth(os.getpid()), "mark": tree.MARK, "token": token}
        with open(f"{self._folder}/keep", "w") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(_SCRIPT.format(folder=_FOLDER, signals=_SIGNALS, **known))
        self.news, self._release = self._pipe("news"), self._pipe("release")

    def around(self, plan: ContainerPlan, shell: list[str]) -> ContainerPlan:
        words = [*shell, f"{_FOLDER}/keep"]
        plan = plan._replace(mounts=[*plan.mounts, Mount(self._folder, _FOLDER, True)])
        if plan.entrypoint:
            return plan._replace(entrypoint=words[0], command=[*words[1:], plan.entrypoint, *plan.command])
        return plan._replace(command=words + plan.command)

    def listen(self) -> None:
        with suppress(BlockingIOError):
            for word in os.read(self.news, 4096).split():
                if word.isdigit():
                    self.pid, self.session = int(word), tree.session_of(int(word)) or 0
                else:
                    self.waiting = True

    def processes(self) -> list[int]:
        """The container's, as they would be without a keeper. While it waits, those that the program left."""
        pids = self._marked.processes()
        if not self.waiting:
            return [pid for pid in pids if pid != self.pid]
        # What was started a moment ago may be in the middle of an exec, and then shows no mark.
        snapshot = tree.snapshot(dict.fromkeys(pids + tree.survivors(self._token, self.session)))
        if (keeper := next((one for one in snapshot if one.pid == self.pid), None)) is None:
            return []
        # The program's orphans go to the runtime, so what is beneath these is the entry point's.
        others = {keeper, *snapshot.above(keeper), *(one for one in snapshot if one.born < keeper.born)}
        return [one.pid for one in snapshot if others.isdisjoint([one, *snapshot.above(one)])]

    def release(self) -> None:
        self.waiting = False
        os.write(self._release, b"\n")

    def close(self) -> None:
        os.close(self.news)
        os.close(self._release)

    def _pipe(self, name: str) -> int:
        os.mkfifo(path := f"{self._folder}/{name}")
        os.chmod(path, 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)
