"""Fetching a job's output sandbox, through any connection."""

from __future__ import annotations

import os
from contextlib import suppress

from gpuce.api import calls
from gpuce.api.types import JobView
from gpuce.connections.base import Connection
from gpuce.model.errors import GpuceError
from gpuce.model.sandbox import is_plain_path
from gpuce.system.localtext import from_daemon
from gpuce.workspace.landing import is_gits


def fetch_outputs(connection: Connection, job: JobView, folder: str) -> list[str]:
    """Returns the paths. A file appears only once it is whole."""
    outputs = connection.call(calls.OUTPUTS, {"job": str(job["id"])})
    if not outputs and job["reason_code"] not in (None, "exit_code", "signal"):
        left = f"; whatever it made is in {job['cwd']}" if job["started_at"] else ""
        raise GpuceError(f"job {job['id']} gathered no output ({job['state']}: {job['reason']}){left}")
    paths, draft = [], os.path.join(folder, f".gpuce-{os.urandom(8).hex()}")
    try:
        os.makedirs(folder, exist_ok=True)
        for output in outputs:
            if not is_plain_path(name := output["name"]):
                raise GpuceError(f"the server calls an output {name[:60]!r}, which is not a file's name")
            if is_gits(name):
                continue  # Git would run what it finds there.
            mode = 0o777 if output["executable"] else 0o666
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                connection.copy_output(job["id"], name, file)
            paths.append(os.path.join(folder, from_daemon(name)))
            os.makedirs(os.path.dirname(paths[-1]), exist_ok=True)
            os.replace(draft, paths[-1])
    except OSError as error:
        raise GpuceError(f"cannot write {error.filename2 or folder}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
    return paths
