"""What every PBS does alike: scripts, arrays, ids, states and controls."""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from gpuce.targets.batch import Batch, Handover, Node, Origin, Refused, Scheduler, Shell, Status, Unreadable
from gpuce.targets.batch.origins import as_submitted
from gpuce.targets.batch.replies import if_told, log_to, moment, submitted, tolerated
from gpuce.targets.batch.rows import reading, require_asked
from gpuce.targets.pbs.records import Records, jobs_from_text
from gpuce.targets.pbs.server import require_sight

_STATES: dict[str, Any] = {
    **dict.fromkeys("QWT", "waiting"),
    **dict.fromkeys("REB", "running"),
    **dict.fromkeys("SU", "suspended"),
    **dict.fromkeys("CFX", "ended"),
    "H": "held",
}
_COMMANDS = {"cancel": "qdel", "hold": "qhold", "release": "qrls"}
_NOT_LISTED = r"Unknown Job Id|Job has finished"
# The statuses of qdel for a job or a task that is over or unknown. Torque's does not always say why it fails.
_ALREADY_GONE = 35, 55, 153, 170
_OUT_OF_SERVICE = r"down|offline|unknown|stale|unresolvable|maintenance"
_FOLDER = re.compile(r"\bPBS_O_WORKDIR=((?:\\.|[^,])*)")
_ID = re.compile(r"^(\d+)(\[\])?(\.\S+)?\s*$", re.M)


class _Hidden(Unreadable):
    """The server shows root none of the jobs, and no other form of listing would."""


class PBS(Scheduler):
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "cpus", "mem", "time", "nodes"}
        | {"queue", "account", "constraint", "native"}
    )
    # Only an operator may suspend a job.
    verbs = frozenset(_COMMANDS)
    programs: tuple[str, ...] = ("qsub", "qstat", "pbsnodes", *_COMMANDS.values())
    job_variables = ("PBS_", "NCPUS=")
    site_variables = ("PBS_DEFAULT", "PBS_SERVER", "PBS_CONF_FILE", "PBS_EXEC", "PBS_HOME")
    max_array = 1000
    # A site's refusal also follows "qsub: ", so only messages of PBS's own will do, here and below.
    full = (
        r"(?m)^qsub: (submit error \()?(Maximum number of jobs .*already in (queue|complex)"
        r"|would exceed (limit on resource |(complex|(queue|user|group|project) \S+)'s (per-\w+ )?limit))"
    )
    transient = (
        r"(?m)^qsub: cannot connect to server \S+ \(errno=|^qsub: (submit error \(|Error \(\d+ - )?"
        r"(End of File|Premature end of message|Premature End of File|Time out|Socket close detected"
        r"|Error (reading data from|writing data to) socket|This stream has already been closed\. End of File\."
        r"|Request not allowed: Server shutting down|Pbs Server is currently too busy.*)\)?( submitting job)?$"
    )
    answers_root = True

    # The start of the submit command, and the variable that numbers an array's tasks.
    qsub: ClassVar[tuple[str, ...]] = ("qsub",)
    task_variable: ClassVar[str]

    @abstractmethod
    def directives(self, batch: Batch) -> list[str]:
        """The options for resources other than time, for an array, and against reruns."""

    @abstractmethod
    def nodes(self, shell: Shell) -> list[Node]:
        """All that `pbsnodes` lists."""

    @abstractmethod
    def records(self, shell: Shell, ids: Sequence[str]) -> Records:
        """Of those jobs that PBS still has, whether or not they have ended."""

    def inventory(self, shell: Shell) -> list[Node] | None:
        # A server that only routes jobs has no nodes.
        return if_told(self, shell, self.nodes) or None

    def witness(self, shell: Shell, words: Mapping[str, Any]) -> Shell:
        if server := words.get("server"):
            raise Refused(f"the site's daemon follows jobs only on its own PBS server, and not on {server}")
        require_sight(shell)
        return shell

    def render(self, batch: Batch) -> Handover:
        spec = batch.spec
        options = self.directives(batch)
        if spec.time:
            minutes, seconds = divmod(math.ceil(spec.time), 60)
            options.append(f"-l walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}")
        # PBS would deliver its own files only after the end, and by a remote copy that often fails.
        options += ["-o /dev/null", "-e /dev/null", "-m n"]
        folder, task = "$PBS_O_WORKDIR", f"${self.task_variable}" if batch.size > 1 else "1"
        text = batch.script([*(f"#PBS {option}" for option in options), log_to(folder, task)], task, folder)
        named = {"-q": spec.queue, "-A": spec.account}
        words = [word for flag, value in named.items() if value for word in (flag, value)]
        # The name goes last, so that no native argument can make the job unfindable.
        return Handover(text, [*self.qsub, *words, *spec.native, "-N", batch.name, "script"])

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        return self.parse_ids(submitted(shell, handover, _ID.pattern), batch.size)

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := _ID.search(reply)):
            raise Unreadable(f"PBS printed no job id: {reply.strip()!r}")
        number, server = match[1], match[3] or ""
        return [number + server] if size == 1 else [f"{number}[{n}]{server}" for n in range(1, size + 1)]

    def origins(self, shell: Shell, statuses: Mapping[str, Status]) -> dict[str, Origin]:
        """An owner can change a job's variables too, and with them the folder in its label."""
        readable = [job for job, status in statuses.items() if status.state != "unknown"]
        jobs = self.records(shell, readable) if readable and shell.about else {}
        origins = {}
        for native_id, job in jobs.items():
            # A task may have been made long after its array.
            made_at = moment(jobs.get(array_of(native_id), job).get("ctime"))
            origins[native_id] = as_submitted(shell, str(job.get("Job_Owner", "")), made_at)
        return origins

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        if verb == "cancel":
            shell.run(["qdel", *ids], ok=(0, *_ALREADY_GONE))
        else:
            shell(_COMMANDS[verb], *ids)


