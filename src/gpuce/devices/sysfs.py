"""Values from sysfs. One that the device does not offer is None; one that fails or makes no sense is `BadValue`."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gpuce.model.device import Reading

# Drivers have files that a card does not support or only root may read. A card asleep says EPERM or EBUSY.
_NOT_OFFERED = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EOPNOTSUPP, errno.EINVAL, errno.ENODATA),
    *(errno.EACCES, errno.EPERM, errno.EBUSY),
}
_MOST_CHARACTERS = 1 << 16
SEE_WHY = "see what the kernel's log says, and reload the driver if need be"
LOST = "lost: its driver no longer lists it; it needs a reset or a reboot"

_notes: dict[str, str | int | None] | None = None


class BadValue(Exception):
    def __init__(self, path: str, complaint: str) -> None:
        super().__init__(f"{path} {complaint}")


def root(environ: Mapping[str, str]) -> str:
    return environ.get("GPUCE_SYSFS") or "/sys"


def node(environ: Mapping[str, str], path: str) -> str:
    """Where a device node such as /dev/dxg is. Another sysfs has its own `dev` beside it."""
    return os.path.dirname(root(environ).rstrip("/")).rstrip("/") + path


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def numbered(folder: str, prefix: str = "", suffix: str = "") -> dict[int, str]:
    """The paths of a folder's entries such as `card0` and `card10`, by their number and in its order."""
    try:
        names = os.listdir(folder)
    except OSError:
        return {}
    middles = {
        name[len(prefix) : len(name) - len(suffix)]: f"{folder}/{name}"
        for name in names
        if name.startswith(prefix) and name.endswith(suffix)
    }
    found = dict(sorted((int(middle), path) for middle, path in middles.items() if middle.isdecimal()))
    if _notes is not None:
        _notes.update({path: None for path in [folder, *found.values()] if os.path.isdir(path)})
    return found


def content(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            written = file.read(_MOST_CHARACTERS).strip()
    except OSError as error:
        if _notes is not None and error.errno != errno.ENOENT:
            _notes[path] = error.errno
        raise
    if _notes is not None:
        _notes[path] = written
    return written


@contextmanager
def noted(environ: Mapping[str, str]) -> Iterator[dict[str, str | int | None]]:
    """Once it ends, has what was read under sysfs: each file's text or errno, and None for each folder."""
    global _notes
    files: dict[str, str | int | None]
    _notes, files, top = {}, {}, root(environ) + "/"
    try:
        yield files
        files.update({path.removeprefix(top): note for path, note in _notes.items() if path.startswith(top)})
    finally:
        _notes = None


def text(path: str) -> str | None:
    try:
        return content(path)
    except OSError as error:
        if error.errno in _NOT_OFFERED:
            return None
        raise BadValue(path, f"cannot be read ({error.strerror})") from None


def number(path: str, base: int = 10, least: int = 0, most: int = 1 << 64) -> int | None:
    if (written := text(path)) is None:
        return None
    try:
        if least <= int(written, base) <= most:
            return int(written, base)
    except ValueError:
        pass
    raise BadValue(path, f"holds {written[:20]!r}")


def text_or_none(path: str) -> str | None:
    """For what a job can do without, such as a name."""
    try:
        return text(path) or None
    except BadValue:
        return None


def number_or_none(path: str, base: int = 10) -> int | None:
    try:
        return number(path, base)
    except BadValue:
        return None


def pairs(lines: str | None, separator: str | None = None) -> dict[str, str]:
    """Lines of a name and a value."""
    split = (line.split(separator, 1) for line in (lines or "").splitlines())
    return {pair[0].strip(): pair[1].strip() for pair in split if len(pair) == 2}


class Readout:
    """The readings of one look at a card. One that fails is unknown, and is noted."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def text(self, path: str) -> str | None:
        try:
            return text(path)
        except BadValue as error:
            self.failed.append(str(error))
            return None

    def number(self, path: str, least: int = 0, most: int = 1 << 64) -> int | None:
        try:
            return number(path, 10, least, most)
        except BadValue as error:
            self.failed.append(str(error))
            return None

    def sensors(self, device: str) -> Reading:
        """The temperature, energy and power of the PCI device with this folder."""
        for folder in numbered(f"{device}/hwmon", "hwmon").values():
            heat = (
                self.number(path, -100_000, 250_000) for path in numbered(folder, "temp", "_input").values()
            )
            millidegrees = next((value for value in heat if value is not None), None)
            microjoules = self.number(f"{folder}/energy1_input")
            microwatts = self.number(f"{folder}/power1_average") or self.number(f"{folder}/power1_input")
            return Reading(
                temperature=None if millidegrees is None else millidegrees / 1e3,
                energy_joules=None if microjoules is None else microjoules / 1e6,
                power_watts=None if microwatts is None else microwatts / 1e6,
            )
        return Reading()


def absent_node(environ: Mapping[str, str], *nodes: str) -> str | None:
    """Says so if one of these device nodes is not here. Another sysfs says nothing about our /dev."""
    for node in nodes if root(environ) == "/sys" else ():
        if not os.path.exists(node):
            return f"there is no {node} here, as in a container that was not given the card"
    return None


def closed_node(environ: Mapping[str, str], *nodes: str) -> str | None:
    """Why this process may not open these device nodes, if so."""
    for node in nodes if root(environ) == "/sys" else ():
        if not os.access(node, os.R_OK | os.W_OK):
            return f"this user may not open {node}; join its group, which is usually render or video"
    return None
