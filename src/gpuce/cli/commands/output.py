"""`gpuce output`."""

from __future__ import annotations

import os

from gpuce.api import calls
from gpuce.api.types import BroughtBack, JobView
from gpuce.cli.output import note, print_json, printable, warn
from gpuce.cli.parsing import Parser, command
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.connections.outputs import fetch_outputs
from gpuce.direct.hosts import is_on_a_host
from gpuce.model.errors import GpuceError, Refused, Unreachable
from gpuce.model.states import FINAL
from gpuce.system.localtext import for_daemon, from_daemon


@command("jobs", "fetch what a job wrote on a host, or its sandbox's outputs", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        "gpuce output 12", "gpuce output sweep:12", "gpuce wait 12; gpuce output 12 --dir results"
    )
    parser.add_argument("id", metavar="ID", help="a job, or sweep:N")
    parser.add_argument(
        "--dir", metavar="D", help="the folder to put them in (default: the project, or job-ID for a sandbox)"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    connection, folder = open_connection(), parsed.dir and os.path.expanduser(parsed.dir)
    if parsed.id.startswith("sweep:"):
        brought, nothing = _of_sweep(connection, parsed.id, folder), f"{parsed.id} has no new files"
    elif not (job := connection.show(parsed.id)).get("sandbox", True) and is_on_a_host(
        connection, job["target"]
    ):
        brought, nothing = (
            _from_hosts(connection, str(job["id"]), folder),
            f"job {job['id']} has no new files",
        )
    else:
        paths = _from_sandbox(connection, job, folder or f"job-{job['id']}")
        brought = {"paths": paths, "warnings": job["warnings"], "problems": []}
        nothing = f"job {job['id']} has no output files; it ran in {job['cwd']}"
    warn(brought["warnings"])
    if parsed.json:
        print_json(brought["paths"])
    elif brought["paths"]:
        print("\n".join(map(printable, brought["paths"])))
    elif not brought["problems"]:
        note(nothing)
    for problem in brought["problems"]:
        note(problem)
    return 1 if brought["problems"] else 0


def _of_sweep(connection: Connection, word: str, folder: str | None) -> BroughtBack:
    """Each sandbox has a folder of its own, and those of unfinished jobs are passed over."""
    jobs = list(connection.every_job(calls.job_filter([word])))
    if not connection.show(jobs[0]["id"]).get("sandbox", True):
        if not any(is_on_a_host(connection, target) for target in {job["target"] for job in jobs}):
            raise Refused(f"{word} has no sandbox, and none of its jobs is on a host")
        return _from_hosts(connection, word, folder)
    brought: BroughtBack = {"paths": [], "warnings": [], "problems": []}
    for job in jobs:
        try:
            if job["state"] in FINAL:
                brought["paths"] += _from_sandbox(
                    connection, job, os.path.join(folder or "", f"job-{job['id']}")
                )
        except Unreachable:
            raise
        except GpuceError as error:
            brought["problems"].append(str(error))
    return brought


def _from_hosts(connection: Connection, word: str, folder: str | None) -> BroughtBack:
    """The paths are from the current folder, if they lie in it."""
    into = for_daemon(os.path.abspath(folder)) if folder else None
    brought = connection.call(calls.BRING_BACK, {"ids": [word], "folder": into})
    here = os.path.join(os.getcwd(), "")
    return {**brought, "paths": [from_daemon(path).removeprefix(here) for path in brought["paths"]]}


def _from_sandbox(connection: Connection, job: JobView, folder: str) -> list[str]:
    if not is_on_a_host(connection, job["target"]):
        return fetch_outputs(connection, job, folder)
    from gpuce.connections.travel.sandboxes import fetch_sandbox

    return fetch_sandbox(connection, job, folder)
