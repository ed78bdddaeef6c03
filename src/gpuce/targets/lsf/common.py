"""What every LSF does alike: scripts, arrays, hosts, history and controls."""

from __future__ import annotations

import dataclasses
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuce.model.device import ALLOCATED, FREE
from gpuce.targets.batch import Batch, Card, Handover, Node, Origin, Scheduler, Shell, Status, Unreadable
from gpuce.targets.batch.replies import despite, if_told, log_to, size, submitted, tolerated
from gpuce.targets.batch.rows import around_spoilt, reading, require_asked
from gpuce.targets.lsf.administrator import as_administrator
from gpuce.targets.lsf.listings import (
    NO_JOB,
    GpuResources,
    denials,
    hosts_from_table,
    jobs_from_long,
    jobs_from_table,
    resources_from_table,
)

_COMMANDS = {
    "cancel": "bkill",
    "hold": "bstop",
    "release": "bresume",
    "suspend": "bstop",
    "resume": "bresume",
}
_SUBMITTED = r"Job <(\d+)> is submitted"
# A host that is closed only because it is full still takes jobs in time.
_IN_SERVICE = "ok", "closed", "closed_Full", "closed_Busy", "closed_Excl"
# LSF stores all that bsub has in its environment, so bsub gets only what it and a login need.
_FOR_BSUB = r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LD_LIBRARY_PATH|KRB5CCNAME|(LSF|LSB|EGO)_\w+"


