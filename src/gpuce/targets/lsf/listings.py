"""What LSF's commands print, read into statuses and rows. Pure."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from gpuce.targets.batch import Status
from gpuce.targets.batch.shell import unexpected

_STATES: dict[str, Any] = {
    **dict.fromkeys(["PEND", "PROV", "WAIT"], "waiting"),
    **dict.fromkeys(["USUSP", "SSUSP"], "suspended"),
    **dict.fromkeys(["DONE", "EXIT"], "ended"),
    "PSUSP": "held",
    "RUN": "running",
}
_CAUSES = {
    **dict.fromkeys(["RUNLIMIT", "CPULIMIT", "DEADLINE", "WINDOW"], "timeout"),
    **dict.fromkeys(["MEMLIMIT", "SWAP"], "oom"),
    **dict.fromkeys(["PREEMPT", "LOAD", "REQUEUE_OWNER", "REQUEUE_ADMIN", "CHKPNT"], "preempted"),
    **dict.fromkeys(["OWNER", "FORCE_OWNER", "ADMIN", "FORCE_ADMIN", "BUCKET_KILL"], "cancelled"),
    **dict.fromkeys(["PRE_EXEC_FAIL", "CWD_NOTEXIST"], "not_started"),
    **dict.fromkeys(["ZOMBIE", "RMS"], "node_failure"),
}
# What the commands say of a job that is unknown or over, and when they have nothing to list.
NO_JOB = r"is not found|No (matching |unfinished )?job found|has already finished"

_TERM = re.compile(r"TERM_([A-Z_]+)[^.;\n]*")
# A name may hold spaces, and a job that waits may have no host, so the name's end is found by the time.
_ROW = re.compile(r"(\d+) +\S+ +([A-Z]+) +\S+ +\S+ +(.*?) +\d\d/\d\d-\d\d:\d\d:\d\d ")
_WRAP = re.compile(r"\n {21,}")


# The jobs of a long listing stand in few different ways.
@lru_cache(maxsize=4096)
def status_of(stat: str, host: str = "", exit_reason: str = "", pend_reason: str = "") -> Status:
    state = _STATES.get(stat, "unknown")
    node = host.strip("-").partition(":")[0].rpartition("*")[2] or None
    if state == "ended":
        term = _TERM.search(exit_reason)
        cause = _CAUSES.get(term[1]) if term else None
        return Status(state, term[0] if term else stat, cause, node, exit_code=int(stat == "EXIT"))
    reason = " ".join(pend_reason.split()).strip(";-") if state in ("waiting", "held") else None
    return Status(state, reason or None, node=node)


def jobs_from_json(reply: str) -> dict[str, Status]:
    """`bjobs -json -o ...`. The record of an unknown id has only an error."""
    try:
        records = json.loads(reply, strict=False)["RECORDS"]
    except (ValueError, KeyError, TypeError):
        if _says_none(reply):
            return {}
        raise unexpected("LSF", reply) from None
    jobs = {}
    for job in records:
        if "ERROR" not in job:
            status = status_of(
                job.get("STAT", ""),
                job.get("FIRST_HOST", ""),
                job.get("EXIT_REASON", ""),
                job.get("PEND_REASON", ""),
            )
            gpus = _gpus(job.get("GPU_ALLOC", ""))
            jobs[_id(job["JOBID"], job.get("JOBINDEX"))] = replace(status, gpus=gpus) if gpus else status
        elif not re.search(NO_JOB, job["ERROR"]):
            raise unexpected("LSF", job["ERROR"])
    return jobs


def jobs_from_table(reply: str) -> dict[str, Status]:
    """`bjobs -w -W`, where only its name shows which task of an array a job is."""
    jobs = {}
    for line in reply.splitlines():
        if row := _ROW.match(line):
            host = "" if _STATES.get(row[2]) in ("waiting", "held") else row[3].partition(" ")[0]
            task = re.search(r"\[(\d+)\]$", row[3])
            jobs[_id(row[1], task and task[1])] = status_of(row[2], host)
        elif not line.startswith("JOBID ") and not _says_none(line):
            raise unexpected("LSF", line)
    return jobs


def jobs_from_long(reply: str) -> dict[str, Status]:
    """`-l` of bjobs, bhist and bacct, which wraps in mid-word. bhist shows a state only by its events."""
    before, *parts = re.split(r"^Job <(\d+(?:\[\d+\])?)>,", _WRAP.sub("", reply), flags=re.M)
    if not parts and not _says_none(before):
        raise unexpected("LSF", before)
    jobs = {}
    for native_id, text in zip(parts[::2], parts[1::2], strict=True):
        summary, _, events = text.partition("\n")
        if stated := re.search(r"Status <([A-Z]+)>", summary):
            stat = stated[1]
        elif re.search(r": (Exited|Completed <exit>)", events):
            stat = "EXIT"
        else:
            stat = "DONE" if ": Done successfully" in events else ""
        host = re.search(r"(?:Dispatched|Started)[^<\n]*<([^>]+)>", events)
        term = re.search(r"Completed <exit>; (.*)", events)
        waits = re.search(r"PENDING REASONS:\n((?: *\S.*\n?)+)", events)
        jobs[native_id] = status_of(stat, *(match[1] if match else "" for match in (host, term, waits)))
    return jobs


def hosts_from_table(reply: str) -> dict[str, list[dict[str, str]]]:
    """Each host's rows, by lower-case column. An indented row continues the host above."""
    header, *lines = reply.strip().splitlines() or [""]
    if not header.startswith("HOST_NAME"):
        raise unexpected("LSF", reply)
    columns = header.lower().split()[1:]
    hosts: dict[str, list[dict[str, str]]] = {}
    host = ""
    for line in filter(str.strip, lines):
        if not line[0].isspace():
            host, _, line = line.partition(" ")
        # The last column may hold spaces, and a host that is down has few cells.
        hosts.setdefault(host, []).append(
            dict(zip(columns, line.split(None, len(columns) - 1), strict=False))
        )
    return hosts


def resources_from_table(reply: str) -> dict[str, dict[str, tuple[int, int]]]:
    """`bhosts -s`: for each host and resource, how much there is and how much of that is reserved."""
    header, *lines = reply.strip().splitlines() or [""]
    if not header.startswith("RESOURCE"):
        if not header or re.search(r"No .*resource", header, re.I):
            return {}
        raise unexpected("LSF", reply)
    hosts: dict[str, dict[str, tuple[int, int]]] = {}
    amounts: dict[str, tuple[int, int]] = {}
    for line in filter(str.strip, lines):
        if row := re.match(r"(\S+) +([\d.]+) +([\d.]+) +(.*)", line):
            # The column TOTAL is what is left.
            amounts = {row[1]: (round(float(row[2]) + float(row[3])), round(float(row[3])))}
            line = row[4]
        elif not line[0].isspace():
            amounts = {}
        for host in line.split() if amounts else ():
            hosts.setdefault(host, {}).update(amounts)
    return hosts


def _gpus(allocation: str) -> int:
    """`host:0,0,1,1;host2:0,1` names a device once for each task that has it."""
    return sum(len(set(part.partition(":")[2].split(","))) for part in allocation.split(";") if ":" in part)


def _id(job: str, task: str | None) -> str:
    return job if task in (None, "", "0") or "[" in job else f"{job}[{task}]"


def _says_none(text: str) -> bool:
    return all(re.search(NO_JOB, line) for line in text.splitlines() if line.strip())
