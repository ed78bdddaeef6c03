"""A batch script at submission: its directives, its copy, and what its owner should be told. These block."""

from __future__ import annotations

import io
import os
import re
from typing import Any

from msgspec.structs import replace

from gpuce.api.options import Options, flag
from gpuce.api.requests import JobRequest, ScriptFile
from gpuce.formats.options import parse_options
from gpuce.formats.sbatch import directives
from gpuce.formats.sbatch.directives import Directive
from gpuce.formats.sbatch.job import DESCRIBE_GPUS, Circumstances, ScriptJob
from gpuce.formats.sbatch.shape import AskedShape
from gpuce.formats.text import MAX_FILE_BYTES, text_blocks
from gpuce.model.context import Context
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.model.placeholders import ARRAY_INDEX, ARRAY_JOB
from gpuce.model.script import Script
from gpuce.model.users import user_name
from gpuce.settings import Settings
from gpuce.shepherd import script as on_node
from gpuce.system import owners
from gpuce.targets.slurm.shape import native_options

# What a login shell needs, in order to set the rest.
_LOGIN_VARIABLES = "HOME", "USER", "LOGNAME", "SHELL", "TERM", "LANG"
_COMMENT = re.compile(r"^[ \t]*#.*", re.M)
_NEEDS_SLURM = re.compile(r"\b(srun|SLURM_[A-Z][A-Z_]*)\b")
_ASSIGNED = re.compile(r"\b(SLURM_\w+)=")
_ALWAYS_GIVEN = {"SLURM_JOB_NAME", "SLURM_SUBMIT_DIR", "SLURM_CPUS_PER_TASK"}
_GIVEN_TO_ARRAYS = {ARRAY_JOB, *(f"SLURM_ARRAY_TASK_{one}" for one in ("ID", "COUNT", "MIN", "MAX", "STEP"))}
_MOST_NAMED = 10
_NAMES_ITS_TASK = re.compile(rf"\b(scontrol|scancel|squeue|sacct)\b.{{0,200}}{ARRAY_INDEX}")
# Linux's limit on a variable, less room for its name.
_MAX_VARIABLE = (128 << 10) - 64


