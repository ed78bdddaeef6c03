"""A sandbox's outputs, when they come from a host. They are gathered in a folder of gpuce's, and land from there."""

from __future__ import annotations

import io
import os
import tempfile
from functools import partial
from typing import Any

from gpuce.api import calls
from gpuce.api.types import JobView
from gpuce.connections.base import Connection
from gpuce.connections.travel.guarding import guarded_paths
from gpuce.model.errors import GpuceError
from gpuce.system.localtext import from_daemon
from gpuce.workspace.landing import Landing, MayReplace, can_land, check_room
from gpuce.workspace.layout import DRAFT
from gpuce.workspace.manifest import version_of

_PIECE_BYTES = 1 << 20


def fetch_sandbox(connection: Connection, job: JobView, folder: str) -> list[str]:
    """As `fetch_outputs`, but it replaces nothing, and follows no link within the folder."""
    try:
        os.makedirs(folder, exist_ok=True)
        landing = Landing(folder, f".gpuce-{job['id']}", guarded_paths(folder, connection.environ))
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder) as gathered:
            if not (names := gather(connection, job["id"], gathered)):
                _explain_none(job)
            return [os.path.join(folder, land(f"{gathered}/{name}", name, landing)) for name in names]
    except OSError as error:
        raise GpuceError(f"cannot write in {folder}: {error.strerror}") from None


def gather(connection: Connection, job: int, empty_folder: str) -> list[str]:
    """Returns their names."""
    names = []
    for output in connection.call(calls.OUTPUTS, {"job": str(job)}):
        if can_land(output["name"]):
            check_room(empty_folder, output["size"])
            with io.BufferedWriter(_SizedFile(draft := f"{empty_folder}/{DRAFT}", output["size"])) as file:
                connection.copy_output(job, output["name"], file)
                file.flush()
                os.fchmod(file.fileno(), 0o755 if output["executable"] else 0o644)
                os.fsync(file.fileno())
            names.append(from_daemon(output["name"]))
            os.makedirs(os.path.dirname(path := f"{empty_folder}/{names[-1]}"), exist_ok=True)
            os.rename(draft, path)
    return names


def land(source: str, path: str, landing: Landing, may_replace: MayReplace = lambda *_: False) -> str:
    """Returns its place."""
    version = version_of(source)
    with open(source, "rb") as file:
        pieces = iter(partial(file.read, _PIECE_BYTES), b"")
        if place := landing.find(path, version) or landing.put(path, version, pieces, may_replace):
            return place
    raise GpuceError(f"{source} changed while it was copied")


def _explain_none(job: JobView) -> None:
    if job["reason_code"] not in (None, "exit_code", "signal"):
        raise GpuceError(f"job {job['id']} gathered no output ({job['state']}: {job['reason']})")


class _SizedFile(io.FileIO):
    """It takes no more than the host has announced."""

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, "w")
        self._size = size

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._size:
            raise GpuceError("the host sends more of an output than it has announced")
        return super().write(data)