class AnyLSF(Scheduler):
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "mics", "cpus", "mem", "time", "nodes"}
        | {"queue", "account", "constraint", "native"}
    )
    verbs = frozenset(_COMMANDS)
    programs: tuple[str, ...] = ("bsub", "bjobs", "bhist", "bhosts", "lshosts", "bkill", "bstop", "bresume")
    job_variables = ("LSB_", "LS_JOBPID", "LS_SUBCWD", "LS_EXEC", "CUDA_VISIBLE_DEVICES")
    site_variables = ("LSF_ENVDIR", "LSB_DEFAULTQUEUE", "LSB_DEFAULTPROJECT", "LSB_DEFAULT_USERGROUP")
    max_array = 1000
    throttles_arrays = True
    # It must be the last line, since bsub says that it is still trying and may then be refused.
    transient = (
        r"(?:\A|\n)((LSF is down|Cannot connect to LSF|LSF is processing your request)\. Please wait"
        r"|(batch system daemon|LSF daemon \(LIM\)) not responding|Timeout on connect call to server"
        r"|Contacting batch daemon: Communication timeout|Connection refused by server"
        r"|Failed in an LSF library call: ).*\s*\Z"
    )
    full = r"(?m)^(\w+ <\S+>: )?Pending (job|slot)s? (slots? )?threshold reached"
    answers_root = True

    # The resources in whose reservation a job's GPUs show.
    gpu_resources = GpuResources(("ngpus_physical",))

    @abstractmethod
    def requirements(self, batch: Batch) -> dict[str, list[str]]:
        """The terms of `select` and `rusage`."""

    @abstractmethod
    def nodes(self, shell: Shell) -> list[Node] | None:
        """None while LSF does not know their cards."""

    def inventory(self, shell: Shell) -> list[Node] | None:
        return if_told(self, shell, self.nodes)

    def directives(self, batch: Batch) -> list[str]:
        """Any further options for resources."""
        return []

    def witness(self, shell: Shell, words: Mapping[str, Any]) -> Shell:
        return as_administrator(shell)

    def render(self, batch: Batch) -> Handover:
        spec = batch.spec
        cpus = spec.cpus or 1
        sections = {**self.requirements(batch), "span": ["hosts=1" if spec.nodes == 1 else f"ptile={cpus}"]}
        requirement = " ".join(f"{name}[{':'.join(terms)}]" for name, terms in sections.items() if terms)
        options = [f"-n {cpus * spec.nodes}", *self.directives(batch), f'-R "{requirement}"']
        if spec.time:
            # LSF counts whole minutes. The shepherd keeps to the exact limit.
            options.append("-W {}:{:02}".format(*divmod(math.ceil(spec.time / 60), 60)))
        # With no file for its output, LSF sends mail.
        options += ["-rn", "-o /dev/null"]
        folder, task = "$LS_SUBCWD", "$LSB_JOBINDEX" if batch.size > 1 else "1"
        text = batch.script([*(f"#BSUB {option}" for option in options), log_to(folder, task)], task, folder)

        named = {"-q": spec.queue, "-P": spec.account, "-R": spec.constraint and f"select[{spec.constraint}]"}
        words = [*(word for flag, value in named.items() if value for word in (flag, value)), *spec.native]
        if any(word.startswith("-R") for word in words):
            # A requirement on the command line replaces the script's, but adds to another there.
            words += ["-R", requirement]
        throttle = f"%{spec.max_running}" if spec.max_running else ""
        tasks = f"[1-{batch.size}]{throttle}" if batch.size > 1 else ""
        return Handover(text, ["bsub", *words, "-J", batch.name + tasks], piped=True)

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        environ = {name: value for name, value in shell.environ.items() if re.fullmatch(_FOR_BSUB, name)}
        # At a limit on pending jobs, bsub would otherwise try for ever.
        environ["LSB_NTRIES"] = "1"
        reply = submitted(dataclasses.replace(shell, environ=environ), handover, _SUBMITTED)
        return self.parse_ids(reply, batch.size)

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := re.search(_SUBMITTED, reply)):
            raise Unreadable(f"bsub printed no job id: {reply.strip()!r}")
        return _task_ids(match[1], size)

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        found = jobs_from_table(ask(shell, "bjobs", "-a", "-w", "-W", "-J", name))
        return _task_ids(arrays_of(list(found))[0], size) if found else None

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        found = jobs_from_long(ask(shell, "bhist", "-a", "-l", "-J", name))
        return _task_ids(arrays_of(list(found))[0], size) if found else None

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        jobs = self.in_detail(shell, "bhist", arrays_of(ids))
        return {native_id: status for native_id, status in jobs.items() if status.state == "ended"}

    def origins(self, shell: Shell, statuses: Mapping[str, Status]) -> dict[str, Origin]:
        """The table has only a job's name. The long listing has the folder that it was submitted in."""
        details = self._details_apart(shell, list(statuses))
        if error := next((one.unanswered for one in details.values() if one.unanswered), None):
            raise Unreadable(error)
        return {job: Origin(status.label or "") for job, status in details.items()}

    @around_spoilt
    def _details_apart(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return self.in_detail(shell, "bjobs", ids)

    def in_detail(self, shell: Shell, program: str, ids: Sequence[str]) -> dict[str, Status]:
        return _listing(shell, [program, "-l"], lambda reply: jobs_from_long(reply, self.gpu_resources), ids)

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        if verb == "cancel":
            despite(NO_JOB, shell, "bkill", *ids)
        else:
            shell(_COMMANDS[verb], *ids)


def whose(shell: Shell) -> list[str]:
    """Without this, a listing has only the jobs of the account that asks."""
    return ["-u", shell.user.name] if shell.about else []


def ask(shell: Shell, program: str, *words: str) -> str:
    return despite(NO_JOB, shell, program, *whose(shell), *words)


def in_brief(shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
    return _listing(shell, ["bjobs", "-a", "-w", "-W"], jobs_from_table, arrays_of(ids))


def _listing(
    shell: Shell, command: Sequence[str], read: Callable[[str], dict[str, Status]], ids: Sequence[str]
) -> dict[str, Status]:
    program, *options = command
    result = shell.run([program, *whose(shell), *options, *ids], ok=None)
    with reading(result.stdout, has_heading=result.stdout.startswith("JOBID ")):
        jobs = read(tolerated(NO_JOB, result))
        require_asked("LSF", jobs, ids, denials(result.stderr))
    return jobs


def arrays_of(ids: Sequence[str]) -> list[str]:
    """`5[2]` is a task of `5`, which lists them all."""
    return list(dict.fromkeys(native_id.partition("[")[0] for native_id in ids))


def hosts(shell: Shell) -> list[tuple[Node, list[str]]]:
    """Each host that runs jobs, as yet without cards, and its features."""
    hardware = hosts_from_table(shell("lshosts", "-w"))
    found = []
    for name, (row, *_) in hosts_from_table(shell("bhosts", "-w", "-X")).items():
        details = hardware.get(name, [{}])[0]
        node = Node(
            name=name,
            cpus=int(row["max"]) if row.get("max", "").isdecimal() else None,
            memory_bytes=size(details.get("maxmem")),
            down=None if row["status"] in _IN_SERVICE else f"its host is {row['status']}",
        )
        found.append((node, re.findall(r"\w+", details.get("resources", ""))))
    return found


def resources(shell: Shell) -> dict[str, dict[str, tuple[int, int]]]:
    return resources_from_table(despite(r"(?i)No .*resource", shell, "bhosts", "-s"))


def counted_cards(total: int, taken: int, kind: str, model: str | None = None) -> list[Card]:
    """LSF knows only how many are in use, so the first cards stand for those."""
    held = Card(kind=kind, model=model, state=ALLOCATED, reason="held by an LSF job")
    return [
        held if position < taken else Card(kind=kind, model=model, state=FREE) for position in range(total)
    ]


def mic_cards(amounts: Mapping[str, tuple[int, int]]) -> list[Card]:
    return counted_cards(*amounts.get("nmics", (0, 0)), kind="mic")


def _task_ids(job: str, size: int) -> list[str]:
    return [job] if size == 1 else [f"{job}[{task}]" for task in range(1, size + 1)]
