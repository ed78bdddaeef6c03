"""HTCondor's commands, and a request as a submit description. A sweep is one cluster."""

from __future__ import annotations

import json
import math
import os
import pwd
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from msgspec.structs import replace as with_fields

from gpuce.model.device import USABLE_MEMORY
from gpuce.targets.batch import (
    Assignment,
    Batch,
    BatchSettings,
    CommandFailed,
    Handover,
    JobSpec,
    Node,
    Origin,
    Refused,
    Scheduler,
    Shell,
    Status,
    Tracked,
    Unreadable,
    site_word,
)
from gpuce.targets.batch.inventory import models_for
from gpuce.targets.batch.replies import if_told
from gpuce.targets.batch.shell import failure, unexpected
from gpuce.targets.htcondor import ads, transfer

# HTCondor gives a job no PATH at all.
_PATH = "/usr/local/bin:/usr/bin:/bin"
# HTCondor would start an evicted job afresh. With this, no slot matches it again.
_ONLY_ONCE = "NumJobStarts == 0"
# The shepherd keeps to the exact time limit. HTCondor steps in if it has not, this much after the grace.
_MARGIN_SECONDS = 60
_TOOLS = {
    "cancel": "condor_rm",
    "hold": "condor_hold",
    "release": "condor_release",
    "suspend": "condor_suspend",
    "resume": "condor_continue",
}
# Submit commands on which following the job depends, and what to use in their place.
_RESERVED = {
    "requirements": "--constraint",
    "request_gpus": "--gpus",
    "output": "--stdout",
    "error": "--stderr",
    "initialdir": "--cwd",
    "max_retries": "--retries",
    "executable": "the job's command",
    "arguments": "the job's command",
    "should_transfer_files": "the setting shared_folder",
}


class HTCondorSettings(BatchSettings, frozen=True, kw_only=True):
    # Whether the execute nodes see the state folder. Left out, they do if they are in this host's file system domain.
    shared_folder: bool | None = None


