"""From a script's directives to the job's options, for one target."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuce.api.options import OPTIONS, OptionName, Options
from gpuce.formats.sbatch import shape, values
from gpuce.formats.sbatch.directives import Directive
from gpuce.formats.sbatch.shape import AskedShape
from gpuce.formats.sbatch.values import Array, read
from gpuce.model.errors import Refused
from gpuce.model.placeholders import ARRAY_INDEX, ARRAY_JOB

# They change what sbatch prints or reads, or say what gpuce does anyway.
_WITHOUT_EFFECT = {"parsable", "quiet", "verbose", "ignore-pbs", "no-requeue"}
_IMPOSSIBLE = {
    "wait": "leave it out, and use `gpuce submit --wait`",
    "test-only": "leave it out, and use `gpuce submit --dry-run`",
    "export-file": "leave it out, and use --env-file",
    **dict.fromkeys(
        ["wrap", "help", "usage", "version", "external"], "it has no meaning in a script; leave it out"
    ),
}
_SLURMS_NAMES: dict[str, OptionName] = {
    "partition": "queue",
    "account": "account",
    "qos": "qos",
    "constraint": "constraint",
}
# Without these, another target runs the job sooner or later, or more or less quickly, to the same result.
_HARMLESS = {
    "account", "acctg-freq", "clusters", "comment", "contiguous", "cpu-freq", "delay-boot", "distribution",
    "exclude", "extra", "get-user-env", "gpu-bind", "gpu-freq", "gres-flags", "hint", "kill-on-invalid-dep",
    "mail-type", "mail-user", "mcs-label", "mem-bind", "network", "nice", "no-kill", "ntasks-per-core",
    "oversubscribe", "partition", "prefer", "priority", "profile", "propagate", "qos", "reservation",
    "spread-job", "switches", "threads-per-core", "time-min", "tres-bind", "use-min-nodes", "wait-all-nodes",
    "wckey",
}  # fmt: skip
_INSTEAD = {"dependency": "--after", "constraint": "--gpu-model", "hold": "`gpuce drain` to keep jobs back"}
# sbatch opens these from the submitter's folder, and gpuce runs it in another.
_FILES = {"input", "nodefile", "bbf"}
_LISTS_OR_FILES = {"nodelist", "exclude"}
DESCRIBE_GPUS: tuple[OptionName, ...] = "gpu_model", "gpu_mem", "share", "mics"
_ASKS_FOR_GPUS = re.compile(r"^(-G|--gpus)|(^--gres=|^--gres=.*,|^(?=.*:))(gpu|shard|mps)\b")
# What Slurm writes for `%a` in a job that is no array.
_NO_INDEX = "4294967294"


class Circumstances(NamedTuple):
    """What the meaning of a script's directives depends on."""

    source: str
    # Checked options: those that override the script's, and those that the script's override.
    typed: Options
    defaults: Options
    target: str
    on_slurm: bool
    # Slurm's name for GPUs there. It is empty where whole nodes are given.
    gres: str
    folder: str
    user: str
    # The node's name, if that is known.
    node: str | None


