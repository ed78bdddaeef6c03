"""Slurm. Its plain listings are parsed, since its JSON changes with every release and ignores filters."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpuce.model.traits import QueueTraits, Traits
from gpuce.model.units import format_duration
from gpuce.targets.batch import (
    Batch,
    BatchSettings,
    Card,
    CommandFailed,
    Handover,
    JobSpec,
    Node,
    Refused,
    Scheduler,
    Shell,
    Status,
    Unreadable,
    site_word,
)
from gpuce.targets.batch.replies import moment
from gpuce.targets.batch.shell import unexpected

_LIVE = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "RESV_DEL_HOLD"], "waiting"),
    **dict.fromkeys(["RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING"], "running"),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], "suspended"),
    **dict.fromkeys(["REQUEUE_HOLD", "SPECIAL_EXIT"], "held"),
}
_ENDED = {
    **dict.fromkeys(["COMPLETED", "FAILED"]),
    **dict.fromkeys(["TIMEOUT", "DEADLINE"], "timeout"),
    **dict.fromkeys(["NODE_FAIL", "BOOT_FAIL"], "node_failure"),
    **dict.fromkeys(["CANCELLED", "REVOKED"], "cancelled"),
    "OUT_OF_MEMORY": "oom",
    "PREEMPTED": "preempted",
}
_OUT_OF_SERVICE = r"down|drain|fail|maint|future|inval|unknown|reserved|\*"
# A user's own settings for these commands would filter or reshape what is parsed here.
_DISPLAY_VARIABLES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_")
# squeue's fields, by the names that `_status` uses. The reason is last, since it may hold any character.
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
    "reason": "Reason",
}
_ACCOUNTED = {
    "job": "JobID",
    "state": "State",
    "node": "NodeList",
    "start": "Start",
    "end": "End",
    "exit": "ExitCode",
    "tres": "AllocTRES",
}


class SlurmSettings(BatchSettings, frozen=True, kw_only=True):
    # The generic resources that stand for GPUs and for Xeon Phi cards.
    gres: str = "gpu"
    mic_gres: str = "mic"


class Slurm(Scheduler):
    Settings = SlurmSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "mics", "cpus", "mem", "time", "nodes", "priority"}
        | {"queue", "account", "qos", "constraint", "native"}
    )
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    programs = ("sbatch", "squeue", "sinfo", "scancel", "scontrol")
    job_variables = ("SLURM_", "SLURMD_", "SRUN_CPUS_PER_TASK")
    site_variables = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    max_array = 1000
    throttles_arrays = True
    full = r"(Max|Grp)SubmitJob"
    answers_root = True

    def inventory(self, shell: Shell) -> list[Node]:
        fields = "NodeList", "StateLong", "Partition", "CPUs", "Memory", "Gres", "GresUsed", "Reason"
        listing = _plain(shell)("sinfo", "--Node", "--noheader", "--all", _format(fields))
        queues: dict[str, list[str]] = {}
        nodes = {}
        for name, state, partition, cpus, megabytes, gres, used, reason in _rows(listing, len(fields)):
            queues.setdefault(name, []).append(partition.rstrip("*"))
            nodes[name] = Node(
                name=name,
                cards=[
                    *_cards(gres, used, self.settings.gres, "gpu"),
                    *_cards(gres, used, self.settings.mic_gres, "mic"),
                ],
                cpus=int(cpus.rstrip("+")),
                # A site that does not schedule memory leaves it at 1.
                memory_bytes=int(megabytes.rstrip("+")) << 20 if megabytes != "1" else None,
                queues=queues[name],
                down=f"its node is {state}: {reason}" if re.search(_OUT_OF_SERVICE, state) else None,
            )
        return list(nodes.values())

    def traits(self, shell: Shell) -> Traits:
        shell = _plain(shell)
        config = dict(re.findall(r"^(\w+)\s*= (\S+)", shell("scontrol", "show", "config"), re.M))
        queues: dict[str, QueueTraits] = {}
        traits: Traits = {"queues": queues, "nodes": {}, "limits_cpu_time": False, "scales_time": False}
        fields = "NodeList", "Sockets", "Partition", "DefaultTime", "Time"
        listing = shell("sinfo", "--Node", "--noheader", "--all", _format(fields))
        for node, sockets, partition, usual, most in _rows(listing, len(fields)):
            traits["nodes"][node] = {"sockets": int(sockets.rstrip("+"))}
            # A job that names no time gets the most, unless the partition has a default.
            default = _seconds(most if usual == "n/a" else usual)
            queues[partition.rstrip("*")] = {"default_seconds": default, "most_seconds": _seconds(most)}
        if "SLURM_VERSION" in config:
            traits["version"] = config["SLURM_VERSION"]
        if "VSizeFactor" in config:
            traits["limits_virtual_memory"] = config["VSizeFactor"] != "0"
        return traits

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        if spec.priority > 0:
            raise Refused("Slurm lets users only lower a priority; give the other jobs a negative one")
        words: dict[str, Any] = {"model": models and site_word(models[0], "the GPU model")}
        if shell is not None:
            if spec.time or spec.nodes > 1:
                _refuse_beyond_partition(_plain(shell), spec)
            with suppress(CommandFailed):
                if size := re.search(r"^MaxArraySize\s*=\s*(\d+)", shell("scontrol", "show", "config"), re.M):
                    words["max_array"] = max(int(size[1]) - 1, 1)
        return words

    def render(self, batch: Batch) -> Handover:
        spec = batch.spec
        gres = [
            ":".join(filter(None, [self.settings.gres, batch.words["model"], str(spec.gpus)]))
            if spec.gpus
            else "",
            f"{self.settings.mic_gres}:{spec.mics}" if spec.mics else "",
        ]
        throttle = f"%{spec.max_running}" if spec.max_running else ""
        directives = {
            "nodes": spec.nodes,
            "gres": ",".join(filter(None, gres)),
            "cpus-per-task": spec.cpus,
            "mem": spec.mem and f"{math.ceil(spec.mem / (1 << 20))}M",
            "time": spec.time and _clock(spec.time),
            "nice": -spec.priority,
            "array": batch.size > 1 and f"1-{batch.size}{throttle}",
            "output": "log.%a" if batch.size > 1 else "log.1",
        }
        lines = [f"#SBATCH --{name}={value}" for name, value in directives.items() if value]
        text = batch.script([*lines, "#SBATCH --no-requeue"], task="${SLURM_ARRAY_TASK_ID:-1}")
        words = {
            "partition": spec.queue,
            "account": spec.account,
            "qos": spec.qos,
            "constraint": spec.constraint,
        }
        options = [f"--{name}={value}" for name, value in words.items() if value]
        # The name goes last, so that no native argument can make the job unfindable.
        ours = ["--export=ALL", "--export-file=exported", "--chdir=.", f"--job-name={batch.name}"]
        return Handover(text, ["sbatch", "--parsable", *options, *spec.native, *ours, "script"])

    def prepare(self, shell: Shell, batch: Batch) -> None:
        # Slurm stores what is exported. `--export=NONE` would also make every `srun` in the job lose its variables.
        names = [name for name in ("PATH", "HOME", "USER", "LOGNAME", "SLURM_CONF") if name in shell.environ]
        with open(f"{batch.folder}/exported", "wb") as file:
            file.write(b"".join(os.fsencode(f"{name}={shell.environ[name]}\0") for name in names))

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        # sbatch lets its variables override a script's directives, which would drop part of the request.
        overriding = tuple(
            f"SBATCH_{name}" for name in ("GRES", "GPUS", "ARRAY", "OUTPUT", "REQUEUE", "WAIT")
        )
        overriding += ("SBATCH_TIMELIMIT",) * bool(batch.spec.time) + ("SBATCH_MEM",) * bool(batch.spec.mem)
        return super().submit(shell.without(*overriding), batch, handover)

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := re.search(r"^(\d+)(;\S+)?\s*$", reply, re.M)):
            raise Unreadable(f"sbatch printed no job id: {reply.strip()!r}")
        return _task_ids(match[1], size)

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        fields = "ArrayJobID", "State", "NodeList"
        listing = _plain(shell)(
            "squeue",
            "--noheader",
            "--all",
            "--states=all",
            f"--user={shell.user.uid}",
            f"--name={name}",
            _format(fields),
        )
        # A request that Slurm refuses may still use up an id, and show as a job that failed on no node.
        found = [job for job, state, node in _rows(listing, len(fields)) if state != "FAILED" or node]
        return _task_ids(found[0], size) if found else None

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        wanted = f"--user={shell.user.uid}", f"--name={name}", "--starttime=now-30days"
        ran = [row["job"] for row in _accounted(shell, *wanted) if _node(row)]
        return _task_ids(ran[0].partition("_")[0], size) if ran else None

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        command = ["squeue", "--noheader", "--all", "--array", "--states=all", f"--user={shell.user.uid}"]
        listing = _plain(shell)(*command, _format(list(_LISTED.values())))
        wanted = set(ids)
        rows = (dict(zip(_LISTED, row, strict=True)) for row in _rows(listing, len(_LISTED)))
        return {row["job"]: _status(row, self.settings.gres) for row in rows if row["job"] in wanted}

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        jobs = ",".join(sorted({native_id.partition("_")[0] for native_id in ids})[:2000])
        statuses = {
            job: _status(row, self.settings.gres)
            for row in _accounted(shell, f"--jobs={jobs}")
            for job in _expand(row["job"])
        }
        # The database may go on calling a job running that the controller has lost.
        return {job: status for job, status in statuses.items() if status.state == "ended"}

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        if verb == "cancel":
            _plain(shell)("scancel", "--quiet", *ids)
        else:
            shell("scontrol", "uhold" if verb == "hold" else verb, ",".join(ids))


def _plain(shell: Shell) -> Shell:
    return replace(shell, environ={**shell.without(*_DISPLAY_VARIABLES).environ, "SLURM_TIME_FORMAT": "%s"})


def _accounted(shell: Shell, *wanted: str) -> Iterator[dict[str, str]]:
    command = [
        "sacct",
        "--allocations",
        "--noheader",
        "--parsable2",
        f"--format={','.join(_ACCOUNTED.values())}",
    ]
    for row in _rows(_plain(shell)(*command, *wanted), len(_ACCOUNTED)):
        yield dict(zip(_ACCOUNTED, row, strict=True))


def _format(fields: Sequence[str]) -> str:
    """Each field at its natural width, with `|` between."""
    return "--Format=" + ":|,".join(fields) + ":"


def _rows(listing: str, width: int) -> Iterator[list[str]]:
    for line in listing.splitlines():
        if line.strip() and not line.startswith("CLUSTER:"):
            if len(row := line.split("|", width - 1)) != width:
                raise unexpected("Slurm", line)
            yield [field.strip() for field in row]


def _status(row: Mapping[str, str], gres: str) -> Status:
    word, node, reason = row["state"].split()[0], _node(row), row.get("reason", "")
    state: Any = "held" if word == "PENDING" and "held" in reason.lower() else _LIVE.get(word, "unknown")
    ended = word in _ENDED
    # The start of a job that waits is a forecast, and that of one cancelled meanwhile is its end.
    ran = node is not None and (ended or state in ("running", "suspended"))
    exit_code, signal = _exit(row) if ended and ran else (None, None)
    gpus, model = _gpus(row, gres)
    cpus = re.search(r"\bcpu=(\d+)", row["tres"])
    return Status(
        "ended" if ended else state,
        word if ended else None if reason in ("None", "") else reason,
        _ENDED.get(word),
        node,
        exit_code=exit_code,
        signal=signal,
        started_at=moment(row["start"]) if ran else None,
        ended_at=moment(row["end"]) if ran and ended else None,
        gpus=gpus,
        cpus=int(cpus[1]) if cpus else None,
        gpu_model=model,
    )


def _node(row: Mapping[str, str]) -> str | None:
    return None if row["node"] in ("", "None assigned") else row["node"]


def _exit(row: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The script's exit code or signal. sacct writes `CODE:SIGNAL`, and squeue the number that `wait` gave."""
    code, colon, signal = row.get("exit", row.get("wait_status", "")).partition(":")
    if not code.isdecimal():
        return None, None
    exit_code, number = (int(code), int(signal)) if colon else (int(code) >> 8 & 255, int(code) & 127)
    if number:
        return None, number
    # Slurm may fail a job whose script did not, as for its prolog.
    return exit_code or int(row["state"] == "FAILED"), None