class HTCondor(Scheduler):
    Settings = HTCondorSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "cpus", "mem", "time", "priority", "account", "constraint", "native"}
    )
    verbs = frozenset(_TOOLS)
    programs = ("condor_submit", "condor_q", "condor_status", "condor_history", "condor_rm")
    # Other variables that begin with _CONDOR_ are the user's own settings.
    job_variables = (
        *(f"_CONDOR_{name}" for name in ("JOB_", "ANCESTOR_", "Assigned", "CHIRP_", "WRAPPER_")),
        *(f"_CONDOR_{name}=" for name in ("SLOT", "SCRATCH_DIR", "MACHINE_AD", "BIN", "CREDS")),
        "_CHIRP_",
        "BATCH_SYSTEM=",
    )
    site_variables = (
        "CONDOR_CONFIG",
        *(f"_CONDOR_{name}" for name in ("CONDOR_HOST", "COLLECTOR_HOST", "SCHEDD_HOST", "SCHEDD_NAME")),
    )
    max_array = 1000
    matches_gpu_memory = True
    # It also fails to connect when the schedd will not have the user.
    transient = (
        r"(?ms)\A(?!.*^(AUTHENTICATE:|SECMAN:2010:)).*"
        r"^ERROR: (Can't find address of (local )?schedd|Failed to connect to (local )?queue manager)"
    )
    full: str = "would exceed MAX_JOBS_"
    answers_root = True
    assignment = Assignment(variable="_CONDOR_AssignedGPUs", required=True)

    def __init__(self, settings: HTCondorSettings) -> None:
        super().__init__(settings)
        # Where the settings leave it open, `resolve` decides for each submission.
        self.shared_folder = settings.shared_folder is not False

    def inventory(self, shell: Shell) -> list[Node] | None:
        # A pool whose slots come on demand, or that flocks to others, may list none.
        if not (slots := if_told(self, shell, _slots)):
            return None
        nodes = [ads.node(slot) for slot in slots]
        if self.settings.shared_folder and (near := if_told(self, shell, _in_own_domain)) is not None:
            apart = "its FileSystemDomain is not this host's, so with shared_folder = true it takes no job"
            return [node if node.name in near else with_fields(node, down=apart) for node in nodes]
        return nodes

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        if spec.account:
            site_word(spec.account, "the account")
        _native(spec.native)
        _check_parentheses(spec.constraint or "")
        constraint = spec.constraint
        if (
            shell
            and constraint
            and (nodes := if_told(self, shell, lambda shell: _meeting(shell, constraint))) is not None
        ):
            models = models_for(
                spec, nodes, self.settings, True, "the part of the pool that meets --constraint"
            )
        words: dict[str, Any] = {"require_gpus": _require_gpus(models, spec.gpu_mem) if spec.gpus else None}
        if self.settings.shared_folder is not False and shell:
            shares = self._shares_files(shell, spec)
            words["shared_folder"] = shares is not False
            if shares is None and self.settings.shared_folder is None:
                words["warnings"] = [
                    "the pool lists no slot for the job, so it is taken to share this host's files; "
                    "if it does not, the job will never start, and you must set shared_folder = false"
                ]
        if not words.get("shared_folder", self.shared_folder) and shell:
            words["warnings"] = self._transfer_warnings(shell, spec)
        return words

    def _shares_files(self, shell: Shell, spec: JobSpec) -> bool | None:
        """None if no slot shows it, as just after the collector's restart."""
        if near := if_told(self, shell, lambda shell: _in_own_domain(shell, spec.gpus)):
            return True
        if near is None or not any(len(ads.node(slot).cards) >= spec.gpus for slot in _slots(shell)):
            return None
        apart = "no slot that could run the job is in this host's FileSystemDomain"
        if self.settings.shared_folder:
            raise Refused(f"{apart}, so it would wait for ever; leave out the setting shared_folder")
        if spec.sandbox:
            raise Refused(f"{apart}, and a sandbox needs a shared file system")
        return False

    def _transfer_warnings(self, shell: Shell, spec: JobSpec) -> list[str]:
        if self.settings.shared_folder is None:
            return [
                "the pool does not share this host's files, so the job runs in HTCondor's scratch folder, with "
                "only the variables of --env; set shared_folder = false to say that you expect this"
            ]
        # A folder other than the submitter's own was asked for by name.
        if os.path.realpath(shell.environ.get("PWD", "")) != os.path.realpath(spec.cwd):
            return [f"the job runs in HTCondor's scratch folder, not in {spec.cwd}"]
        return []

    def render(self, batch: Batch) -> Handover:
        spec, shared = batch.spec, self._is_shared(batch)
        once = _ONLY_ONCE if shared else transfer.ONLY_ONCE
        limit = spec.time and math.ceil(spec.time + spec.grace) + _MARGIN_SECONDS
        commands = {
            "executable": "launch",
            "number": "$(ProcId) + 1",
            "task": "$INT(number)",
            "arguments": "$(task)",
            "request_gpus": spec.gpus,
            "require_gpus": batch.words["require_gpus"],
            "request_cpus": spec.cpus,
            "request_memory": spec.mem and f"{math.ceil(spec.mem / (1 << 20))}MB",
            "periodic_remove": limit and f"JobStatus == 2 && time() - EnteredCurrentStatus > {limit}",
            "priority": spec.priority,
            "accounting_group": spec.account,
            "requirements": once,
            "want_graceful_removal": "true",
            "job_max_vacate_time": math.ceil(spec.grace) + 5,
            "getenv": "false",
            "output": "log.$(task)",
            "error": "log.$(task)",
            "should_transfer_files": "NO",
            **({} if shared else transfer.COMMANDS),
            **(transfer.WITH_PAYLOAD if spec.payload and not shared else {}),
        }
        lines = [f"{name} = {value}" for name, value in commands.items() if value]
        options = _native(spec.native)
        if spec.constraint:
            expression = " ".join(spec.constraint.splitlines()).replace("$", "$(DOLLAR)")
            options += ["-append", f"requirements = {once} && ({expression})"]
        # The name goes last, so that no native argument can make the job unfindable.
        command = ["condor_submit", "-terse", *options, "-batch-name", batch.name, "script"]
        return Handover("\n".join([*lines, f"queue {batch.size}", ""]), command)

    def prepare(self, shell: Shell, batch: Batch) -> None:
        lines = [f'export PATH="${{PATH:-{_PATH}}}"']
        if not self._is_shared(batch):
            transfer.pack(batch, {"PATH": _PATH})
            lines.append(transfer.FIRST_LINE)
        launch = Path(batch.folder, "launch")
        launch.write_text(batch.script(lines, task="$1"))
        launch.chmod(0o700)

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        result = shell.run(handover.command, ok=None)
        if self._may_be_for_streaming(shell, batch, result):
            program, *options = handover.command
            result = shell.run([program, *transfer.WITHOUT_STREAMING, *options], ok=None)
            if not result.returncode and shell.remarks is not None:
                shell.remarks.append("the pool does not stream output, so the logs arrive when the job ends")
        if not result.returncode:
            return self.parse_ids(result.stdout, batch.size)
        # For an option that it lacks, it prints pages of usage and no complaint.
        if batch.spec.native and "Usage: condor_submit" in result.stderr + result.stdout:
            raise Refused(
                f"condor_submit does not understand {shlex.join(batch.spec.native)}; "
                "write a submit command as --native=NAME=VALUE"
            )
        raise failure(result)

    def _may_be_for_streaming(self, shell: Shell, batch: Batch, result: CompletedProcess[str]) -> bool:
        """A schedd refuses a job in its site's own words, which need not name the command that it dislikes."""
        said = result.stderr + result.stdout
        refused = result.returncode and re.search("(?i)Failed to commit job submission|stream", said)
        if not refused or self._is_shared(batch) or re.search(self.full, said):
            return False
        return not self._jobs(shell, "condor_q", f'JobBatchName == "{batch.name}"')

    def _is_shared(self, batch: Batch) -> bool:
        return bool(batch.words.get("shared_folder", self.shared_folder))

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := re.search(r"^(\d+)\.0 - \1\.\d+\s*$", reply, re.M)):
            raise Unreadable(f"condor_submit printed no job id: {reply.strip()!r}")
        return _task_ids(match[1], size)

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        found = self._jobs(shell, "condor_q", f'JobBatchName == "{name}"')
        # Searching the history is slow. In a shared folder, the job's own files show that it has run.
        if not found and (not self.shared_folder or transfer.is_packed(shell.cwd)):
            return self.find_ended(shell, name, size)
        return _task_ids(min(found).partition(".")[0], size) if found else None

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        found = self._jobs(shell, "condor_history", f'JobBatchName == "{name}"', "-match", "1")
        return _task_ids(min(found).partition(".")[0], size) if found else None

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return self._jobs(shell, "condor_q", _in_clusters(ids))

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        # With an exact count, the search stops at the last of them.
        return self._jobs(shell, "condor_history", _among(ids[:5000]), "-match", str(len(ids[:5000])))

    def origins(self, shell: Shell, statuses: Mapping[str, Status]) -> dict[str, Origin]:
        """An owner can edit all of a job but its id and owner, even QDate. So its queue's age has to tell."""
        if not shell.about or (since := _ids_unique_since(_for_root(shell))) is None:
            return {}
        ids, owned = list(statuses), f"Owner == {json.dumps(shell.user.name)}"
        found = set(self._jobs(shell, "condor_q", f"{owned} && {_in_clusters(ids)}"))
        if gone := [job for job in ids if job not in found and statuses[job].state == "ended"][:5000]:
            constraint = f"{owned} && {_among(gone)}"
            found |= set(self._jobs(shell, "condor_history", constraint, "-match", str(len(gone))))
        return dict.fromkeys(found, Origin(submitted=(since, math.inf)))

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        # A hold would evict a job that has just started.
        jobs = ["-constraint", f"JobStatus == 1 && {_among(ids)}"] if verb == "hold" else ids
        result = shell.run([_TOOLS[verb], *jobs], ok=None)
        gone = verb in ("cancel", "hold") and all(
            re.search("not found|Couldn't find|already", line) for line in result.stderr.split("\n") if line
        )
        if result.returncode and not (gone and result.stderr.strip()):
            raise failure(result)

    def collect(self, shell: Shell, attempts: Sequence[Tracked]) -> None:
        for attempt in attempts:
            transfer.unpack(attempt)

    def _jobs(self, shell: Shell, program: str, constraint: str, *options: str) -> dict[str, Status]:
        if shell.about:
            shell = _for_root(shell)
            options = ("-allusers",) * (program == "condor_q") + options
        return ads.statuses(
            shell(program, "-json", "-attributes", ads.JOB_ATTRIBUTES, "-constraint", constraint, *options)
        )


