"""The Python API. Import its names from `gpuce`."""

from __future__ import annotations

import io
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from itertools import islice
from typing import Any, Unpack

from gpuce.api import calls
from gpuce.api.calls import Stream, Verb, job_filter
from gpuce.api.options import JobOptions, Options, Path, Value
from gpuce.api.requests import SweepTable
from gpuce.api.types import JobsExplanation, JobView, UsageReport
from gpuce.client import watching
from gpuce.client.records import Gpu, Job, Logs, Usage, gpu_from, job_from
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.connections.outputs import fetch_outputs
from gpuce.formats.options import canonical
from gpuce.formats.sweep import MAX_JOBS, as_text
from gpuce.model.errors import GpuceError, NotFound, Refused
from gpuce.model.ids import to_ranges
from gpuce.model.ordering import Ordering
from gpuce.submitting import submission
from gpuce.submitting.changes import changes
from gpuce.submitting.scripts import ScriptUse
from gpuce.system.context import outside_job
from gpuce.system.localtext import for_daemon, from_daemon

__all__ = ["Client", "Gpu", "GpuceError", "Job", "JobOptions", "Logs", "Refused", "Usage"]

Jobs = Job | int | Iterable[Job | int]
SweepValues = Mapping[str, Iterable[Value]] | Iterable[Mapping[str, Value]] | Path


