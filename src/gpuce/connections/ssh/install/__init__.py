"""Installing this very gpuce on a host, which needs only Python.

It takes two commands there. The first finds a Python and says what is installed, and the second unpacks one zip.
Both run `there.py`, which also describes the folders.
"""

from __future__ import annotations

import json
import re
import secrets
import shlex
import sys
from importlib.resources import files
from typing import Literal, NamedTuple, TypeVar

import msgspec

from gpuce import __version__
from gpuce.connections.answers import plain
from gpuce.connections.ssh.install import packing, wheels
from gpuce.connections.ssh.install.there import HostFacts, InstallOrder, Placed, release
from gpuce.connections.ssh.openssh import OpenSsh
from gpuce.model.errors import Unreachable

# No quoting suits every login shell, but all of them leave this alone. `read` takes no more than its line.
_SHELL = """exec /bin/sh -c 'read -r line; eval "$line"'"""
_PROBE_SECONDS, _UNPACK_SECONDS = 120, 900
_NO_PYTHON = """\
Install one there, which needs no root: with conda, `conda create -p ~/gpuce-python python=3.13`, or with uv, \
`uv python install`. If the host has no network, unpack one there that conda-pack has made. \
Then name it, as in `gpuce host add NAME --python gpuce-python/bin/python`"""
T = TypeVar("T")


class InstallFailed(Unreachable):
    """The host answered, but gpuce cannot be put there."""


class HostInstallation(NamedTuple):
    # `kept` is for one that is newer than ours, or that the user has put in its place.
    action: Literal["installed", "upgraded", "replaced", "unchanged", "kept"]
    version: str
    python: str | None
    # Processes of the build that it replaces, if that has the same version. Its daemon would not make way.
    outdated: tuple[int, ...] = ()


def install(ssh: OpenSsh, python: str | None = None, rebuild: bool = False) -> HostInstallation:
    """Leaves a gpuce there that works and is no older than this one.

    Only `rebuild` replaces another build of the same version, so that two laptops never take turns at that.
    """
    facts = _probe(ssh, python)
    present = facts["present"]
    if present and (present["build"] is None or release(present["version"]) > release(__version__)):
        return HostInstallation("kept", plain(present["version"], 40), present["python"])
    is_same_release = present is not None and release(present["version"]) == release(__version__)
    if present and is_same_release and not rebuild:
        return HostInstallation("unchanged", present["version"], present["python"])
    own = packing.own_files()
    build = packing.fingerprint(own)
    if present and (present["build"], present["python"]) == (build, facts["python"]):
        return HostInstallation("unchanged", present["version"], present["python"])

    for msgspec_files in wheels.builds_for(facts["platform"], ssh.name):
        archive = packing.zipped(own | msgspec_files)
        order: InstallOrder = {
            "version": __version__,
            "build": build,
            "rebuild": rebuild,
            "size": len(archive),
        }
        placed = _unpack(ssh, facts, order, archive)
        if not placed["wrong_msgspec"]:
            break
    if placed["fault"] is not None:
        raise InstallFailed(f"cannot install gpuce on {ssh.name}: {plain(placed['fault'])}")
    if placed["version"] != __version__:
        return HostInstallation("kept", placed["version"], None)  # Another laptop has just been there.
    if is_same_release:
        return HostInstallation("replaced", __version__, facts["python"], tuple(placed["outdated"]))
    return HostInstallation("upgraded" if present else "installed", __version__, facts["python"])


def _probe(ssh: OpenSsh, python: str | None) -> HostFacts:
    marker = secrets.token_hex(8)
    values = {
        "given": python or "",
        # With the same release of Python, no msgspec need be fetched.
        "preferred": "python{}.{}".format(*sys.version_info),
        "marker": marker,
        "program": _program(marker, "probe()", _PROBE_SECONDS),
    }
    script = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
    text = _run(ssh, marker, "exec /bin/sh", (script + _source("find_python.sh")).encode(), _PROBE_SECONDS)
    if text.startswith("{"):
        return _decoded(ssh, text, HostFacts)
    if not text.startswith("Linux"):
        raise InstallFailed(f"{ssh.name} runs {plain(text)}, and a host needs Linux")
    found = plain(text.removeprefix("Linux").strip("; "))
    if python:
        raise InstallFailed(
            f"on {ssh.name}, {found or f'there is no {python}'}. Give --python a Python of 3.11 or later"
        )
    raise InstallFailed(
        f"gpuce needs Python 3.11 or later on {ssh.name}, and found none{f' ({found})' * bool(found)}. "
        f"If it has one, as from `module load`, give its path with --python. Otherwise: {_NO_PYTHON}"
    )


def _unpack(ssh: OpenSsh, facts: HostFacts, order: InstallOrder, archive: bytes) -> Placed:
    marker = secrets.token_hex(8)
    program = _program(marker, f"place({order!r}, {facts['libraries']!r})", _UNPACK_SECONDS).encode()
    line = shlex.join([facts["python"], "-Ic", f"import sys; exec(sys.stdin.buffer.read({len(program)}))"])
    if facts["libraries"]:
        line = f"env LD_LIBRARY_PATH={shlex.quote(facts['libraries'])} {line}"
    return _decoded(ssh, _run(ssh, marker, f"exec {line}", program + archive, _UNPACK_SECONDS), Placed)


def _program(marker: str, call: str, seconds: int) -> str:
    """It ends when we would have given up, since over a silent link nothing else would end it."""
    return f"{_source('there.py')}\nimport signal; signal.alarm({seconds})\nreply({marker!r}, {call})"


def _run(ssh: OpenSsh, marker: str, line: str, data: bytes, seconds: float) -> str:
    """What follows the marker on its line. A banner may come before it."""
    result = ssh.run(_SHELL, line.encode(errors="surrogateescape") + b"\n" + data, seconds)
    if answer := re.search(f"{marker} (.*)", result.stdout.decode(errors="replace")):
        return answer[1]
    said = (result.stderr.strip() or result.stdout.strip()).decode(errors="replace").rpartition("\n")[2]
    raise InstallFailed(
        f"cannot install gpuce on {ssh.name}: its shell ended with status {result.returncode}"
        + (f", saying: {plain(said)}" if said else ". See whether its start-up files run another program")
    )


def _decoded(ssh: OpenSsh, text: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(text), kind)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise InstallFailed(f"{ssh.name} gave the installer an answer that makes no sense") from None


def _source(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")