def _for_root(shell: Shell) -> Shell:
    """HTCondor's commands refuse root unless they have an account to change to, which a personal pool lacks."""
    try:
        pwd.getpwnam("condor")
    except KeyError:
        return replace(shell, environ={"CONDOR_IDS": "65534.65534", **shell.environ})
    return shell


def _ids_unique_since(shell: Shell) -> float | None:
    """When the schedd's queue was begun, unless its ids wrap around. The collector's word could be out of date."""
    highest = shell.run(["condor_config_val", "-schedd", "SCHEDD_CLUSTER_MAXIMUM_VALUE"], ok=(0, 1)).stdout
    if re.search("[1-9]", highest):
        return None
    listing = shell("condor_status", "-schedd", "-direct", "", "-json", "-attributes", "JobQueueBirthdate")
    if len(schedds := ads.parse(listing)) != 1:
        raise unexpected("HTCondor", listing)
    return schedds[0].get("jobqueuebirthdate")


def _slots(shell: Shell) -> list[ads.Ad]:
    """Dynamic slots are parts of others, and backfill slots repeat others' resources."""
    whole = 'SlotType =!= "Dynamic" && BackfillSlot =!= true'
    query = "condor_status", "-json", "-constraint"
    # Each GPU has an attribute named after it, so these ads are needed in full.
    with_gpus = shell(*query, f"{whole} && isString(AssignedGPUs)")
    others = shell(*query, f"{whole} && !isString(AssignedGPUs)", "-attributes", ads.SLOT_ATTRIBUTES)
    return ads.parse(with_gpus) + ads.parse(others)


