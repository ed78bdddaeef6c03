"""What BLAH's queued commands do. Each returns the fields that follow `No error` in its result."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from datetime import datetime

from gpuce.api import calls
from gpuce.api.calls import Verb, job_filter
from gpuce.api.types import JobView
from gpuce.connections.local import SocketConnection
from gpuce.formats.blah import PROXY, parse_submit_ad
from gpuce.formats.classad import Node, format_ad, parse_expression
from gpuce.formats.expressions import Record
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.users import user_name
from gpuce.shepherd.sandbox import INPUTS
from gpuce.submitting import submission
from gpuce.system.localtext import from_daemon

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
_STATUS = {"waiting": IDLE, "running": RUNNING, "cancelled": REMOVED, "held": HELD, "suspended": HELD}
# The exit code of a job that failed although its program did not, or whose program never ran.
_FAILED = 255


class MalformedId(Refused):
    """The protocol has an error code for this."""


class BlahCommands:
    """Keeps nothing itself: the daemon knows the jobs. It may be called from many threads."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._own = threading.local()
        self._one_at_a_time = threading.Lock()

    def ping(self, target: str) -> list[object]:
        target = target.lower()
        for finding in self._connection().call(
            calls.DOCTOR, {"target": target, "environ": dict(self._environ)}
        ):
            if finding["status"] == "fault" and finding["check"] in (target, "settings"):
                raise GpuceError(finding["detail"])
        return []

    def submit(self, ad: str) -> list[object]:
        parts = parse_submit_ad(ad, os.getcwd(), lambda path: os.access(path, os.X_OK))
        # Reading the umask changes it for a moment.
        with self._one_at_a_time:
            request = submission(self._environ, **parts)
        first = self._connection().call(calls.SUBMIT, request)["id"]
        return [_blah_id(self._listed(str(first)))]

    def status(self, job_id: str) -> list[object]:
        attributes = _attributes(self._job(job_id))
        return [attributes["JobStatus"], format_ad(attributes)]

    def status_all(self) -> list[object]:
        return self.status_select("true")

    def status_select(self, expression: str) -> list[object]:
        test = parse_expression(expression)
        ads = [format_ad(one) for one in map(_attributes, self._jobs()) if _holds(test, one)]
        return [f"[{';'.join(ads)}]"]

    def cancel(self, job_id: str) -> list[object]:
        return self._control("cancel", self._job(job_id))

    def hold(self, job_id: str) -> list[object]:
        job = self._job(job_id)
        return self._control("suspend" if job["state"] in ("running", "suspended") else "hold", job)

    def resume(self, job_id: str) -> list[object]:
        job = self._job(job_id)
        return self._control("resume" if job["state"] == "suspended" else "release", job)

    def refresh_proxy(self, job_id: str, path: str) -> list[object]:
        job = self._job(job_id)
        stored = f"{self._connection().home.submission_folder(job['id'])}/{INPUTS}"
        if not os.path.exists(f"{stored}/{PROXY}"):
            raise Refused(f"{job_id} was submitted with no proxy, so there is none to refresh")
        if not os.path.isfile(path):
            raise Refused(f"there is no proxy file {path}")
        for folder in filter(os.path.isdir, [stored, from_daemon(job["cwd"] or "")]):
            with open(path, "rb") as new, tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
                shutil.copyfileobj(new, copy)
            os.rename(copy.name, f"{folder}/{PROXY}")
        return []

    def _connection(self) -> SocketConnection:
        """A connection carries one call at a time, so each thread has its own."""
        if not hasattr(self._own, "connection"):
            self._own.connection = SocketConnection(self._environ)
            # Otherwise every thread would start a daemon at once, and all but one in vain.
            with self._one_at_a_time:
                self._own.connection.call(calls.STATUS, {})
        connection: SocketConnection = self._own.connection
        return connection

    def _job(self, job_id: str) -> JobView:
        if not (match := re.fullmatch(r".+/[0-9]{8}/([0-9]{1,18})", job_id)):
            raise MalformedId(f"{job_id[:100]!r} is not a job's id, such as slurm/20270115/12")
        job = self._listed(match[1])
        # The same number in another server's id, or from an earlier state folder, must not reach this job.
        if _blah_id(job) != job_id:
            raise Refused(f"{job_id[:100]} is not a job of this server")
        # What the daemon shows of it to others would pass for a failure.
        if job["cwd"] is None:
            raise Refused(f"{job_id} is another user's")
        return job

    def _listed(self, number: str) -> JobView:
        """Unlike `show`, this reads none of the job's files."""
        return next(self._connection().every_job(job_filter([number])))

    def _jobs(self) -> Iterator[JobView]:
        """Our user's. A system daemon lists everyone's."""
        user = user_name(os.getuid())
        return (job for job in self._connection().every_job(job_filter()) if job["user"] == user)

    def _control(self, verb: Verb, job: JobView) -> list[object]:
        result = self._connection().control(verb, job_filter([str(job["id"])]))
        if result["problems"]:
            raise GpuceError("; ".join(result["problems"]))
        return []


def _blah_id(job: JobView) -> str:
    return f"{job['target']}/{job['submitted_at'][:10].replace('-', '')}/{job['id']}"


def _attributes(job: JobView) -> dict[str, str | int | None]:
    status = _STATUS.get(job["state"], COMPLETED)
    stamps = filter(None, [job["submitted_at"], job["started_at"], job["ended_at"]])
    times = [int(datetime.fromisoformat(stamp).timestamp()) for stamp in stamps]
    attributes: dict[str, str | int | None] = {
        "BatchJobId": job["native_id"] or str(job["id"]),
        "JobStatus": status,
        "BlahJobId": _blah_id(job),
        "CreateTime": times[0],
        "ModifiedTime": times[-1],
        "WorkerNode": job["node"],
        "HoldReason": (job["reason"] or job["state"]) if status == HELD else None,
    }
    if status == COMPLETED:
        code = 128 + job["signal"] if job["signal"] else job["exit_code"]
        attributes["ExitCode"] = 0 if job["state"] == "succeeded" else code or _FAILED
        attributes["ExitReason"] = job["reason"]
        attributes["RemoteUserCpu"] = None if (cpu := job["usage"]["cpu_seconds"]) is None else round(cpu)
    return attributes


def _holds(test: Node, attributes: Mapping[str, object]) -> bool:
    try:
        return Record.of(attributes).evaluate(test) is True
    except ValueError as error:
        raise Refused(f"the selection cannot be evaluated: {error}") from None