class ScriptJob:
    """What a script asks for. A later directive overrides an earlier one."""

    def __init__(self, directives: Sequence[Directive], around: Circumstances) -> None:
        # Checked, as if they had been typed. None takes a default away.
        self.options: Options = {}
        # The directive behind each option, for messages.
        self.spelling: dict[str, str] = {}
        self.warnings: list[str] = []
        # The typed options for whose sake a directive was left unread.
        self.overridden: set[OptionName] = set()
        self.array: Array | None = None
        self.append = False
        # In bytes. The option `mem` is then an estimate, since other options bear on the job's CPUs.
        self.mem_per_cpu = 0
        # For Slurm: the directives that give the job its shape, and whether it has just the GPUs that they bring.
        self.shape: dict[str, str] = {}
        self.all_gpus = False

        self._around = around
        self._said = _latest(directives)
        self._read_shape()
        self._read_time()
        self._read_array()
        self._read_program()
        self._read_export()
        self._read_signal()
        self._read_the_rest()

    def _set(self, option: OptionName, value: object, directive: Directive | None) -> None:
        row = OPTIONS[option]
        try:
            checked = None if value is None else row.parse(value)
        except ValueError as error:
            raise directive.refusal(error) if directive else Refused(f"{option}: {error}") from None
        self.options[option] = (*self.options.get(option, ()), checked) if row.many else checked
        if directive:
            self.spelling.setdefault(option, str(directive))

    def _read_shape(self) -> None:
        around = self._around
        asked = AskedShape(self._said, around.typed, around.gres or "gpu")
        self.overridden |= asked.overridden
        gpus = self._read_gpus_for_slurm(asked) if around.on_slurm else self._read_gpus(asked)
        for option, value, directive in asked.options(gpus):
            if value is None and directive and not around.on_slurm:
                self.warnings.append(f"{directive} is not used on {around.target}; give --mem for an amount")
            else:
                self._set(option, value, directive)
        self.mem_per_cpu = asked.mem_per_cpu
        if around.on_slurm:
            # As for a typed --native, a site may forbid these, and it counts the GPUs that they bring.
            for name in asked.unbounded():
                self._pass_on(asked.said.pop(name))
            self.shape = {name: directive.value or "" for name, directive in asked.said.items()}
        self._said = {name: one for name, one in self._said.items() if name not in shape.NAMES}

    def _read_gpus(self, asked: AskedShape) -> int:
        """Returns how many the job has on each node."""
        around = self._around
        if asked.other_gres:
            raise asked.said["gres"].refusal(f"only Slurm has {asked.other_gres[0].name}; leave that out")
        if directive := asked.gpu_directive:
            if len(asked.gpu_models) > 1 and "gpu_model" not in around.typed:
                raise directive.refusal("gpuce asks for one model of GPU; name one, or give --gpu-model")
            self._set("gpus", asked.gpus, directive)
            if asked.gpus and (model := next(iter(asked.gpu_models), None)):
                self._set("gpu_model", model, directive)
        gpus: int = {**around.defaults, **self.options, **around.typed}.get("gpus", 1)
        if not directive and gpus and not around.typed.keys() & {"gpus", *DESCRIBE_GPUS}:
            self.warnings.append(
                f"{around.source} asks for no GPU, so it gets the usual {gpus}; give --gpus 0 if it needs none"
            )
        return gpus

    def _read_gpus_for_slurm(self, asked: AskedShape) -> int:
        around = self._around
        # A default model is for a script that asks for GPUs of any model.
        described = around.typed | (around.defaults if asked.gpus and asked.gpu_models <= {None} else {})
        if any(map(described.get, DESCRIBE_GPUS)) or (around.typed.get("gpus") and not around.gres):
            if asked.other_gres:
                raise asked.said["gres"].refusal(
                    "it cannot be joined to gpuce's GPU options; name the GPUs in it"
                )
            gpus = self._read_gpus(asked)
            asked.forget_gpus()
            return gpus
        uncounted = (
            "gpus-per-socket" in self._said
            or any(map(_ASKS_FOR_GPUS.search, (around.defaults | around.typed).get("native", ())))
            or any(one.name in ("shard", "mps") for one in asked.other_gres)
            or ("tres-per-task" in self._said and "gpu" in self._said["tres-per-task"].word)
        )
        whole_node = not around.gres and asked.gpus is None and "gpus" not in around.typed
        gpus = asked.gpus or int(uncounted or whole_node)
        self.all_gpus = bool(gpus) or "gpus" not in around.typed
        self._set("gpus", gpus, asked.gpu_directive)
        self.options |= dict.fromkeys(around.defaults.keys() & DESCRIBE_GPUS)
        if asked.gpus is None and not uncounted and "gpus" not in around.typed:
            exclusive = "exclusive" in self._said and not self._said["exclusive"].value
            gets = "none; give --gpus N if it needs some"
            if whole_node or exclusive:
                gets = "those of its node, if " + ("it has any" if whole_node else "Slurm knows of any")
            self.warnings.append(f"{around.source} asks for no GPU, so it gets {gets}")
        return gpus

    def _read_time(self) -> None:
        if directive := self._said.pop("time", None):
            seconds = read(directive, values.seconds)
            if self._around.on_slurm:
                # Slurm counts whole minutes, and without a word it applies the partition's default.
                seconds = seconds and math.ceil(seconds / 60) * 60
                self.shape |= {} if seconds else {"time": "UNLIMITED"}
            self._set("time", seconds and f"{seconds}s", directive)

    def _read_array(self) -> None:
        if directive := self._said.pop("array", None):
            self.array = read(directive, values.array)
            self.spelling["array"] = str(directive)
            if self.array.max_running:
                self._set("max_running", self.array.max_running, directive)

    def _read_program(self) -> None:
        around = self._around
        name = self._said.pop("job-name", None)
        self._set("name", (name and name.value) or os.path.basename(around.source), name)
        if folder := self._said.pop("chdir", None):
            self._set("cwd", folder.value, folder)
        if mode := self._said.pop("open-mode", None):
            if not (mode.value or "").lower().startswith(("a", "t")):
                raise mode.refusal("it is append or truncate")
            self.append = (mode.value or "").lower().startswith("a")
        output, errors = self._said.pop("output", None), self._said.pop("error", None)
        if output:
            self._set("stdout", self._log_path(output), output)
            self._set("stderr", around.typed.get("stdout", self.options["stdout"]), errors or output)
        if errors:
            self._set("stderr", self._log_path(errors), errors)

    def _log_path(self, directive: Directive) -> str:
        around, pattern = self._around, directive.value or ""
        if pattern.lower() in ("", "none"):
            return os.devnull
        if re.match(r"~[^/]*/|.*\$.*/", pattern):
            raise directive.refusal("a directive's ~ and variables are not expanded; write the folder out")
        if around.node is None and re.search(r"%[0-9]*N", pattern):
            self.warnings.append(
                f"{directive}: a log is named before its job has a node, so %N is {around.target}"
            )
        name = around.typed.get("name") or self.options["name"]
        texts = {"%": "%", "x": name, "u": around.user, "N": around.node or around.target}
        texts |= {"n": "0", "t": "0", "s": "batch", "a": _NO_INDEX}
        numbers = dict.fromkeys("jJA", "id") | ({"A": ARRAY_JOB, "a": ARRAY_INDEX} if self.array else {})
        return values.log_template(pattern, texts, numbers)

    def _read_export(self) -> None:
        if directive := self._said.pop("export", None):
            entries = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", directive.value or "")
            if not any(entry.upper() == "ALL" for entry in entries):
                self._set("clean_env", True, directive)
            for entry in entries:
                if entry.upper() not in ("ALL", "NONE", "NIL"):
                    self._set("env", entry, directive)

    def _read_signal(self) -> None:
        if directive := self._said.pop("signal", None):
            for_script, warning = read(directive, values.warning_signal)
            around = self._around
            limited = {**around.defaults, **self.options, **around.typed}.get("time")
            # Only Slurm reaches the steps on other nodes, and knows the partition's time limit.
            # What it sends to the script goes to the shepherd, which hands on just two signals.
            by_slurm = not for_script or (not limited and re.match("(SIG)?USR[12]@", warning))
            if "signal" in around.typed:
                self.overridden.add("signal")
            elif around.on_slurm and by_slurm:
                self._pass_on(directive)
            else:
                self._set("signal", warning, directive)
                if not limited and not around.on_slurm:
                    del self.options["signal"]
                    self.warnings.append(f"{directive} is not used, since the job has no --time")

    def _read_the_rest(self) -> None:
        around, unused = self._around, []
        for name, directive in self._said.items():
            option = "priority" if name == "nice" else _SLURMS_NAMES.get(name)
            if name in _IMPOSSIBLE:
                raise directive.refusal(_IMPOSSIBLE[name])
            if name in _WITHOUT_EFFECT or directive.value == "":
                continue
            if option and option in around.typed:
                self.overridden.add(option)
            elif name == "requeue":
                self.warnings.append(
                    f"{directive} is not used, since gpuce reruns jobs itself; give --resume-on preempted"
                )
            elif around.on_slurm and name in _SLURMS_NAMES:
                self._set(_SLURMS_NAMES[name], directive.value, directive)
            elif around.on_slurm:
                self._pass_on(self._for_sbatch(directive))
            elif name in _HARMLESS:
                unused.append(f"--{name}")
            else:
                remedy = f", and use {_INSTEAD[name]}" if name in _INSTEAD else ", or use a Slurm target"
                raise directive.refusal(f"the target {around.target} cannot honour it; leave it out{remedy}")
        if unused:
            self.warnings.append(
                f"{around.source}: the target {around.target} does not use {', '.join(unused)}"
            )

    def _for_sbatch(self, directive: Directive) -> Directive:
        name, value = directive.name, directive.value or ""
        if name == "dependency":
            if re.search("singleton|aftercorr", value, re.I):
                raise directive.refusal("Slurm does not have the script's job name or indices; use --after")
            self.warnings.append(
                f"{directive} goes to Slurm, so its ids are Slurm's; for gpuce's, use --after"
            )
        if name == "input" and "%" in value:
            raise directive.refusal("gpuce does not fill in % here; read the file with < in the script")
        if (name in _FILES and value.lower() != "none") or (name in _LISTS_OR_FILES and "/" in value):
            inner = {**self.options, **self._around.typed}.get("cwd", "") if name == "input" else ""
            return directive._replace(value=os.path.join(self._around.folder, inner, value))
        return directive

    def _pass_on(self, directive: Directive) -> None:
        self._set("native", directive.word, directive)


def _latest(directives: Sequence[Directive]) -> dict[str, Directive]:
    said: dict[str, Directive] = {}
    for directive in directives:
        if directive.name in shape.MEMORY:
            others = [said.pop(name) for name in shape.MEMORY if name in said and name != directive.name]
            if others and not directive.where.startswith("$"):
                raise directive.refusal(f"it and --{others[0].name} exclude each other; keep one")
        if directive.name == "mail-type" and directive.name in said:
            # This one adds up.
            directive = directive._replace(value=f"{said[directive.name].value},{directive.value}")
        said[directive.name] = directive
    return said