def _in_own_domain(shell: Shell, gpus: int = 0) -> set[str]:
    """The machines that share this host's files. HTCondor starts a job that transfers nothing only there."""
    domain = shell("condor_config_val", "FILESYSTEM_DOMAIN").strip()
    wanted = f"FileSystemDomain == {json.dumps(domain)}" + f" && TotalGPUs >= {gpus}" * bool(gpus)
    listing = shell("condor_status", "-json", "-attributes", "Machine", "-constraint", wanted)
    return {slot["machine"] for slot in ads.parse(listing)}


def _meeting(shell: Shell, constraint: str) -> list[Node] | None:
    """The nodes that a constraint allows. One that speaks of the job cannot be judged, and allows all."""
    expression = re.sub(r"\bTARGET\.", "MY.", constraint, flags=re.I)
    try:
        listing = shell("condor_status", "-json", "-attributes", "Machine", "-constraint", expression)
    except CommandFailed as error:
        if re.search("parse|invalid", str(error), re.I):
            raise Refused(f"--constraint must be a ClassAd expression: {error}") from None
        raise
    machines = {slot["machine"] for slot in ads.parse(listing)}
    if not (slots := _slots(shell)):
        return None
    of_the_job = re.search(r"\b(MY\.|Request[A-Z])", constraint, re.I)
    return [ads.node(slot) for slot in slots if of_the_job or slot["machine"] in machines]


def _check_parentheses(constraint: str) -> None:
    """One that closes too early would take the constraint out of its place, and the rule against reruns with it."""
    unquoted = re.sub(r'"(\\.|[^"\\])*"', "", constraint)
    if min(accumulate({"(": 1, ")": -1}.get(character, 0) for character in unquoted), default=0) < 0:
        raise Refused(
            "--constraint must be a ClassAd expression, and closes a parenthesis that it did not open"
        )


def _require_gpus(models: list[str] | None, memory: int | None) -> str:
    for model in models or ():
        if not re.fullmatch(r"[\w .+()/-]+", model, re.ASCII):
            raise Refused(
                f"the GPU model {model!r} cannot be said to HTCondor; use letters, digits and . _ + -"
            )
    either = " || ".join(f'DeviceName == "{model}"' for model in models or ())
    terms = [
        f"({either})" if "||" in either else either,
        f"GlobalMemoryMb >= {math.ceil(memory * USABLE_MEMORY / (1 << 20))}" if memory else "",
    ]
    return " && ".join(filter(None, terms))


def _native(words: Sequence[str]) -> list[str]:
    """`name=value` is appended to the description. Bare, the description would silently override it."""
    options = []
    for word in words:
        if command := re.match(r"\s*([+\w.]+)\s*=", word):
            if remedy := _RESERVED.get(command[1].lower()):
                raise Refused(f"gpuce sets HTCondor's {command[1]} itself; use {remedy}")
            options += ["-append", word]
        elif word not in ("-a", "-append"):
            options.append(word)
    return options


def _in_clusters(ids: Sequence[str]) -> str:
    clusters = sorted({native_id.partition(".")[0] for native_id in ids})
    return f"member(ClusterId, {{{','.join(clusters)}}})"


def _among(ids: Sequence[str]) -> str:
    return f'{_in_clusters(ids)} && stringListMember(strcat(ClusterId, ".", ProcId), "{",".join(ids)}")'


def _task_ids(cluster: str, size: int) -> list[str]:
    return [f"{cluster}.{process}" for process in range(size)]
