"""Grid Engine's commands, and a request in a site's own complexes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gpuce.model.device import USABLE_MEMORY
from gpuce.shepherd.timelimit import seconds_in
from gpuce.targets.batch import (
    Assignment,
    Batch,
    BatchSettings,
    Card,
    CommandFailed,
    Handover,
    JobSpec,
    Node,
    Origin,
    Refused,
    Scheduler,
    Shell,
    Status,
    Unreadable,
    site_word,
)
from gpuce.targets.batch.origins import as_submitted
from gpuce.targets.batch.replies import if_told, submitted
from gpuce.targets.batch.shell import failure
from gpuce.targets.gridengine import listings
from gpuce.targets.gridengine.listings import Complex, GpuComplex

# Where a setting is left out, the first of these that the site has is taken.
_USUAL = {
    "gpu_complex": ("gpu", "gpus", "ngpus", "gpu_card", "num_gpu"),
    "model_complex": ("gpu_model", "gpu_type"),
    "gpu_mem_complex": ("gpu_mem", "gpu_memory", "gpu_ram"),
}
# h_vmem comes last since it limits address space, of which CUDA maps far more than it uses.
_MEMORY_CONSUMABLES = "m_mem_free", "mem_free", "h_rss", "virtual_free", "h_vmem"
_USUAL_ENVIRONMENTS = "smp", "sharedmem", "threaded", "openmp"
# At its limit Grid Engine kills without warning, so the shepherd gets this long after the grace to report.
_MARGIN_SECONDS = 30
# Asking why jobs wait is costly, so it is done for the oldest few.
_EXPLAINED = 50
_ID_LINE = r"^(\d+)(\.\d+-\d+:\d+)?\s*$"
_COMMANDS = {
    "cancel": ["qdel"],
    "hold": ["qhold"],
    "release": ["qrls"],
    "suspend": ["qmod", "-sj"],
    "resume": ["qmod", "-usj"],
}


class GridEngineSettings(BatchSettings, frozen=True, kw_only=True):
    # The site's complexes for the count of GPUs, their model, the memory of each, and the host's memory.
    gpu_complex: str | None = None
    model_complex: str | None = None
    gpu_mem_complex: str | None = None
    mem_complex: str | None = None
    # One that keeps a job's slots on one host.
    parallel_environment: str | None = None


class GridEngine(Scheduler):
    Settings = GridEngineSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "cpus", "mem", "time", "priority"}
        | {"queue", "account", "constraint", "native"}
    )
    verbs = frozenset(_COMMANDS)
    programs = ("qsub", "qstat", "qhost", "qconf", "qselect", "qdel")
    job_variables = (
        "SGE_",
        *(f"{name}=" for name in ("JOB_ID", "JOB_NAME", "JOB_SCRIPT", "QUEUE", "PE", "PE_HOSTFILE")),
        *(f"{name}=" for name in ("NSLOTS", "NHOSTS", "NQUEUES", "RESTARTED")),
    )
    site_variables = tuple(
        f"SGE_{name}" for name in ("ROOT", "CELL", "QMASTER_PORT", "EXECD_PORT", "CERTFILE", "KEYFILE")
    )
    max_array = 5000
    throttles_arrays = True
    transient = (
        r"unable to (contact|send message to) qmaster using port \d+ on host"
        r"|failed receiving gdi request response for mid="
    )
    full = "jobs are allowed per (user|cluster)"
    # It ends jobs only with SIGKILL, and qacct may read years of records.
    history_overrules_exits = False
    answers_root = True
    without_gpus = "set gpu_complex if the site has its own name for them"

    def __init__(self, settings: GridEngineSettings, known: Mapping[str, Complex] | None = None) -> None:
        """`known` are the site's complexes. A site need not tell them, and a dry run may not reach it."""
        super().__init__(settings)
        self.gpu, self.model, self.gpu_mem = (
            getattr(settings, key) or next((name for name in usual if known is None or name in known), None)
            for key, usual in _USUAL.items()
        )
        self._counts_gpus = known is None or _consumable(known, self.gpu or "") != "NO"
        self._gpu_complex = GpuComplex(self.gpu, _consumable(known or {}, self.gpu or "") == "YES")
        self.matches_gpu_memory = bool(self.gpu_mem)
        # Only an RSMAP sets it. Any other complex just counts, and the shepherd then picks idle cards.
        self.assignment = Assignment(variable=f"SGE_HGR_{self.gpu}")

    def dialect(self, shell: Shell) -> GridEngine:
        return GridEngine(self.settings, if_told(self, shell, _complexes))

    def inventory(self, shell: Shell) -> list[Node] | None:
        return if_told(self, shell, self._nodes)

    def _nodes(self, shell: Shell) -> list[Node] | None:
        names = ",".join(filter(None, [self.gpu, self.model, self.gpu_mem, "slots"]))
        nodes = [
            self._node(shell, host) for host in listings.hosts(shell("qhost", "-xml", "-q", "-F", names))
        ]
        # A site that counts GPUs by queue shows none on its hosts. qsub's own check must then do.
        return None if self._counts_gpus and not any(node.cards for node in nodes) else nodes

    def _node(self, shell: Shell, host: listings.Host) -> Node:
        free = total = 0
        if self.gpu in host.resources:
            free = int(float(host.resources[self.gpu].partition("(")[0]) + 1e-3)
            total = listings.capacity(shell("qconf", "-se", host.name), self.gpu) or 0
        card = Card(
            model=host.resources.get(self.model or ""),
            memory_bytes=listings.size(host.resources.get(self.gpu_mem or "")),
        )
        taken = replace(card, state="allocated", reason="held by a Grid Engine job")
        states = [letters for _, letters in host.queues.values()]
        closed = all(re.search("[udDEsCco]", letters) for letters in states)
        return Node(
            name=host.name,
            cards=[taken if position < total - free else card for position in range(total)],
            cpus=max(slots for slots, _ in host.queues.values()),
            memory_bytes=host.memory_bytes,
            queues=list(host.queues),
            down=f"its queues are in the state {', '.join(sorted(set(states)))}" if closed else None,
        )

    def longest_time(self, shell: Shell, spec: JobSpec) -> float | None:
        """In the best of the queues that have its GPUs, less what `resolve` adds."""
        limits = if_told(self, shell, lambda shell: self._limits_for(shell, spec))
        longest, padding = max(limits or [math.inf]), math.ceil(spec.grace) + _MARGIN_SECONDS
        return None if longest == math.inf else max(longest - padding, longest / 2)

    def _limits_for(self, shell: Shell, spec: JobSpec) -> list[float]:
        hosts = list(listings.hosts(shell("qhost", "-xml", "-q", *(["-F", self.gpu] if self.gpu else []))))
        with_gpus = [host for host in hosts if spec.gpus and self.gpu in host.resources]
        named = {instance.partition("@")[0] for instance in _queues(shell, spec, 1)}
        reaching = {name for host in with_gpus or hosts for name in host.queues}
        return [_longest_in(shell, name) for name in named & reaching]

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        if not -1023 <= spec.priority <= 0:
            raise Refused("Grid Engine lets users only lower a priority; use one from -1023 to 0")
        # Read anew, since a change from JOB to YES would multiply every request.
        known = (if_told(self, shell, _complexes) if shell else None) or {}
        resources = self._devices(spec, models, known) if spec.gpus else {}
        words: dict[str, Any] = {"resources": resources, "verify": "e"}
        if spec.mem:
            consumables = (name for name in _MEMORY_CONSUMABLES if _consumable(known, name) != "NO")
            name = self.settings.mem_complex or next(consumables, "h_rss")
            # Limits are for each slot too. What is neither is a load value, which qsub's check never passes.
            kind = _consumable(known, name)
            is_limit = kind == "NO" and name.startswith(("h_", "s_"))
            slots = (spec.cpus or 1) if kind == "YES" or is_limit else 1
            resources[name] = f"{math.ceil(spec.mem / slots / (1 << 20))}M"
            words["verify"] = "n" if kind == "NO" and not is_limit else "e"
        if spec.time:
            exact, padded = math.ceil(spec.time), math.ceil(spec.time + spec.grace) + _MARGIN_SECONDS
            tight = shell is not None and _queues(shell, spec, padded) != _queues(shell, spec, exact)
            resources["h_rt"] = _clock(exact if tight else padded)
            if tight:
                words["warnings"] = ["--time is at a queue's limit, where Grid Engine kills with no grace"]
        if (spec.cpus or 1) > 1:
            words["environment"] = self.settings.parallel_environment or _one_host_environment(
                shell if known else None
            )
        configuration = if_told(self, shell, lambda shell: shell("qconf", "-sconf")) if shell else None
        if most := int(listings.fields(configuration or "").get("max_aj_tasks", 0)):
            words["max_array"] = min(most, self.max_array)
        return words

    def _devices(self, spec: JobSpec, models: list[str] | None, known: dict[str, Complex]) -> dict[str, str]:
        if not self.gpu or (known and _consumable(known, self.gpu) == "NO"):
            raise Refused("no consumable for GPUs is known; name the site's in the setting gpu_complex")
        slots = (spec.cpus or 1) if _consumable(known, self.gpu) == "YES" else 1
        if spec.gpus % slots and known[self.gpu].type == "RSMAP":
            raise Refused(
                f"this site grants whole GPUs for each CPU, so --gpus must be a multiple of {slots}"
            )
        # A share is rounded down, so that the slots' shares never add up to more than was asked for.
        resources = {self.gpu: f"{spec.gpus * 10**6 // slots / 10**6:f}".rstrip("0").rstrip(".")}
        if models:
            if not self.model:
                raise Refused(
                    "no complex for GPU models is known; name the site's in the setting model_complex"
                )
            resources[self.model] = "|".join(site_word(model, "the GPU model") for model in models)
        if spec.gpu_mem and self.gpu_mem:
            # A consumable is used up by the amount, whereas a fixed value is only compared with it.
            kind = _consumable(known, self.gpu_mem)
            amount = spec.gpu_mem * (USABLE_MEMORY if kind == "NO" else 1)
            sharers = (spec.cpus or 1) if kind == "YES" else 1
            resources[self.gpu_mem] = f"{math.ceil(amount / sharers / (1 << 20))}M"
        return resources

    def render(self, batch: Batch) -> Handover:
        spec, words, array = batch.spec, batch.words, batch.size > 1
        directives = {
            "-l": ",".join(f"{name}={value}" for name, value in words["resources"].items()),
            "-pe": "environment" in words and f"{words['environment']} {spec.cpus}",
            "-p": spec.priority,
            "-t": array and f"1-{batch.size}",
            "-tc": array and spec.max_running,
            "-r": "n",
            # Many queues ignore the `#!` line, and would use csh.
            "-S": "/bin/bash" if self.settings.setup else "/bin/sh",
            "-j": "y",
            "-o": "log.$TASK_ID" if array else "log.1",
        }
        lines = [f"#$ {option} {value}" for option, value in directives.items() if value]
        text = batch.script(lines, task="$SGE_TASK_ID" if array else "1")
        # `-w e` refuses what no queue could ever run.
        named = {"-w": words["verify"], "-q": spec.queue, "-A": spec.account, "-l": spec.constraint}
        options = [word for option, value in named.items() if value for word in (option, value)]
        # The name goes last, so that no native argument can make the job unfindable. qalter can change that,
        # but not the script's path, which therefore has the tag too.
        ours = "-cwd", "-N", batch.name, f"../{batch.tag}/script"
        return Handover(text, ["qsub", "-terse", *options, *spec.native, *ours])

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        return self.parse_ids(submitted(shell, handover, _ID_LINE), batch.size)

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := re.search(_ID_LINE, reply, re.M)):
            raise Unreadable(f"qsub printed no job id: {reply.strip()!r}")
        return _task_ids(match[1], size)

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        number = listings.number_of(_own_jobs(shell), name)
        return _task_ids(number, size) if number else None

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        result = shell.run(["qacct", "-o", shell.user.name, "-j", name], ok=(0, 1))
        number = re.search(r"^jobnumber +(\d+)", result.stdout, re.M)
        return _task_ids(number[1], size) if number else None

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        listed = listings.jobs(_own_jobs(shell, "-r"), self._gpu_complex)
        statuses = {job: listed[job] for job in ids if job in listed}
        errors = [job for job, status in statuses.items() if status.cause == "not_started"]
        waiting = [job for job, status in statuses.items() if status.state == "waiting"]
        reasons = {}
        if numbers := _numbers(errors + waiting)[:_EXPLAINED]:
            with suppress(CommandFailed):
                reasons = listings.reasons(shell("qstat", "-j", ",".join(numbers)))
        keys = {job: job if "." in job else f"{job}.1" for job in errors}
        keys |= {job: job.partition(".")[0] for job in waiting}
        for job, key in keys.items():
            statuses[job] = replace(statuses[job], reason=reasons.get(key, statuses[job].reason))
        return statuses

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        statuses: dict[str, Status] = {}
        for number, listing in _accounts(shell, ids):
            records = listings.accounted(listing, self._gpu_complex)
            statuses |= {job: one for job, one in records.items() if _numbers([job]) == [number]}
        return statuses

    def origins(self, shell: Shell, statuses: Mapping[str, Status]) -> dict[str, Origin]:
        """The accounting has no script."""
        gone = [job for job, status in statuses.items() if status.state == "ended" and not status.parked]
        origins = {
            job: as_submitted(shell, owner, at)
            for _, listing in _accounts(shell, gone if shell.about else [])
            for job, (owner, at) in listings.submissions(listing).items()
        }
        if listed := statuses.keys() - gone:
            scripts = listings.scripts(shell("qstat", "-xml", "-j", ",".join(_numbers(listed))))
            origins |= {job: Origin(scripts.get(job.partition(".")[0], "")) for job in listed}
        return origins

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        result = shell.run([*_COMMANDS[verb], *ids], ok=None)
        said = (result.stdout + result.stderr).strip().splitlines()
        gone = said and all(re.search("does not exist|has deleted|deletion", line) for line in said)
        if result.returncode and not (verb == "cancel" and gone):
            raise failure(result)


