"""Asking Slurm's commands. Their plain output is read, since their JSON changes with every release."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuce.targets.batch import CommandFailed, Shell
from gpuce.targets.batch.shell import NotInstalled, unexpected

# Slurm's own words for a controller that gave no answer. A site's plug-in speaks on earlier lines.
UNREACHED = (
    r"(Unable to contact slurm controller \([a-z ]+\)|Socket timed out on send/recv operation"
    r"|Zero Bytes were transmitted or received|Communication connection failure|Unexpected missing socket error"
    r"|Slurm backup controller in standby mode|Controller is in standby mode[\w ,]*)\s*\Z"
)
_NO_SUCH_CLUSTER = r"can't be reached now|No cluster '.*' known by database|invalid entry for --cluster"
# A user's own settings for these commands would filter or reshape what is read here.
_DISPLAY_VARIABLES = "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_", "SLURM_JSON", "SLURM_YAML"


def plain(shell: Shell, **variables: str) -> Shell:
    environ = shell.without(*_DISPLAY_VARIABLES).environ
    return replace(shell, environ={**environ, "SLURM_TIME_FORMAT": "%s", **variables})


def on(cluster: str) -> list[str]:
    """The option that sends a command to a cluster. The empty name is the login node's own."""
    return [f"--clusters={cluster}"] if cluster else []


def is_unanswered(error: CommandFailed) -> bool:
    """Whether nobody was there to ask, as opposed to a question that was turned down."""
    return error.status is None or bool(re.search(f"{UNREACHED}|{_NO_SUCH_CLUSTER}", str(error)))


def show(shell: Shell, cluster: str, what: str, *options: str) -> str | None:
    """What `scontrol` shows, or None if the site does not tell."""
    try:
        return plain(shell)("scontrol", *on(cluster), *options, "show", what)
    except CommandFailed as error:
        if isinstance(error, NotInstalled) or is_unanswered(error):
            raise
        return None


def config(shell: Shell, cluster: str) -> dict[str, str]:
    """The settings of slurm.conf. One that is not set is empty."""
    found = re.findall(r"^(\w+) *= (\S*)", show(shell, cluster, "config") or "", re.M)
    return {name: "" if value == "(null)" else value for name, value in found}


def records(listing: str, names: Sequence[str]) -> Iterator[dict[str, str]]:
    """These fields of each line of `scontrol --oneliner`, which starts with the first. `line` is the whole."""
    # An administrator's reason or comment may go on over further lines.
    lines = [line for line in listing.splitlines() if line.startswith(f"{names[0]}=")]
    if not lines and listing.strip() and not re.search(r"No \w+ in the system", listing):
        raise unexpected("scontrol", listing)
    for line in lines:
        padded = f" {line} "
        yield {"line": line, **{name: _field(padded, name) for name in names}}


def _field(line: str, name: str) -> str:
    """The first of that name, since free text comes last."""
    if (start := line.find(f" {name}=")) < 0:
        return ""
    value = line[start + len(name) + 2 : line.index(" ", start + 1)]
    return "" if value in ("(null)", "N/A") else value


def numbers(ranges: str) -> list[int]:
    """`0,2-3` gives 0, 2 and 3."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in pairs for number in range(int(first), int(last or first) + 1)]


def items(text: str) -> list[str]:
    return [item for item in text.split(",") if item]