def _gpus(row: Mapping[str, str], gres: str) -> tuple[int | None, str | None]:
    """How many on all nodes, and their model. Not every site has them in `tres`, so the request counts too."""

    def times(name: str) -> int:
        # A job that waits may have a range, or `*` for any.
        return int(match[0]) if (match := re.match(r"\d+", row.get(name, ""))) else 1

    factors = {
        "tres": 1,
        "per_job": 1,
        "per_node": times("nodes"),
        "per_task": times("tasks"),
        "per_socket": times("nodes") * times("sockets"),
    }
    most, model = None, None
    for field, factor in factors.items():
        if counts := _counts(row.get(field, ""), gres):
            typed = {name: count for name, count in counts.items() if name}
            # `tres` has the total beside the count of each model, whereas a request's parts add up.
            total = max(counts.get("", 0), sum(typed.values())) if field == "tres" else sum(counts.values())
            if most is None or total * factor > most:
                most, model = total * factor, None
            if total * factor == most:
                model = model or next((name for name, count in typed.items() if count == total), None)
    return most, model


def _counts(text: str, gres: str) -> dict[str, int]:
    """By model, from `gres:gpu:a100:2`, `gres/gpu:2`, `gpu`, or `cpu=1,gres/gpu=2,gres/gpu:a100=2`."""
    entry = rf"(?:^|,)(?:gres[:/])?{re.escape(gres)}(?::([^:,=]+))??(?:[:=](\d+))?(?=,|$)"
    counts: dict[str, int] = {}
    for model, count in re.findall(entry, text):
        counts[model] = counts.get(model, 0) + int(count or 1)
    return counts


