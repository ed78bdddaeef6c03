"""What jobs have written in their copies on a host: bringing it back, and purging only what has come back."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gpuce.api import calls
from gpuce.api.calls import ControlParams
from gpuce.api.types import BroughtBack, Changed, JobView, unchanged
from gpuce.connections.base import Connection
from gpuce.connections.travel.live import copy_of, fetch_results, forget
from gpuce.model.errors import GpuceError, Unreachable
from gpuce.model.ids import to_ranges
from gpuce.model.states import FINAL
from gpuce.system.localtext import for_daemon, from_daemon
from gpuce.workspace.layout import some_of


def bring_back(
    connection: Connection, jobs: Iterable[JobView], folder: str | None, is_last: bool = False
) -> BroughtBack:
    """The folder and the paths are spelt as a daemon's would be."""
    brought: BroughtBack = {"paths": [], "warnings": [], "problems": []}
    for job, *_ in _by_copy(jobs):
        try:
            paths, warnings, problem = fetch_results(connection, job, folder and from_daemon(folder), is_last)
        except Unreachable:
            raise
        except GpuceError as error:
            paths, warnings, problem = [], [], str(error)
        brought["paths"] += for_daemon(paths)
        brought["warnings"] += warnings
        brought["problems"] += filter(None, [problem])
    return brought


def purge(
    connection: Connection, params: ControlParams, pass_on: Callable[[ControlParams], Changed]
) -> Changed:
    """The host is given only the ids of jobs whose results are here, so it cannot purge one that ends meanwhile."""
    wanted = calls.job_filter(
        params["ids"],
        params["name"],
        params["states"],
        params["older_than"],
        params["user"],
        params["target"],
        params.get("search"),
    )
    if wanted["ids"] is None and wanted["user"] is None:
        wanted["ids"] = connection.call(calls.SELECT, {**wanted, "unfinished": False})
    jobs = list(connection.every_job(wanted, strict=False))
    ended = {job["id"]: job for job in jobs if job["state"] in FINAL}
    named = {int(word) for word in params["ids"] or () if word.isdecimal()}
    problems = [
        f"cannot purge job {job['id']}: it has not ended; cancel it first"
        for job in jobs
        if job["id"] in named - ended.keys()
    ]
    warnings = []
    for sharing in _by_copy(ended.values()):
        brought = bring_back(connection, sharing, None, is_last=True)
        warnings += [f"brought back {some_of(brought['paths'])}"] if brought["paths"] else []
        warnings += brought["warnings"]
        if brought["problems"]:
            kept = to_ranges(ended.pop(job["id"])["id"] for job in sharing)
            problems.append(f"cannot purge job {some_of(kept)}: {brought['problems'][0]}")
    # The host says what is wrong with an id that has no job.
    ids = [*to_ranges(ended), *map(str, sorted(named - {job["id"] for job in jobs}))]
    changed = pass_on({**params, "ids": ids}) if ids else unchanged()
    for job, *_ in _by_copy(ended.values()):
        warnings += forget(connection, job)
    return {**changed, "problems": problems + changed["problems"], "warnings": warnings + changed["warnings"]}


def _by_copy(jobs: Iterable[JobView]) -> list[list[JobView]]:
    """Those that run in a copy of a project, with the others that share it."""
    sharing: dict[str, list[JobView]] = {}
    for job in jobs:
        if copy := copy_of(job):
            sharing.setdefault(copy, []).append(job)
    return list(sharing.values())
