"""What a batch system has given a job: its variables, and its devices."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache

from gpuce.model.attempt import AssignmentJson, OuterVariables

# A node's own, where the scheduler or the node sets them.
_OF_THE_NODE = ("TMPDIR", "TMP", "TEMP", "HOSTNAME")
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "GPUCE_BEFORE_SETUP", "GPUCE_BEFORE_LOGIN")
# All that gpuce gives to a script that starts bare.
_OF_THE_LOGIN = ("PATH", "HOME", "USER", "LOGNAME")
# Each of an allocation's jobs asks about the same few paths.
_real_path = cache(os.path.realpath)


def is_the_schedulers(name: str, outer: OuterVariables) -> bool:
    return f"{name}=".startswith(tuple(outer["prefixes"]))


def is_outer(name: str, outer: OuterVariables) -> bool:
    """Whether a submitter's variable describes the job or node that the submitter is in."""
    if name in outer["kept"]:
        return False
    return is_the_schedulers(name, outer) or name in (*outer["devices"], *outer["names"])


def job_environment(
    submitted: Mapping[str, str], node: Mapping[str, str], outer: OuterVariables, starts_bare: bool = False
) -> dict[str, str]:
    """The submitter's variables, with the scheduler's own and what the site's set-up lines changed.

    Where the script `starts_bare`, whatever else it started with is from the site's prologs and plug-ins.
    """
    environ = {name: value for name, value in submitted.items() if not is_outer(name, outer)}
    for name, value in node.items():
        if is_the_schedulers(name, outer) or is_outer(name, outer) or name in _OF_THE_NODE:
            environ[name] = value
        elif name in outer["kept"]:
            environ.setdefault(name, value)
        elif name not in _OF_THE_SHELL and _is_the_sites(name, node, starts_bare):
            # In a search path the submitter's entries stay first, so that a virtual environment holds.
            paths = [environ.get(name), value] if name.endswith("PATH") else [value]
            environ[name] = ":".join(path for path in paths if path is not None)
    return environ


def _is_the_sites(name: str, node: Mapping[str, str], starts_bare: bool) -> bool:
    def had_it(listing: str) -> bool:
        """The script makes these listings only if it has set-up lines."""
        return listing not in node or f"\n{name}={node[name]}\n" in f"\n{node[listing]}\n"

    given = starts_bare and name not in _OF_THE_LOGIN and had_it("GPUCE_BEFORE_LOGIN")
    return given or not had_it("GPUCE_BEFORE_SETUP")


def as_the_user_gave(value: str, folder: str, cwd: str, name: str) -> str:
    """A scheduler's variable, with the job's own folder and name in place of those of its batch in `folder`."""
    if value.startswith("/"):
        return cwd if _real_path(value) == folder else value
    # A batch's name ends in that of its folder. Some schedulers add the task's number.
    of_batch = re.fullmatch(rf"[\w-]+\.{re.escape(os.path.basename(folder))}(.*)", value)
    return name + of_batch[1] if of_batch and name else value


def assigned(assignment: AssignmentJson, node: Mapping[str, str]) -> list[str] | None:
    """The indices or UUIDs that the scheduler's own variable or file lists, or None if it says nothing."""
    text = node.get(assignment["variable"] or "", "")
    if path := node.get(assignment["file_variable"] or ""):
        try:
            with open(path) as file:
                lines = file.read().split()
        except OSError:
            lines = []
        # With several nodes, each line starts with its host, and this is the first.
        hosts = [line.rstrip("0123456789") for line in lines]
        here = [host for host in hosts if host.startswith((_host() + "-", _host() + "."))]
        text += " ".join(line for line, host in zip(lines, hosts) if host == (here or hosts)[0])
    names = []
    for word in text.replace(",", " ").split():
        number = re.search(r"\d+$", word)
        is_uuid = re.match(r"(GPU|MIG)-[0-9a-fA-F]{8}", word)
        names.append(word if is_uuid or not number else str(int(number[0])))
    return list(dict.fromkeys(names)) or None


def _host() -> str:
    return os.uname().nodename.partition(".")[0]