def array_of(native_id: str) -> str:
    """`5[2].head` is a task of `5[].head`. Any other id stands for itself."""
    return re.sub(r"\[\d+\]", "[]", native_id)


def qstat(
    shell: Shell, options: Sequence[str], read: Callable[[str], Records], ids: Sequence[str]
) -> Records:
    """Only these jobs are asked for, since the whole listing has every user's."""
    asked = list(dict.fromkeys(map(array_of, ids)))
    if shell.about:
        # An id comes from a command that the owner ran, and qstat would go to whichever server it names.
        asked = list(dict.fromkeys(native_id.partition(".")[0] for native_id in asked))
    result = shell.run(["qstat", *options, "-t", *asked], ok=None)
    with reading(result.stdout):
        jobs = read(tolerated(_NOT_LISTED, result))
        if asked:
            denials = [line for line in result.stderr.splitlines() if re.search(_NOT_LISTED, line)]
            require_asked("PBS", jobs, asked, denials)
    if shell.about and not jobs and "job history" not in result.stderr:
        unknown = set(re.findall(r"(?<![\w.])\d+", result.stderr))
        if hidden := [number for number in asked if number.removesuffix("[]") not in unknown]:
            raise _Hidden(f"PBS neither lists the job {hidden[0]} to root nor says that it is gone")
    return jobs


def destination(queue: str | None) -> dict[str, str]:
    """For `resolve`: the server that a queue such as `batch@head` names."""
    return {"server": server} if (server := (queue or "").partition("@")[2]) else {}


def listing(
    shell: Shell, options: Sequence[str], read: Callable[[str], Records], ids: Sequence[str]
) -> Records:
    """Some releases do not escape what they put into XML or JSON. Their plain text can still be read."""
    try:
        return qstat(shell, options, read, ids)
    except _Hidden:
        raise
    except Unreadable:
        return qstat(shell, ["-f"], jobs_from_text, ids)


def status_of(
    job: Mapping[str, Any],
    cause: Callable[[Mapping[str, Any]], str | None],
    gpus: int | None,
    cpus: int | None,
) -> Status:
    state = _STATES.get(job.get("job_state", ""), "unknown")
    node = job.get("exec_host", "").partition("/")[0] or None
    comment, label = str(job.get("comment", "")) or None, _label(job)
    if state in ("waiting", "held"):
        return Status(state, comment, node=node, gpus=gpus, cpus=cpus, label=label)
    # Torque's names come first, and then OpenPBS's.
    started_at = moment(job.get("start_time") or job.get("stime")) if node else None
    if state != "ended":
        return Status(state, node=node, started_at=started_at, gpus=gpus, cpus=cpus, label=label)
    exit_status = int(job.get("exit_status", job.get("Exit_status", -1)))
    return Status(
        state,
        comment,
        cause(job),
        node,
        exit_code=exit_status if 0 <= exit_status < 256 else None,
        signal=exit_status - 256 if exit_status > 256 else None,
        started_at=started_at,
        ended_at=started_at and moment(job.get("comp_time") or job.get("obittime")),
        gpus=gpus,
        cpus=cpus,
        label=label,
    )


def _label(job: Mapping[str, Any]) -> str | None:
    """Its name, which `qalter` can change, and the folder that it was submitted in."""
    variables = job.get("Variable_List", "")
    if isinstance(variables, dict):
        folder = variables.get("PBS_O_WORKDIR", "")
    else:
        folder = match[1] if (match := _FOLDER.search(variables)) else ""
    return f"{job.get('Job_Name', '')} {folder}".strip() or None


def requested(job: Mapping[str, Any], resource: str) -> str:
    """From its `Resource_List`, which only the JSON nests."""
    nested = job.get("Resource_List")
    return str(
        nested.get(resource, "") if isinstance(nested, dict) else job.get(f"Resource_List.{resource}", "")
    )


def out_of_service(node: Mapping[str, str]) -> str | None:
    if not re.search(_OUT_OF_SERVICE, node["state"], re.I):
        return None
    note = node.get("note") or node.get("comment")
    return f"its node is {node['state']}" + (f": {note}" if note else "")


def megabytes(size: int) -> str:
    return f"{math.ceil(size / (1 << 20))}mb"
