"""The Python API. Import its names from `gpuce`."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

from gpuce.connections import connection, every_job
from gpuce.connections.outputs import fetch_outputs
from gpuce.formats.options import canonical
from gpuce.formats.sweep import MAX_JOBS, as_text
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.ids import to_ranges
from gpuce.model.states import FINAL
from gpuce.submitting import submission
from gpuce.system.context import outside_job
from gpuce.system.localtext import for_daemon, from_daemon

__all__ = ["Client", "Gpu", "GpuceError", "Job", "JobOptions", "Logs", "Refused", "Usage"]

Path = str | os.PathLike[str]
Value = str | int | float | bool
_Record = TypeVar("_Record", "Job", "Gpu", "Usage")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Over all of a job's attempts. None is unknown."""

    gpu_seconds: float | None
    cpu_seconds: float | None
    mean_utilization: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as it stood when it was fetched. The fields are named as in `gpuce show --json`."""

    id: int
    name: str
    user: str
    target: str
    native_id: str | None
    state: str
    reason: str | None
    reason_code: str | None
    stale: bool
    exit_code: int | None
    signal: int | None
    warnings: list[str]
    command: list[str]
    cwd: str
    stdout_path: str | None
    stderr_path: str | None
    sweep: int | None
    params: dict[str, str]
    attempts: int
    node: str | None
    request: dict[str, Any]
    gpus: list[dict[str, Any]]
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    usage: Usage

    @property
    def done(self) -> bool:
        return self.state in FINAL


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A row of `gpuce gpus`."""

    index: int | None
    uuid: str | None
    vendor: str | None
    model: str | None
    memory_bytes: int | None
    state: str
    reason: str | None
    node: str
    target: str
    jobs: list[int]


class Logs(NamedTuple):
    stdout: str
    stderr: str


class JobOptions(TypedDict, total=False):
    """The command line's job options. Sizes and durations are text with a unit, such as `24G` and `2h`."""

    gpus: int
    gpu_model: str
    gpu_mem: str
    gpu_vendor: str
    gpu_mode: str
    mics: int
    share: bool
    isolate: bool
    cpus: int
    mem: str
    time: str
    name: str
    cwd: Path
    stdout: Path
    stderr: Path
    env: Mapping[str, Value] | Sequence[str]
    env_file: Path | Sequence[Path]
    clean_env: bool
    input: Path | Sequence[Path]
    output: str | Sequence[str]
    image: str
    runtime: str
    mount: Path | Sequence[Path]
    entrypoint: str
    priority: int
    after: Job | int | Sequence[Job | int]
    after_any: Job | int | Sequence[Job | int]
    retries: int
    max_running: int
    grace: str
    signal: str
    key: str
    on: str
    queue: str
    nodes: int
    account: str
    qos: str
    constraint: str
    native: str | Sequence[str]


