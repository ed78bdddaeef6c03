"""What Grid Engine's commands print. Pure. A job's id is `12`, and that of an array's task `12.3`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from msgspec.structs import replace

from gpuce.targets.batch import Status
from gpuce.targets.batch.replies import moment
from gpuce.targets.batch.replies import number as leading_number
from gpuce.targets.batch.shell import unexpected

# The `failed` codes of accounting. Those that are not here leave the verdict to the receipt.
_CAUSES = {
    **dict.fromkeys([*range(1, 12), 26, 27, 28, 29, 31, 32, 33, 34, 35, 36, 38], "not_started"),
    **dict.fromkeys([19, 20, 21, 22], "node_failure"),
    **dict.fromkeys([24, 25], "preempted"),
    **dict.fromkeys([37, 44, 45], "timeout"),
    46: "oom",
}
# A job's variables may have these, and Grid Engine passes them on.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Complex(NamedTuple):
    type: str
    # NO, YES for each slot, JOB or HOST.
    consumable: str


class GpuComplex(NamedTuple):
    """The complex in which a site counts GPUs."""

    name: str | None = None
    per_slot: bool = False

    def total(self, amount: str | None, slots: int) -> int | None:
        if (each := leading_number(amount)) is None:
            return None
        # A slot's share may have been rounded down.
        return math.ceil(each * (slots if self.per_slot else 1) - 1e-6)


_NO_GPUS = GpuComplex()


class Host(NamedTuple):
    name: str
    # Of a consumable, this is what is left.
    resources: dict[str, str]
    memory_bytes: int | None
    # The slots and the state letters of each queue there.
    queues: dict[str, tuple[int, str]]


def complexes(listing: str) -> dict[str, Complex]:
    """From `qconf -sc`."""
    rows = [line.split() for line in listing.splitlines() if line.strip() and not line.startswith("#")]
    found = {row[0]: Complex(row[2], row[5]) for row in rows if len(row) >= 8}
    if "slots" not in found:
        raise unexpected("Grid Engine", listing)
    return found


def fields(listing: str) -> dict[str, str]:
    """From the `name value` lines of qconf and qacct."""
    lines = re.sub(r"\\\n\s*", "", listing).splitlines()
    return {pair[0]: pair[1].strip() for line in lines if len(pair := line.split(None, 1)) == 2}


def capacity(listing: str, name: str) -> int | None:
    """From `qconf -se`, which has `gpu=4`, or `gpu=2(gpu0 gpu1)` for an RSMAP."""
    if (values := fields(listing).get("complex_values")) is None:
        raise unexpected("Grid Engine", listing)
    match = re.search(rf"(?:^|[,\s]){re.escape(name)}=(\d+)", values)
    return int(match[1]) if match else None


def size(text: str | None) -> int | None:
    """Capital suffixes count in 1024s, and small ones in 1000s."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text or "")):
        return None
    power = " kmgt".index(match[2].lower() or " ")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power) or None


def hosts(listing: str) -> Iterator[Host]:
    """From `qhost -xml -q -F`."""
    for host in _xml(listing, "qhost").iter("host"):
        queues = {queue.attrib["name"]: _values(queue, "queuevalue") for queue in host.iter("queue")}
        if queues:
            yield Host(
                host.attrib["name"],
                _values(host, "resourcevalue"),
                size(_values(host, "hostvalue").get("mem_total")),
                {name: (int(queue["slots"]), queue["state_string"]) for name, queue in queues.items()},
            )


def jobs(listing: str, gpu: GpuComplex = _NO_GPUS) -> dict[str, Status]:
    """From `qstat -xml -r`, which has one entry for all of an array's tasks that wait alike."""
    found: dict[str, Status] = {}
    for job in _xml(listing, "job_info").iter("job_list"):
        node = job.findtext("queue_name", "").partition("@")[2] or None
        slots, job_number = int(job.findtext("slots") or 1), job.findtext("JB_job_number", "")
        status = replace(
            _status(job.findtext("state", ""), node),
            started_at=moment(job.findtext("JAT_start_time")) if node else None,
            gpus=gpu.total(_values(job, "hard_request").get(gpu.name or ""), slots),
            cpus=slots,
            label=job.findtext("JB_name"),
        )
        tasks = [f"{job_number}.{task}" for task in _tasks(job.findtext("tasks", ""))]
        found |= dict.fromkeys(tasks or [job_number], status)
    return found


def number_of(listing: str, name: str) -> str | None:
    """From `qstat -xml`: the job with this name."""
    named = (job for job in _xml(listing, "job_info").iter("job_list") if job.findtext("JB_name") == name)
    return next((job.findtext("JB_job_number") for job in named), None)