def _complexes(shell: Shell) -> dict[str, Complex]:
    return listings.complexes(shell("qconf", "-sc"))


def _consumable(known: Mapping[str, Complex], name: str) -> str:
    return known[name].consumable if name in known else "NO"


def _queues(shell: Shell, spec: JobSpec, seconds: int) -> set[str]:
    """The queue instances that allow a job this long."""
    command = ["qselect", "-l", f"h_rt={seconds}", *(["-q", spec.queue] if spec.queue else [])]
    return set(shell.run(command, ok=(0, 1)).stdout.split())


def _longest_in(shell: Shell, queue: str) -> float:
    """Some of its hosts may have limits of their own, which follow a comma."""
    settings = listings.fields(shell("qconf", "-sq", queue))
    return min(seconds_in(settings.get(name, "").partition(",")[0]) or math.inf for name in ("h_rt", "s_rt"))


def _one_host_environment(shell: Shell | None) -> str:
    if shell is None:
        return _USUAL_ENVIRONMENTS[0]
    names = shell.run(["qconf", "-spl"], ok=(0, 1)).stdout.split()
    for name in sorted(names, key=lambda name: name not in _USUAL_ENVIRONMENTS):
        if listings.fields(shell("qconf", "-sp", name)).get("allocation_rule") == "$pe_slots":
            return name
    raise Refused(
        "several CPUs need a parallel environment that keeps to one host, and none does; "
        "name one in the setting parallel_environment, or leave out --cpus"
    )


def _own_jobs(shell: Shell, *options: str) -> str:
    # The states are named, or a user's own defaults could hide some.
    return shell("qstat", "-xml", "-s", "prs", "-u", shell.user.name, *options)


def _accounts(shell: Shell, ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    for number in _numbers(ids):
        # It fails for a job whose record has not been written yet.
        if (result := shell.run(["qacct", "-j", number], ok=(0, 1))).returncode == 0:
            yield number, result.stdout


def _numbers(ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(native_id.partition(".")[0] for native_id in ids))


def _task_ids(number: str, size: int) -> list[str]:
    return [number] if size == 1 else [f"{number}.{task}" for task in range(1, size + 1)]


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
