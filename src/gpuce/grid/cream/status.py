"""A job in CREAM's states, and in the layout of `glite-ce-job-status`."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

from gpuce.api.types import JobHistory
from gpuce.grid.cream.names import JobId

STATES = (
    *("REGISTERED", "PENDING", "IDLE", "RUNNING", "REALLY-RUNNING", "CANCELLED", "HELD"),
    *("DONE-OK", "DONE-FAILED", "PURGED", "ABORTED", "UNKNOWN"),
)
_STATES = {
    "waiting": "IDLE",
    "held": "HELD",
    "running": "REALLY-RUNNING",
    "suspended": "HELD",
    "succeeded": "DONE-OK",
    "failed": "DONE-FAILED",
    "cancelled": "CANCELLED",
    "lost": "ABORTED",
}
_RULE = "-" * 19


def state_of(job: JobHistory) -> str:
    if job["state"] == "failed" and job["reason_code"] in ("exit_code", "signal"):
        return "DONE-OK"  # For CREAM, how the program itself ended is no failure of the job's.
    if job["state"] == "failed" and job["reason_code"] == "refused":
        return "ABORTED"
    if job["state"] == "waiting" and job["target"] != "local" and not job["native_id"]:
        return "PENDING"
    return _STATES[job["state"]]


def describe(job_id: JobId, job: JobHistory, level: int) -> str:
    """Levels 1 and 2 need the job's events."""
    state = state_of(job)
    facts: dict[str, object] = {"Current Status" if level else "Status": state}
    if level == 2:
        facts["Working Dir"] = job["cwd"]
    if job["ended_at"]:
        facts["ExitCode"] = 128 + job["signal"] if job["signal"] else job["exit_code"]
    if state in ("DONE-FAILED", "ABORTED"):
        facts["FailureReason"] = job["reason"]
    elif job["reason"] and state != "DONE-OK":
        facts["Description"] = job["reason"]
    if level:
        facts["Grid JobID"] = None
    if level == 2:
        facts |= {
            "LRMS Abs JobID": job["native_id"] and f"{job['target']}/{job['native_id']}",
            "LRMS JobID": job["native_id"],
            "Deleg Proxy ID": None,
            "Worker Node": job["node"],
            "Local User": job["user"],
            "Type": "Normal",
        }
    lines = [field(label, value, 14 if level else 13) for label, value in facts.items()]
    if level:
        lines += ["", "Job status changes:", _RULE, *_changes(job), "", "Issued Commands:", _RULE]
        lines += _commands(job)
    return "\n".join([f"\n******  JobID=[{job_id}]", *(line and f"\t{line}" for line in lines), "\n"])


def field(label: str, value: object, width: int) -> str:
    return f"{label:{width}} = [{'N/A' if value is None else one_line(str(value))}]"


def one_line(text: str) -> str:
    """A job's text must not pass for another line of the report."""
    return "".join(c if c.isprintable() else " " for c in text)


def _changes(job: JobHistory) -> Iterator[str]:
    names = {"submitted": "REGISTERED", **_STATES}
    changes = [(names[one["event"]], one["at"]) for one in job["events"] if one["event"] in names]
    if job["ended_at"]:
        changes[-1] = state_of(job), job["ended_at"]
    for state, at in changes:
        moment = datetime.fromisoformat(at).astimezone()
        yield f"{field('Status', state, 14)} - [{moment:%a %d %b %Y %H:%M:%S}] ({int(moment.timestamp())})"


def _commands(job: JobHistory) -> Iterator[str]:
    names, paused = ["JOB_REGISTER", "JOB_START"], False
    for event in (one["event"] for one in job["events"]):
        if event in ("cancelling", "cancelled") and names[-1] != "JOB_CANCEL":
            names.append("JOB_CANCEL")
        elif event in ("held", "suspended"):
            names.append("JOB_SUSPEND")
        elif paused and event in ("waiting", "running"):
            names.append("JOB_RESUME")
        paused = event in ("held", "suspended")
    for name in names:
        yield ""
        yield "*** " + field("Command Name", name, 25)
        yield "    " + field("Command Category", "JOB_MANAGEMENT", 25)
        yield "    " + field("Command Status", "SUCCESSFULL", 25)  # CREAM's spelling.
