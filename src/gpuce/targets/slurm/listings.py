"""Asking `squeue` and `sacct` about jobs.

A job that was sent to a cluster by name has that name in its id, as sbatch prints it: `123;other`, or `123_4;other`.
"""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuce.targets.batch import CommandFailed, Origin, Shell, Status
from gpuce.targets.batch.replies import moment
from gpuce.targets.batch.shell import unexpected
from gpuce.targets.slurm.commands import numbers, on, plain
from gpuce.targets.slurm.nodes import reason_of
from gpuce.targets.slurm.states import node_of, status_of

_Row = dict[str, str]
# How long the accounting may take to hear of a job's end.
_ACCOUNTING_LAG = 20
# A command's argument has a limited length.
_IDS_AT_ONCE = 2000
# Each command's fields, by the names that `status_of` uses.
_LISTED = {
    "job": "JobArrayID",
    "state": "State",
    "node": "NodeList",
    "start": "StartTime",
    "end": "EndTime",
    "wait_status": "exit_code",
    "tres": "tres-alloc",
    "per_job": "tres-per-job",
    "per_node": "tres-per-node",
    "per_task": "tres-per-task",
    "per_socket": "tres-per-socket",
    "nodes": "NumNodes",
    "tasks": "NumTasks",
    "sockets": "Sockets",
    "limit": "TimeLimit",
    "reason": "Reason",
    "name": "Name",
    "command": "Command",
}
# These are cut short, since each task of an array repeats its owner's text, which may be of any length.
_WIDTHS = {"Name": 64, "Command": 512}
_ACCOUNTED = {
    "job": "JobID",
    "state": "State",
    "node": "NodeList",
    "start": "Start",
    "end": "End",
    "exit": "ExitCode",
    "tres": "AllocTRES",
    "uid": "UID",
    "name": "JobName",
    "folder": "WorkDir",
}


def native_id(job: str, cluster: str) -> str:
    return f"{job};{cluster}" if cluster else job


def task_ids(job: str, size: int, cluster: str) -> list[str]:
    tasks = [job] if size == 1 else [f"{job}_{task}" for task in range(1, size + 1)]
    return [native_id(task, cluster) for task in tasks]


def by_cluster(ids: Iterable[str]) -> dict[str, list[str]]:
    """The jobs as each cluster knows them."""
    jobs: dict[str, list[str]] = {}
    for job, _, cluster in (one.partition(";") for one in ids):
        jobs.setdefault(cluster, []).append(job)
    return jobs


def find(shell: Shell, name: str, size: int, clusters: str) -> list[str] | None:
    fields = {"job": "ArrayJobID", "state": "State", "node": "NodeList", "cluster": "Cluster"}
    for row in _listed(shell, fields, *on(clusters), f"--user={shell.user.uid}", f"--name={name}"):
        # A request that Slurm refuses may still use up an id, and show as a job that failed on no node.
        if row["state"] != "FAILED" or row["node"]:
            return task_ids(row["job"], size, clusters and row["cluster"])
    return None


def find_ended(shell: Shell, name: str, size: int, own_cluster: str) -> list[str] | None:
    fields = {"job": "JobID", "node": "NodeList", "cluster": "Cluster"}
    wanted = "--allclusters", f"--user={shell.user.uid}", f"--name={name}", "--starttime=now-30days"
    for row in filter(node_of, _accounted(shell, fields, *wanted)):
        cluster = "" if row["cluster"] == own_cluster else row["cluster"]
        return task_ids(row["job"].partition("_")[0], size, cluster)
    return None


def status(shell: Shell, ids: Sequence[str], resource: str) -> dict[str, Status]:
    statuses: dict[str, Status] = {}
    groups, failures = by_cluster(ids), []
    users = ",".join(str(user.uid) for user in shell.users)
    for cluster, jobs in groups.items():
        try:
            rows = _listed(shell, _LISTED, *on(cluster), "--array", f"--user={users}")
        except CommandFailed as error:
            # One cluster that is down must not hide the others' jobs.
            failures.append(error)
            found = dict.fromkeys(jobs, Status("unknown", unanswered=str(error)))
        else:
            wanted = set(jobs)
            found = {row["job"]: status_of(row, resource) for row in rows if row["job"] in wanted}
            found |= _cancelled_on_a_node(shell, cluster, found)
        statuses |= {native_id(job, cluster): one for job, one in found.items()}
    if failures and len(failures) == len(groups):
        raise failures[0]
    return statuses


def expected_start(shell: Shell, native: str) -> float | None:
    """What `squeue --start` shows. Slurm has none until its backfill has planned the job."""
    job, _, cluster = native.partition(";")
    fields = {"job": "JobArrayID", "state": "State", "start": "StartTime"}
    rows = _listed(shell, fields, *on(cluster), "--array", f"--jobs={job}")
    return next(
        (moment(row["start"]) for row in rows if (row["job"], row["state"]) == (job, "PENDING")), None
    )