class Client:
    """Your queue. It starts the daemon when it needs one, and may be shared between threads.

    `home`, `pretend` and `server` stand for GPUCE_HOME, GPUCE_PRETEND and GPUCE_SERVER. Without `token`, a
    server's is found as WLCG's tools find it. Methods raise `Refused` for a wrong call or an invalid job,
    and `GpuceError` for other failures.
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
        return self.sweep(command, {}, **options)[0]

    def sweep(
        self,
        command: Sequence[Value | Path],
        params: Mapping[str, Iterable[Value]],
        **options: Unpack[JobOptions],
    ) -> list[Job]:
        """Queues a job for each combination of `params`, with `{name}` replaced by each one's value."""
        if not isinstance(words := _plain(command), list):
            raise Refused('the command is a list of words, such as ["python", "train.py"]')
        if not hasattr(params, "items"):
            raise Refused('params is a dictionary, such as {"lr": [0.1, 0.01]}')
        given = canonical(_plain(options), "job option", also=("input", "output"))
        for name in given.keys() & {"input", "output"}:
            given[name] = [as_text(one) for one in _several(given[name])]
        sent = submission(
            self._environ(),
            command=[as_text(word) for word in words],
            options=given,
            params={name: _plain(_bounded(values)) for name, values in params.items()},
        )
        accepted = self._call("submit", sent=sent)
        return self._fetch(ids=[f"sweep:{accepted['first']}"])

    def job(self, job: Job | int) -> Job:
        return _job(self._call("show", job=str(_plain(job))))

    def jobs(self, *, name: str | None = None, state: str | None = None) -> list[Job]:
        """The queue's stored jobs, or those with this name or state.

        A system daemon lists other users' too, without their private fields; `Job.user` says whose each is.
        Unless you are an administrator, `name` finds only yours. A WLCG token sees only its subject's jobs.
        """
        if state and not isinstance(state, str):
            raise Refused(f'state is one word, such as "failed", not {state!r}')
        return self._fetch(name=for_daemon(name), states=[state] if state else [])

    def wait(self, jobs: Job | int | Iterable[Job | int], *, timeout: float | None = None) -> list[Job]:
        """The jobs, in the order given, once they have all ended. Raises TimeoutError after `timeout` seconds."""
        ids = _ids(jobs)
        try:
            deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        except TypeError:
            raise Refused(f"timeout is a number of seconds, not {timeout!r}") from None
        while True:
            left = max(deadline - time.monotonic(), 0)
            if self._call("wait", ids=to_ranges(ids), timeout=min(left, 30))["done"]:
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the jobs did not end within {timeout} s")
        found = {job.id: job for job in self._fetch(ids=to_ranges(ids))}
        return [found.get(job_id) or self.job(job_id) for job_id in ids]

    def logs(self, job: Job | int) -> Logs:
        """What the job has written so far. Bytes that are not UTF-8 are replaced."""
        found = self.job(job)
        sinks = {stream: io.BytesIO() for stream in Logs._fields}
        with closing(connection(self._environ(), self._token)) as daemon:
            for stream, sink in sinks.items():
                daemon.copy_log(vars(found), stream, 0, sink)
        return Logs(*(sink.getvalue().decode(errors="replace") for sink in sinks.values()))

    def output(self, job: Job | int, folder: Path) -> list[str]:
        """Copies the output files of an ended job's sandbox into a folder, and returns their paths."""
        with closing(connection(self._environ(), self._token)) as daemon:
            return fetch_outputs(daemon, vars(self.job(job)), os.fspath(folder))

    def cancel(self, jobs: Job | int | Iterable[Job | int]) -> None:
        """Returns at once; `wait` tells when they are gone. Jobs that have ended stay as they are."""
        result = self._call("control", verb="cancel", ids=to_ranges(_ids(jobs)), asked_at=time.time())
        if result["problems"]:
            raise GpuceError("; ".join(result["problems"]))

    def gpus(self, *, on: str | None = None) -> list[Gpu]:
        environ = outside_job(self._environ())
        listed = self._call("gpus", target=on or environ.get("GPUCE_TARGET"), environ=environ)
        return [_record(Gpu, fields) for fields in listed]

    def _environ(self) -> dict[str, str]:
        return {**os.environ, **self._overrides}

    def _call(self, method: str, **arguments: Any) -> Any:
        with closing(connection(self._environ(), self._token)) as daemon:
            return daemon.call(method, **arguments)

    def _fetch(self, **selection: Any) -> list[Job]:
        with closing(connection(self._environ(), self._token)) as daemon:
            return [_job(fields) for fields in every_job(daemon, **selection)]


def _bounded(values: Iterable[Value]) -> Iterable[Value]:
    """Enough of them for the daemon to refuse a sweep that is too large, or endless."""
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return islice(values, MAX_JOBS + 1) if several else values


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


def _ids(jobs: Job | int | Iterable[Job | int]) -> list[int]:
    return [_id(job) for job in _several(_plain(jobs))]


def _id(plain: Any) -> int:
    try:
        return int(plain)
    except (TypeError, ValueError):
        raise Refused(f"{plain!r} is neither a Job nor a job's id") from None


def _several(plain: Any) -> list[Any]:
    return plain if isinstance(plain, list) else [plain]


def _record(kind: type[_Record], view: Mapping[str, Any]) -> _Record:
    return kind(**{field.name: view[field.name] for field in fields(kind)})


def _job(view: dict[str, Any]) -> Job:
    times = {key: view[key] and datetime.fromisoformat(view[key]) for key in view if key.endswith("_at")}
    paths = {key: view[key] and from_daemon(view[key]) for key in ("cwd", "stdout_path", "stderr_path")}
    return _record(Job, {**view, **times, **paths, "usage": _record(Usage, view["usage"])})
