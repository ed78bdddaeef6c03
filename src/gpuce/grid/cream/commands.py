"""The entry points."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from gpuce.api import calls
from gpuce.api.calls import Verb, job_filter
from gpuce.connections.outputs import fetch_outputs
from gpuce.grid.cream import names
from gpuce.grid.cream.names import JobId
from gpuce.grid.cream.program import Program, command
from gpuce.grid.cream.status import STATES, describe, field, state_of
from gpuce.model.errors import Refused
from gpuce.submitting import read_jdl, submission


@command("job-submit")
def submit(program: Program) -> None:
    """Submit JDL files, and print each job's id."""
    program.add("files", nargs="+", metavar="JDL")
    program.add("-r", "--resource", required=True, metavar="CEID", help="HOST[:PORT]/cream-BATCH-QUEUE")
    program.add("-o", "--output", metavar="FILE", help="add the ids to this file too")
    program.add("-V", "--vo", help="in place of the file's VirtualOrganisation")
    program.add("-a", "--autm-delegation", action="store_true", help="has no effect: nothing is delegated")
    program.add("-D", "--delegationId", metavar="ID", help="has no effect")
    program.add("-s", "--ftp-streams", metavar="N", help="has no effect")
    program.add("-L", "--leaseId", metavar="ID", help="is refused")
    flags = program.parse()
    if flags.leaseId:
        raise Refused("there are no leases, so nothing would end the job; leave --leaseId out")
    endpoint, where = names.parse_ce_id(flags.resource)
    with _id_printer(program, flags.output) as print_id:
        for path in flags.files:
            with program.going_on(path):
                parts = read_jdl(path, where)
                parts["options"].pop("queue", None)
                parts["options"] |= where
                parts["identity"]["vo"] = flags.vo or parts["identity"]["vo"]
                accepted = program.server(endpoint).call(calls.SUBMIT, submission(os.environ, **parts))
                print_id(JobId(endpoint, accepted["id"]))
                for warning in accepted["warnings"]:
                    program.log("WARN", f"[{path}] {warning}")


@command("job-list")
def list_jobs(program: Program) -> None:
    """Print the ids of your jobs."""
    program.add("endpoint", metavar="HOST[:PORT]")
    program.add("-o", "--output", metavar="FILE", help="add the ids to this file too")
    flags = program.parse()
    jobs = program.jobs_at(names.parse_endpoint(flags.endpoint))
    with _id_printer(program, flags.output) as print_id:
        for job_id in jobs:
            print_id(job_id)


@contextmanager
def _id_printer(program: Program, path: str | None) -> Iterator[Callable[[JobId], None]]:
    """The file is opened first, so that no job is submitted whose id cannot be kept."""
    known, size = [], os.path.getsize(path) if path and os.path.isfile(path) else 0
    if path and size:
        with suppress(Refused):
            known = names.id_lines(path)
    adding = known[:1] == [names.HEADER]
    if size and not adding:
        program.confirm(f"{path} is not a file of job ids. Do you want to overwrite it?")
    with open(path or os.devnull, "a+" if adding else "w", buffering=1) as file:
        if not adding:
            print(names.HEADER, file=file)
        elif os.pread(file.fileno(), 1, size - 1) != b"\n":
            print(file=file)

        def print_id(job_id: JobId) -> None:
            try:
                print(job_id, file=file)
            finally:
                print(job_id, flush=True)

        yield print_id


@command("job-status")
def status(program: Program) -> None:
    """Print the state of jobs."""
    program.add_jobs()
    program.add("-L", "--level", type=int, choices=[0, 1, 2], default=0, help="how much to say (default 0)")
    program.add("-s", "--status", metavar="A:B", help="only jobs in these states")
    program.add("-f", "--from", "--fromDate", dest="since", metavar="WHEN", help="only jobs submitted since")
    program.add("-t", "--to", "--toDate", dest="until", metavar="WHEN", help="only jobs submitted until")
    flags = program.parse(timeout_flag=None)
    wanted = flags.status.upper().split(":") if flags.status else STATES
    for state in set(wanted) - set(STATES):
        raise Refused(f"--status: {state[:60]!r} is not one of {', '.join(STATES)}")
    since, until = _seconds(flags.since, 0), _seconds(flags.until, float("inf"))
    for job_id in program.jobs():
        with program.going_on(job_id):
            job = program.server(job_id.endpoint).show(job_id.number)
            submitted = int(datetime.fromisoformat(job["submitted_at"]).timestamp())
            if state_of(job) in wanted and since <= submitted <= until:
                print(describe(job_id, job, flags.level))


def _seconds(text: str | None, default: float) -> float:
    try:
        return default if text is None else datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise Refused(f"{text!r} is not a time; write 'YYYY-MM-DD HH:mm:ss'") from None


@command("job-output")
def output(program: Program) -> None:
    """Fetch the output sandboxes of ended jobs."""
    program.add_jobs(allow_all=False)
    program.add("-D", "--dir", default=".", metavar="PARENT", help="where each job's folder is made")
    program.add("-s", "--num-streams", metavar="N", help="has no effect")
    flags = program.parse(timeout_flag="-T")
    for job_id in program.jobs():
        with program.going_on(job_id):
            server, folder = program.server(job_id.endpoint), os.path.join(flags.dir, job_id.folder)
            fetch_outputs(server, server.show(job_id.number), folder)
            program.log("INFO", f"For JobID [{job_id}] output will be stored in the dir {folder}")


def _control(verb: Verb, does: str, **in_state: Verb) -> Callable[[], int]:
    """`in_state` has the verb that gpuce uses instead for a job in some state."""

    def control(program: Program) -> None:
        program.add_jobs()
        flags = program.parse()
        jobs = program.jobs(unfinished=verb != "purge")
        program.confirm(f"Are you sure you want to {verb} specified job(s)")
        for job_id in jobs:
            with program.going_on(job_id):
                server, ids = program.server(job_id.endpoint), [str(job_id.number)]
                state = server.show(job_id.number)["state"] if in_state else ""
                # With --all, a job that the verb does not apply to is no error, and a range says so.
                ids = [f"{ids[0]}-{ids[0]}"] if flags.all else ids
                result = server.control(in_state.get(state, verb), job_filter(ids))
                for problem in result["problems"]:
                    raise Refused(problem)

    control.__doc__ = does
    return command(f"job-{verb}")(control)


cancel = _control("cancel", "Stop jobs, or take them out of the queue.")
purge = _control("purge", "Delete ended jobs and their sandboxes.")
suspend = _control("suspend", "Hold waiting jobs, and pause running ones.", waiting="hold", held="hold")
resume = _control("resume", "Let held and paused jobs go on.", waiting="release", held="release")


@command("service-info")
def service_info(program: Program) -> None:
    """Say whether a service answers, and who you are to it."""
    program.add("endpoint", metavar="HOST[:PORT]")
    program.add("-L", "--level", type=int, choices=[0, 1, 2], help="has no effect")
    me = program.server(names.parse_endpoint(program.parse().endpoint)).call(calls.WHOAMI, {})
    facts = {
        "Interface Version": 1,
        "Description": "gpuce",
        "Submission enabled": "YES" if "compute.create" in me["scopes"] else "NO",
        "Status": "RUNNING",
        "Batch systems": " ".join(me["targets"]),
        "Local User": me["user"],
    }
    print("\n".join(field(label, value, 18) for label, value in facts.items()))