def history(shell: Shell, ids: Sequence[str], resource: str) -> dict[str, Status]:
    statuses = {}
    for cluster, jobs in by_cluster(ids).items():
        for job, row in _accounts_of(shell, cluster, jobs).items():
            # The database may go on calling a job running that the controller has lost.
            if (one := status_of(row, resource)).state == "ended":
                statuses[native_id(job, cluster)] = replace(one, cancelled_by_site=_by_another(row))
    return statuses


def origins(shell: Shell, ids: Iterable[str]) -> dict[str, Origin]:
    """An owner can change the name and the folder in the accounting. Slurm 21.08 added the submit command."""
    found = {}
    for cluster, jobs in by_cluster(ids).items():
        for job, row in _accounts_of(shell, cluster, jobs, {"job": "JobID", "line": "SubmitLine"}).items():
            found[native_id(job, cluster)] = Origin(row["line"])
    return found


def _cancelled_on_a_node(shell: Shell, cluster: str, statuses: Mapping[str, Status]) -> dict[str, Status]:
    """When a prolog fails, Slurm cancels the job in root's name. Its accounting or the node's reason shows that."""
    # A script that had started would have failed, or died of SIGKILL or SIGTERM.
    suspects = {
        job: one
        for job, one in statuses.items()
        if one.cause == "cancelled" and one.node and not one.exit_code and one.signal not in (9, 15)
    }
    accounts = None
    with suppress(CommandFailed):
        accounts = suspects and _accounts_of(shell, cluster, suspects)
    judged, reasons = {}, {}
    for job, one in suspects.items():
        row = (accounts or {}).get(job, {"state": ""})
        if row["state"].startswith("CANCELLED") and row["uid"] != "0":
            judged[job] = replace(one, cancelled_by_site=_by_another(row))
        elif (
            accounts is not None
            and row.get("uid") != "0"
            and time.time() < (one.ended_at or 0) + _ACCOUNTING_LAG
        ):
            judged[job] = replace(
                one, state="running", reason=None, cause=None, exit_code=None, signal=None, ended_at=None
            )
        else:
            if one.node not in reasons:
                reasons[one.node] = _prolog_failed(shell, cluster, one.node or "")
            judged[job] = replace(one, cancelled_by_site=reasons[one.node])
    return judged


def _by_another(row: _Row) -> bool:
    canceller = re.fullmatch(r"CANCELLED by (\d+)", row["state"])
    return bool(canceller and canceller[1] != row["uid"] and node_of(row))


def _prolog_failed(shell: Shell, cluster: str, nodes: str) -> bool:
    with suppress(CommandFailed):
        listing = plain(shell)("scontrol", *on(cluster), "--all", "--oneliner", "show", "nodes", nodes)
        return any("prolog" in reason_of(line).lower() for line in listing.splitlines())
    return False


def _accounts_of(
    shell: Shell, cluster: str, jobs: Iterable[str], fields: Mapping[str, str] = _ACCOUNTED
) -> dict[str, _Row]:
    arrays = sorted({job.partition("_")[0] for job in jobs})
    accounts: dict[str, _Row] = {}
    for first in range(0, len(arrays), _IDS_AT_ONCE):
        wanted = f"--jobs={','.join(arrays[first : first + _IDS_AT_ONCE])}"
        rows = _accounted(shell, fields, *on(cluster), wanted)
        accounts |= {job: row for row in rows for job in _expand(row["job"])}
    return accounts


def _expand(listed: str) -> list[str]:
    """sacct has one row, such as `28_[2-3%2]`, for the tasks that never started."""
    match = re.fullmatch(r"(\d+)_\[([\d,-]+)(%\d+)?\]", listed)
    return [f"{match[1]}_{task}" for task in numbers(match[2])] if match else [listed]


def _listed(shell: Shell, fields: Mapping[str, str], *wanted: str) -> list[_Row]:
    end = _field_end()
    columns = ",".join(f"{field}:{_WIDTHS.get(field, '')}{end}" for field in fields.values())
    asking = plain(shell, SQUEUE_FORMAT2=columns)
    return list(_rows(asking("squeue", "--noheader", "--all", "--states=all", *wanted), fields, end))


def _accounted(shell: Shell, fields: Mapping[str, str], *wanted: str) -> list[_Row]:
    end = _field_end()
    shape = (
        "--allocations",
        "--noheader",
        "--parsable",
        f"--delimiter={end}",
        f"--format={','.join(fields.values())}",
    )
    return list(_rows(plain(shell)("sacct", *shape, *wanted), fields, end))


def _field_end() -> str:
    """A job's name can hold any text, and so could pass for further fields and rows if this were known."""
    return f"|{secrets.token_hex(6)}|"


def _rows(listing: str, names: Mapping[str, str], end: str) -> Iterator[_Row]:
    *fields, rest = listing.split(end)
    if len(fields) % len(names) or _without_headings(rest):
        raise unexpected("Slurm", listing.replace(end, "|"))
    for start in range(0, len(fields), len(names)):
        first, *others = fields[start : start + len(names)]
        if len((job := _without_headings(first)).split()) != 1:
            raise unexpected("Slurm", first)
        yield dict(zip(names, [job, *map(str.strip, others)], strict=True))


def _without_headings(text: str) -> str:
    return re.sub(r"^CLUSTER: .*", "", text, flags=re.M).strip()