def _task_ids(job: str, size: int) -> list[str]:
    return [job] if size == 1 else [f"{job}_{task}" for task in range(1, size + 1)]


def _numbers(ranges: str) -> list[int]:
    """`0,2-3` gives 0, 2 and 3."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in pairs for number in range(int(first), int(last or first) + 1)]


def _expand(listed: str) -> list[str]:
    """sacct has one row, such as `28_[2-3%2]`, for the tasks that never started."""
    match = re.fullmatch(r"(\d+)_\[([\d,-]+)(%\d+)?\]", listed)
    return [f"{match[1]}_{task}" for task in _numbers(match[2])] if match else [listed]


def _cards(gres: str, used: str, name: str, kind: str) -> list[Card]:
    """From `gpu:k20m:2(S:0),gpu:a100:2` and `gpu:k20m:1(IDX:0),gpu:a100:0(IDX:N/A)`."""
    entry = (
        rf"(?:^|,){re.escape(name)}(?::([^:,()]+|\(null\)))??(?::no_consume)?:(\d+)(?:\(([^)]*)\))?(?=,|$)"
    )
    taken = {
        model.replace("(null)", ""): (int(count), detail) for model, count, detail in re.findall(entry, used)
    }
    cards: list[Card] = []
    for model, count, _ in re.findall(entry, gres):
        in_use, detail = taken.get(model, (0, ""))
        indices = range(len(cards), len(cards) + int(count))
        busy = [index for index in _numbers(detail) if index in indices]
        busy = busy if len(busy) == in_use else list(indices[:in_use])
        # Sites and NVML's detection often put the size in the name: a100_80gb, 3g.20gb.
        size = re.search(r".*(?<![\d])(\d+)gb\b", model.lower().replace("_", " "))
        cards += [
            Card(
                model=model or None,
                memory_bytes=int(size[1]) << 30 if size else None,
                state="allocated" if index in busy else "free",
                reason="held by a Slurm job" if index in busy else None,
                index=index,
                kind=kind,
            )
            for index in indices
        ]
    return cards


def _clock(seconds: float) -> str:
    """Slurm counts whole minutes. The shepherd keeps to the exact limit."""
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{f'{hours // 24}-' if hours >= 24 else ''}{hours % 24:02}:{minutes:02}:00"


def _seconds(limit: str) -> int | None:
    """A time as `sinfo` writes it. None is infinite."""
    if not (clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)):
        return None
    return sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))


def _refuse_beyond_partition(shell: Shell, spec: JobSpec) -> None:
    """Slurm accepts too much time or too many nodes, and lets the job wait for ever. A QoS may lift the limits."""
    if spec.qos or spec.native:
        return
    queue = spec.queue or shell.environ.get("SBATCH_PARTITION")
    fields = "Partition", "Time", "Size"
    complaints = []
    for name, limit, sizes in _rows(shell("sinfo", "--noheader", "--all", _format(fields)), len(fields)):
        if name.rstrip("*") in queue.split(",") if queue else name.endswith("*"):
            seconds = _seconds(limit)
            most = sizes.rpartition("-")[2]
            if seconds and (spec.time or 0) > seconds:
                complaints.append(
                    f"the partition {name.rstrip('*')} allows at most {format_duration(seconds)}"
                )
            elif most.isdecimal() and spec.nodes > int(most):
                complaints.append(f"the partition {name.rstrip('*')} allows at most {most} nodes")
            else:
                return
    if complaints:
        raise Refused(
            f"{complaints[0]}, so the job would wait for ever; give a lower --time or --nodes, or another --queue"
        )