def reasons(listing: str) -> dict[str, str]:
    """From `qstat -j`: why each job waits by its number, and each error by `NUMBER.TASK`."""
    found = {}
    for block in _blocks(listing):
        if number := re.search(r"^job_number:\s+(\d+)", block, re.M):
            for task, error in re.findall(r"^error reason\s+(\d+):\s+(?:.*?\]: )?(.*)", block, re.M):
                found[f"{number[1]}.{task}"] = error
            info = re.search(r"^scheduling info:(.*(?:\n +.*)*)", block, re.M)
            if info and "turned off" not in info[1]:
                found[number[1]] = "; ".join(line.strip() for line in info[1].strip().splitlines()[:3])
    return found


def scripts(listing: str) -> dict[str, str]:
    """From `qstat -xml -j`: each job's script by its number, as it was named to qsub."""
    if "<unknown_jobs" in listing[:100]:
        return {}
    jobs = _xml(listing, "detailed_job_info").iterfind("djob_info/*")
    return {job.findtext("JB_job_number", ""): job.findtext("JB_script_file", "") for job in jobs}


def submissions(listing: str) -> dict[str, tuple[str, float | None]]:
    """From `qacct -j`: each job's owner and time. Rescheduling a job renews that time, so its first run's counts."""
    found, rescheduled = {}, set()
    for job, record in _records(listing):
        if job not in rescheduled:
            found[job] = record.get("owner", ""), moment(record.get("qsub_time"))
        rescheduled.discard(job)
        if _ending(record, _NO_GPUS).cause == "preempted":
            rescheduled.add(job)
    return found


def accounted(listing: str, gpu: GpuComplex = _NO_GPUS) -> dict[str, Status]:
    """From `qacct -j`. Of several records of one job, the last counts."""
    return {job: _ending(record, gpu) for job, record in _records(listing)}


def _records(listing: str) -> Iterator[tuple[str, dict[str, str]]]:
    for record in map(fields, _blocks(listing)):
        if not {"jobnumber", "failed", "exit_status"} <= record.keys():
            raise unexpected("Grid Engine", listing)
        task = record.get("taskid", "")
        suffix = f".{task}" if task.isdecimal() and int(task) else ""
        yield record["jobnumber"] + suffix, record


def _status(letters: str, node: str | None) -> Status:
    if "E" in letters:
        return Status("ended", f"it is in the error state {letters}", "not_started", parked=True)
    if "R" in letters:
        return Status("ended", "it was rescheduled", "preempted", parked=True)
    if re.fullmatch(r"[dh]*[rt]?[sST]+[rt]?", letters):
        return Status("suspended", node=node)
    # A hold does not stop a job that runs.
    if re.fullmatch(r"[dh]*[rt]", letters):
        return Status("running", node=node)
    if letters == "hqw":
        return Status("held")
    return Status("waiting" if letters == "qw" else "unknown")


def _ending(record: dict[str, str], gpu: GpuComplex) -> Status:
    code, _, words = (part.strip() for part in record["failed"].partition(":"))
    exit_status, cause = record["exit_status"].split()[0], _CAUSES.get(int(code))
    if code == "100" and exit_status == "137":
        cause, words = "cancelled", "killed, as qdel does"
    elif code == "37":
        # This code stands for every limit, so the request must tell which.
        request = record.get("category", "")
        limit = re.search(r"\bh_rt=(\d+)", request)
        out_of_time = limit and float(record["ru_wallclock"].rstrip("s")) >= int(limit[1]) - 1
        cause = "oom" if re.search(r"\bh_(vmem|rss)=", request) and not out_of_time else cause
    slots, started_at = int(record.get("slots", 1)), moment(record.get("start_time"))
    request = record.get("category", "") + " " + record.get("hard_resources", "")
    asked = re.search(rf"(?:^|[ ,]){re.escape(gpu.name)}=([\d.]+)", request) if gpu.name else None
    return Status(
        "ended",
        words or f"exit status {exit_status}",
        cause,
        record.get("hostname"),
        exit_code=int(exit_status) if started_at else None,
        started_at=started_at,
        ended_at=started_at and moment(record.get("end_time")),
        gpus=gpu.total(asked and asked[1], slots),
        cpus=slots,
        label=record.get("jobname"),
    )


def _tasks(ranges: str) -> Iterator[int]:
    """`1,4-8:2` gives 1, 4, 6 and 8."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", ranges):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _blocks(listing: str) -> list[str]:
    return [block for block in re.split(r"^={20,}$", listing, flags=re.M) if block.strip()]


def _values(parent: ElementTree.Element, tag: str) -> dict[str, str]:
    return {child.attrib["name"]: child.text or "" for child in parent.findall(tag)}


def _xml(listing: str, tag: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(_NOT_XML.sub("?", listing.strip()))
    except ElementTree.ParseError:
        raise unexpected("Grid Engine", listing) from None
    if root.tag != tag:
        raise unexpected("Grid Engine", listing)
    return root