class SubmittedScript:
    """`typed` has the checked options that override the script."""

    def __init__(
        self, file: ScriptFile, params: JobRequest, typed: Options, target: str, settings: Settings
    ) -> None:
        self._file, self._source = file, file["name"]
        self.text = _text_of(file)
        self.warnings: list[str] = []
        # None for an ordinary program.
        self.job: ScriptJob | None = None
        table, defaults = settings.targets.get(target, {}), settings.defaults_for(target)
        # A host reads the directives again, and is the one to refuse or warn. Slurm's way lets them all pass.
        self._for_host = settings.is_host(target)
        self._target, self._on_slurm = target, self._for_host or table.get("kind", target) == "slurm"
        self._folder = params["cwd"]
        if {**defaults, **typed}.get("no_directives"):
            return
        self.warnings += directives.unread_warnings(self.text, self._source)
        if not directives.has_directives(self.text):
            return
        if file["role"] == "argument":
            self.warnings.append(
                f"the #SBATCH lines of {self._source} are not read, since it is not the program; "
                f"`gpuce submit {self._source}` reads them"
            )
            return
        self._check_first_line()
        said = directives.read_directives(self.text, self._source)
        said += directives.from_variables(file["variables"]) if self._on_slurm and not self._for_host else []
        around = Circumstances(
            source=self._source,
            typed=typed,
            defaults=defaults,
            target=target,
            on_slurm=self._on_slurm,
            gres=str(table.get("gres", "gpu")) if self._on_slurm else "gpu",
            folder=self._folder,
            user=user_name(owners.current_uid()),
            node=os.uname().nodename.partition(".")[0] if target == "local" else None,
        )
        self.job = ScriptJob(said, around)
        if self.job.array and file["one_job"]:
            raise Refused(
                f"`submit` queues one job, and not {self.job.spelling['array']}; use `submit_script`"
            )
        self.warnings += self.job.warnings + self._slurm_warnings()

    @property
    def is_copied(self) -> bool:
        return self._file["role"] == "copy"

    @property
    def parameters(self) -> dict[str, list[str]]:
        array = self.job and self.job.array
        return {ARRAY_INDEX: list(map(str, array.indices))} if array else {}

    def beneath(self, typed: Options, defaults: Options, context: Context) -> Options:
        """Its options, with the typed ones over them. Variables and native words add up."""
        if self.job is None:
            return typed
        own, environ = self.job.options, context["environ"]
        options = {**own, **typed}
        if "native" in own:
            options["native"] = own["native"] + typed.get("native", defaults.get("native", ()))
        copied = [
            (name, None)
            for name in _LOGIN_VARIABLES
            if own.get("clean_env") and "image" not in defaults | typed and not self._for_host
        ]
        # sbatch passes over a variable that is not set.
        exported = [
            pair for pair in (*copied, *own.get("env", ())) if pair[1] is not None or pair[0] in environ
        ]
        options["env"] = (*exported, *typed.get("env", ()))
        return options

    def complete(self, spec: JobSpec, context: Context, program_folder: str) -> JobSpec:
        """`program_folder` is where the command's first word was looked for."""
        if self._file["role"] == "argument" or not (self.job or self.is_copied) or not spec.command:
            return spec
        script = Script()
        if self.is_copied:
            self._check_first_line()
            script = Script(interpreter=_interpreter(self.text))
            context["script"] = self.text
        elif "/" in spec.command[0] and spec.cwd != program_folder and spec.sandbox is None:
            spec = replace(spec, command=(os.path.join(program_folder, spec.command[0]), *spec.command[1:]))
        if job := self.job:
            script = replace(
                script,
                variables=self._variables(spec, job),
                append=job.append,
                login=bool(job.options.get("clean_env")),
                on_slurm=self._on_slurm,
                shape=job.shape,
                all_gpus=job.all_gpus,
            )
        return replace(spec, script=script)

    def _check_first_line(self) -> None:
        if not re.match(r"#![ \t]*\S", self.text):
            raise Refused(
                f"{self._source} has no #! line; make its first line #!/bin/bash, or its own interpreter's"
            )
        if not self.is_copied and not re.match(r"#![^\r\n]*\n", self._file["text"]):
            raise Refused(
                f"{self._source} has Windows line ends or a byte-order mark, so Linux cannot run it where it is; "
                f"convert it with dos2unix, or have a copy converted by `gpuce submit {self._source}`"
            )

    def _variables(self, spec: JobSpec, job: ScriptJob) -> dict[str, str]:
        variables = {"SLURM_JOB_NAME": spec.name or ""}
        if spec.sandbox is None:
            variables["SLURM_SUBMIT_DIR"] = self._folder
        if not self._on_slurm:
            variables["SLURM_CPUS_PER_TASK"] = str((spec.cpus or 1) // (spec.tasks_per_node or 1))
        if array := job.array:
            # On Slurm too, where these would describe gpuce's own arrays, which count from 1.
            variables |= {
                ARRAY_INDEX: f"{{{ARRAY_INDEX}}}",
                ARRAY_JOB: f"{{{ARRAY_JOB}}}",
                "SLURM_ARRAY_TASK_COUNT": str(len(array.indices)),
                "SLURM_ARRAY_TASK_MIN": str(array.indices[0]),
                "SLURM_ARRAY_TASK_MAX": str(array.indices[-1]),
                "SLURM_ARRAY_TASK_STEP": str(array.step),
            }
        return variables

    def _slurm_warnings(self) -> list[str]:
        commands = _COMMENT.sub("", self.text)
        if self._on_slurm:
            found = _NAMES_ITS_TASK.search(commands) if self.job and self.job.array else None
            fault = f"Slurm numbers the array's tasks otherwise, so give {found and found[1]} $SLURM_JOB_ID"
            return [f"{self._source} names a task by {ARRAY_INDEX}; {fault}"] if found else []
        # Slurm too leaves an array's variables unset in other jobs.
        given = {*_ALWAYS_GIVEN, *_GIVEN_TO_ARRAYS, *_ASSIGNED.findall(commands)}
        words = sorted(set(_NEEDS_SLURM.findall(commands)) - given)[:_MOST_NAMED]
        hint = "; a job's id is in GPUCE_JOB_ID" * bool({"SLURM_JOB_ID", "SLURM_JOBID"}.intersection(words))
        return [
            f"{self._source} uses {' and '.join(words)}, which {self._target} does not have{hint}"
        ] * bool(words)


def revised(spec: JobSpec, changes: Options, settings: Settings) -> JobSpec:
    """Brings a script's variables and directives in line with changed options, which `spec` has already."""
    if (script := spec.script) is None or not script.variables:
        return spec
    if script.on_slurm:
        spec = _reshaped(spec, script, changes, str(settings.targets.get(spec.target, {}).get("gres", "gpu")))
    assert spec.script is not None
    variables = {**script.variables, "SLURM_JOB_NAME": spec.name or ""}
    if not script.on_slurm:
        variables["SLURM_CPUS_PER_TASK"] = str((spec.cpus or 1) // (spec.tasks_per_node or 1))
    return replace(spec, script=replace(spec.script, variables=variables))


def _reshaped(spec: JobSpec, script: Script, changes: Options, gres: str) -> JobSpec:
    """Slurm goes by the directives that the job has kept, so those that a change overrides must go."""
    for name in AskedShape(_as_directives(native_options(spec)), changes, gres or "gpu").overridden:
        raise Refused(
            f"its script's own word for {flag(name)} goes to Slurm as it is; edit that, and submit it"
        )
    asked = AskedShape(_as_directives(script.shape), changes, gres or "gpu")
    fields: dict[str, Any] = {}
    if own_words := any(map(changes.get, DESCRIBE_GPUS)) or (changes.get("gpus") and not gres):
        if asked.other_gres:
            raise Refused(
                "its --gres cannot be joined to gpuce's GPU options; name the GPUs in it, and submit it"
            )
        fields["gpu_model"] = spec.gpu_model or min(filter(None, asked.gpu_models), default=None)
        asked.forget_gpus()
    elif asked.gpus is not None:
        fields["gpus"] = asked.gpus
    if changes.keys() & {"gpus", "nodes", "tasks_per_node", "cpus"}:
        estimates = parse_options({name: value for name, value, _ in asked.options(spec.gpus) if value})
        fields |= {name: value for name, value in estimates.items() if name not in changes}
        if asked.mem_per_cpu:
            fields["mem"] = asked.mem_per_cpu * (fields.get("cpus", spec.cpus) or 1)
    # As at submission, those that leave the amounts open count as native words.
    fields["native"] = (*spec.native, *(asked.said.pop(name).word for name in asked.unbounded()))
    shape = {name: value for name, value in script.shape.items() if name == "time" and name not in changes}
    shape |= {name: one.value or "" for name, one in asked.said.items()}
    all_gpus = not own_words and (bool(changes["gpus"]) if "gpus" in changes else script.all_gpus)
    return replace(spec, **fields, script=replace(script, shape=shape, all_gpus=all_gpus))


def _as_directives(said: dict[str, str]) -> dict[str, Directive]:
    return {name: Directive(name, value, "its script") for name, value in said.items()}


def carried_if_unseen(spec: JobSpec, context: Context, nodes_see_files: bool) -> JobSpec:
    """Puts a copied script into a variable, for a job in a container or on a node without the state folder."""
    is_seen = "for_host" in context or (nodes_see_files and not spec.image)
    if spec.script is None or "script" not in context or is_seen:
        return spec
    if len(value := on_node.as_variable(context.pop("script"))) > _MAX_VARIABLE:
        raise Refused(
            f"{spec.command[0]} has to travel in a variable, and is past Linux's limit of 128 KiB for one; "
            "move part of it into a file that the job can read"
        )
    context["named"][on_node.VARIABLE] = value
    return replace(spec, script=replace(spec.script, in_variable=True))


def _text_of(file: ScriptFile) -> str:
    """As if it had been saved on Linux. Bytes that are not UTF-8 stay as they are, as they do for sbatch."""
    try:
        data = os.fsencode(file["text"])
    except UnicodeEncodeError:
        raise Refused(f"{file['name']} is not text that a program can be given") from None
    if len(data) > MAX_FILE_BYTES:
        raise Refused(f"{file['name']} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a script")
    text = "".join(text_blocks(io.BytesIO(data))).removesuffix("\x1a")
    if file["role"] == "copy" and re.search("[\0\udc00-\udc7f]", text):
        raise Refused(f"{file['name']} holds a NUL byte, or is damaged UTF-16; save it as UTF-8")
    return text


def _interpreter(text: str) -> tuple[str, ...]:
    """As the kernel reads it: a program, and at most one argument."""
    return tuple(text.partition("\n")[0][2:256].strip().split(maxsplit=1))