class Client:
    """Your queue. It starts the daemon when it needs one, and may be shared between threads.

    `home`, `pretend` and `server` stand for GPUCE_HOME, GPUCE_PRETEND and GPUCE_SERVER. A server is
    `ssh://DESTINATION` or a site's `https://` address. Without `token`, a site's is found as WLCG's tools find it.
    Methods raise `Refused` for a wrong call or an invalid job, and `GpuceError` for other failures.

    The controls, from `cancel` to `purge`, return how many jobs they changed. Given one job that is in the
    wrong state they raise `Refused`, and given a list they skip such jobs. What the command would warn
    of is a Python warning.
    """

    def __init__(
        self,
        *,
        home: Path | None = None,
        pretend: int | None = None,
        server: str | None = None,
        token: str | None = None,
    ) -> None:
        self._overrides = {} if home is None else {"GPUCE_HOME": os.path.abspath(home)}
        if pretend is not None:
            self._overrides["GPUCE_PRETEND"] = str(pretend)
        if server is not None or home is not None:
            self._overrides["GPUCE_SERVER"] = server or ""
        self._token = token

    def submit(self, command: Sequence[Value | Path], **options: Unpack[JobOptions]) -> Job:
        """Queues a command, given as its words. No shell comes between."""
        return self._queue(command, {}, options, "one_job")[0]

    def submit_script(
        self, script: Path, *arguments: Value | Path, **options: Unpack[JobOptions]
    ) -> list[Job]:
        """Queues a copy of a script, with its `#SBATCH` lines as options. An array has several jobs."""
        return self._queue([script, *arguments], {}, options, "copy")

    def sweep(
        self,
        command: Sequence[Value | Path],
        params: SweepValues,
        **options: Unpack[JobOptions],
    ) -> list[Job]:
        """Queues a job for each combination of `params`, with `{name}` replaced by each one's value.

        Given a list of rows, or the path of a table such as a CSV file, it queues a job for each row.
        """
        if hasattr(params, "items"):
            return self._queue(command, params, options, "program")
        table = _plain(_bounded(params))
        if not isinstance(table, str) and not all(isinstance(row, Mapping) for row in _several(table)):
            raise Refused('params is a dictionary, such as {"lr": [0.1, 0.01]}, a list of rows, or a path')
        return self._queue(command, {}, options, "program", table)

    def job(self, job: Job | int) -> Job:
        """The job as it stands now, with its `events`."""
        with self._connect() as connection:
            shown = connection.show(_plain(job))
        return job_from(shown, shown["events"])

    def why(self, job: Job | int) -> Job:
        """The job after a fresh look. Its `reason` says why it waits or ended, and `details` what is in its way.

        A failed job has its `log_tail`, and `advice` if it lacked memory or time.
        """
        with self._connect() as connection:
            explained = connection.call(calls.WHY, {"job": str(_plain(job))})
        return job_from(explained, explained["events"], explained["details"])

    def why_all(self, jobs: Jobs | str) -> JobsExplanation:
        """Some jobs, or `"sweep:12"`, grouped by why they failed or wait, as `gpuce why --json` has them."""
        ids = [jobs] if isinstance(jobs, str) else to_ranges(_ids(jobs))
        with self._connect() as connection:
            return connection.call(calls.WHY_JOBS, {"ids": ids})

    def job_file(self, job: Job | int | str) -> str:
        """The text of a job file that submits a job, or `"sweep:12"`, again."""
        with self._connect() as connection:
            return connection.call(calls.JOB_FILE, {"id": str(_plain(job))})["text"]

    def jobs(
        self,
        *,
        name: str | None = None,
        state: str | None = None,
        user: str | None = None,
        sweep: Job | int | None = None,
        on: str | None = None,
        sort: str | None = None,
    ) -> list[Job]:
        """The queue's stored jobs, or those with this name, state, user or target. `sweep` is any job of one.

        `sort` is a parameter or a key of the results, as for `gpuce ls --sort`, such as `"-accuracy"`.
        A system daemon lists other users' too, without their private fields; `Job.user` says whose each is.
        Unless you are an administrator, `name` finds only yours. A WLCG token sees only its subject's jobs.
        """
        if state and not isinstance(state, str):
            raise Refused(f'state is one word, such as "failed", not {state!r}')
        with self._connect() as connection:
            ids = None if sweep is None else [f"sweep:{_plain(sweep)}"]
            wanted = job_filter(ids, for_daemon(name), [state] if state else [], user=user, target=on)
            jobs = list(map(job_from, connection.with_tails(connection.every_job(wanted))))
        if sort is not None:
            ordering = Ordering(as_text(sort))
            jobs.sort(
                key=lambda job: ordering.place(job.id, job.params, job.result), reverse=ordering.descending
            )
            ordering.check()
        return jobs

    def wait(self, jobs: Jobs, *, timeout: float | None = None) -> list[Job]:
        """The jobs, in the order given, once they have all ended. Raises TimeoutError after `timeout` seconds."""
        ids = _ids(jobs)
        deadline, ranges = _deadline(timeout), to_ranges(ids)
        with self._connect() as connection:
            while True:
                left = max(deadline - time.monotonic(), 0)
                if connection.wait(ranges, min(left, calls.LONGEST_WAIT))["done"]:
                    break
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"the jobs did not end within {timeout} s")
            found = {
                view["id"]: view for view in connection.with_tails(connection.every_job(job_filter(ranges)))
            }
            return [job_from(found.get(job_id) or connection.show(job_id)) for job_id in ids]

    def wait_any(self, jobs: Jobs, *, timeout: float | None = None) -> list[Job]:
        """Those of your jobs that have ended, as soon as there is one. After `timeout` seconds, an empty list."""
        ids, deadline, cursor = set(_ids(jobs)), _deadline(timeout), None
        with self._connect() as connection:
            while ids:
                cursor = watching.next_change(connection, ids, cursor, max(deadline - time.monotonic(), 0))
                _, ended, purged = watching.look(connection, ids)
                if purged:
                    raise NotFound(f"there is no job {min(purged)}; it may have been purged")
                if ended or time.monotonic() >= deadline:
                    return list(map(job_from, connection.with_tails(ended)))
        return []

    def logs(self, job: Job | int, *, lines: int | None = None) -> Logs:
        """What the job has written so far, or each log's last `lines`. Bytes that are not UTF-8 are replaced."""
        if lines is not None and not (isinstance(lines, int) and lines >= 0):
            raise Refused(f"lines is a number of lines, not {lines!r}")
        with self._connect() as connection:
            shown = connection.show(_plain(job))
            return Logs(_log(connection, shown, "stdout", lines), _log(connection, shown, "stderr", lines))

    def output(self, job: Job | int, folder: Path) -> list[str]:
        """Copies the output files of an ended job's sandbox into a folder, and returns their paths."""
        from gpuce.connections.travel.sandboxes import fetch_sandbox
        from gpuce.direct.hosts import is_on_a_host

        with self._connect() as connection:
            shown = connection.show(_plain(job))
            fetch = fetch_sandbox if is_on_a_host(connection, shown["target"]) else fetch_outputs
            return fetch(connection, shown, os.fspath(folder))

    def reply(self, job: Job | int) -> bytes:
        """What an ended job with a `payload` wrote into `$GPUCE_REPLY`."""
        from gpuce.connections.replies import read_reply

        with self._connect() as connection:
            return read_reply(connection, connection.show(_plain(job))["id"])

    def results(self, jobs: Jobs, folder: Path | None = None) -> list[str]:
        """Brings back what jobs have written on hosts, into their project or `folder`, and returns the paths.

        A file that has been edited here since is never overwritten. Both versions are kept, with a warning.
        """
        into = None if folder is None else for_daemon(os.path.abspath(folder))
        with self._connect() as connection:
            brought = connection.call(calls.BRING_BACK, {"ids": to_ranges(_ids(jobs)), "folder": into})
        for warning in brought["warnings"]:
            warnings.warn(warning, stacklevel=2)
        if brought["problems"]:
            raise GpuceError("; ".join(brought["problems"]))
        return list(map(from_daemon, brought["paths"]))

    def cancel(self, jobs: Jobs) -> int:
        """Returns at once; `wait` tells when they are gone. Jobs that have ended stay as they are."""
        return self._control("cancel", _ids_to_control(jobs))

    def hold(self, jobs: Jobs) -> int:
        """Keeps waiting jobs from starting."""
        return self._control("hold", _ids_to_control(jobs))

    def release(self, jobs: Jobs) -> int:
        """Lets held jobs start."""
        return self._control("release", _ids_to_control(jobs))

    def suspend(self, jobs: Jobs) -> int:
        """Pauses running jobs. They keep their GPUs."""
        return self._control("suspend", _ids_to_control(jobs))

    def resume(self, jobs: Jobs) -> int:
        """Lets suspended jobs go on."""
        return self._control("resume", _ids_to_control(jobs))

    def retry(self, jobs: Jobs, *, unset: str | Sequence[str] = (), **options: Unpack[JobOptions]) -> int:
        """Queues unsuccessful jobs again, under the same ids, and changed as by `update`."""
        return self._control("retry", _ids_to_control(jobs), options=self._changes(options, unset))

    def update(self, jobs: Jobs, *, unset: str | Sequence[str] = (), **options: Unpack[JobOptions]) -> int:
        """Changes the options of waiting or held jobs, and a running job's `time`. `unset` takes options away."""
        return self._control("update", _ids_to_control(jobs), options=self._changes(options, unset))

    def purge(self, jobs: Jobs | None = None, *, older_than: str | None = None) -> int:
        """Deletes ended jobs and their logs: these, or all of yours that ended longer ago than, say, `30d`."""
        if jobs is None and older_than is None:
            raise Refused('which jobs? Give them, or older_than, such as "30d"')
        if not isinstance(older_than, str | None):
            raise Refused(f'older_than is text with a unit, such as "30d", not {older_than!r}')
        return self._control("purge", None if jobs is None else _ids_to_control(jobs), older_than)

    def gpus(self, *, on: str | Sequence[str] | None = None) -> list[Gpu]:
        """`on` is a target, a list of them, or `"all"`. Of several, one that does not answer is `unreachable`."""
        environ = outside_job(self._environ())
        target = ",".join(map(as_text, _several(_plain(on or "")))) or environ.get("GPUCE_TARGET")
        with self._connect() as connection:
            devices = connection.call(calls.GPUS, {"target": target, "environ": environ, "required": True})
        return list(map(gpu_from, devices))

    def shares_folders(self, on: str | Sequence[str] | None = None) -> bool:
        """Whether jobs on this target, on all of these, or on the default one see this machine's folders."""
        from gpuce.direct.hosts import is_on_a_host

        def preview(target: str, **options: Unpack[JobOptions]) -> str:
            given = _canonical({**options, "gpus": 0, "on": target} if target else {**options, "gpus": 0})
            request = submission(self._environ(), command=["true"], options=given)
            return connection.call(calls.PREVIEW, request)["jobs"][0]["target"]

        named = ",".join(map(as_text, _several(_plain(on or "")))) or self._environ().get("GPUCE_TARGET", "")
        with self._connect() as connection:
            for target in named.split(","):
                if connection.url or is_on_a_host(connection, target):
                    return False
                if is_on_a_host(connection, target := preview(target, snapshot=False)):
                    return False
                try:
                    preview(target, output="any")  # Only a shared folder can hold a sandbox.
                except Refused:
                    return False
        return True

    def usage(
        self,
        *,
        by: str | Sequence[str] = "user",
        since: str | date | None = None,
        until: str | date | None = None,
        month: str | None = None,
        timezone: str | None = None,
    ) -> UsageReport:
        """The `rows` and the `total` of `gpuce usage --json`, whose flags the arguments stand for."""
        columns = [as_text(column) for column in _several(_plain(by))]
        start, end = _plain(since), _plain(until)
        with self._connect() as connection:
            return connection.call(
                calls.USAGE,
                {"by": columns, "since": start, "until": end, "month": month, "timezone": timezone},
            )

    def _queue(
        self,
        command: Sequence[Value | Path],
        params: Any,
        options: JobOptions,
        script: ScriptUse,
        table: SweepTable | str | None = None,
    ) -> list[Job]:
        if not isinstance(words := _plain(command), list):
            raise Refused('the command is a list of words, such as ["python", "train.py"]')
        request = submission(
            self._environ(),
            command=[as_text(word) for word in words],
            options=_canonical(options),
            params={name: _plain(_bounded(values)) for name, values in params.items()},
            table=table,
            script=script,
        )
        with self._connect() as connection:
            first = connection.call(calls.SUBMIT, request)["id"]
            return list(map(job_from, connection.every_job(job_filter([f"sweep:{first}"]))))

    def _environ(self) -> dict[str, str]:
        return {**os.environ, **self._overrides}

    def _connect(self) -> Connection:
        return open_connection(self._environ(), self._token)

    def _changes(self, options: JobOptions, unset: str | Sequence[str]) -> dict[str, Any]:
        return changes(_canonical(options), map(as_text, _several(_plain(unset))), self._environ())

    def _control(
        self,
        verb: Verb,
        ids: list[str] | None,
        older_than: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> int:
        with self._connect() as connection:
            result = connection.control(verb, job_filter(ids, older_than=older_than), options)
        for warning in result["warnings"]:
            warnings.warn(warning, stacklevel=3)
        if result["problems"]:
            raise Refused("; ".join(result["problems"]))
        return result["count"]


def _canonical(options: JobOptions) -> Options:
    if "params" in (plain := _plain(options)):
        raise Refused("`params` makes several jobs, and is not a job option; give it to `sweep`")
    given = canonical(plain, "job option")
    for name in given:
        if name in ("input", "output"):
            given[name] = list(map(as_text, given[name]))
    if all(isinstance(job, int) for job in given.get("after_each", [""])):
        given["after_each"] = [" ".join(to_ranges(given["after_each"]))]  # They are one sweep's jobs.
    return given


def _deadline(timeout: float | None) -> float:
    try:
        return time.monotonic() + (float("inf") if timeout is None else timeout)
    except TypeError:
        raise Refused(f"timeout is a number of seconds, not {timeout!r}") from None


def _log(connection: Connection, job: JobView, stream: Stream, lines: int | None) -> str:
    sink = io.BytesIO()
    connection.copy_log(job, stream, 0 if lines is None else connection.last_lines(job, stream, lines), sink)
    return sink.getvalue().decode(errors="replace")


def _ids_to_control(jobs: Jobs) -> list[str]:
    """The daemon complains of a job in the wrong state only if it was named by itself, and not in a range."""
    if not isinstance(plain := _plain(jobs), list):
        return [str(_id(plain))]
    return [ids if "-" in ids else f"{ids}-{ids}" for ids in to_ranges(map(_id, plain))]


def _bounded(values: object) -> object:
    """Enough of them for the daemon to refuse a sweep that is too large, or endless."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return islice(values, MAX_JOBS + 1)
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, Job):
        return value.id
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, Value) else str(value)


def _ids(jobs: Jobs) -> list[int]:
    return [_id(job) for job in _several(_plain(jobs))]


def _id(plain: Any) -> int:
    try:
        return int(str(plain))  # As text, since neither True nor 1.9 is job 1.
    except ValueError:
        raise Refused(f"{plain!r} is neither a Job nor a job's id") from None


def _several(plain: Any) -> list[Any]:
    return plain if isinstance(plain, list) else [plain]
