"""The job options: one table for the command line, job files, default settings, REST and Python.

A new option needs a name, a row and a line in `JobOptions`, all here, and a field in `JobSpec`. One that
bears on placement is in `types.Resources` too. A test fails if any of these is missing.
"""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

from gpuce.model.mounts import parse_mount
from gpuce.model.parsers import OneOf, positive, switch, target_names, text, variable, whole, word
from gpuce.model.units import parse_duration, parse_size

GPU_MODES = ("default", "exclusive_process", "exclusive_thread", "prohibited")

OptionName = Literal[
    "gpus", "gpu_model", "gpu_mem", "share", "gpu_vendor", "gpu_mode", "mics", "isolate", "cpus", "mem", "time",
    "name", "cwd", "stdout", "stderr", "env", "env_file", "clean_env", "no_directives", "snapshot", "payload",
    "image", "runtime", "mount", "entrypoint",
    "priority", "after", "after_any", "after_each", "retries", "resume_on", "max_resumes", "max_running",
    "grace", "signal", "notify", "notify_command", "key",
    "target", "queue", "nodes", "each_node", "tasks_per_node", "pack", "pack_time", "account", "qos", "constraint",
    "native",
    "input", "output",
]  # fmt: skip
# Options under their own names. Each value is as it was typed, or else as its row has parsed it.
Options = dict[OptionName, Any]


class Option(NamedTuple):
    name: OptionName
    parse: Callable[[object], object]
    # None for a switch.
    metavar: str | None
    help: str
    # It may be repeated, and is a list in a file.
    many: bool = False
    # Jobs that differ in it may need different hardware.
    placement: bool = False
    # Whether a caller with a token may give it. `if_allowed` needs `allow_options` in the site's settings.
    remote: Literal["always", "if_allowed", "never"] = "never"
    # Until when `update` and `retry` can change it.
    change: Literal["always", "before_start", "never"] = "before_start"


RESUMABLE = ("timeout", "preempted", "node_failure")


def flag(name: str) -> str:
    return "--on" if name == "target" else "--" + name.replace("_", "-")


def warning_signal(value: object) -> tuple[str, float]:
    name, at, before = text(value).partition("@")
    name = "SIG" + name.strip().upper().removeprefix("SIG")
    if not at or name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"{value!r} is not a signal that can be caught and a time, such as USR1@2m")
    return name, parse_duration(before)


def image(value: object) -> str:
    if (name := word(value)).startswith("-"):
        raise ValueError(f"{name!r} is not an image's name; for a file, write ./{name}")
    return name


def mount(value: object) -> str:
    parse_mount(text(value))
    return text(value)


def job_ids(value: object) -> str:
    """Ids stay text until the daemon, which knows the sweeps, resolves them."""
    return word(" ".join(str(value).split()))


def endings(value: object) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else text(value).split(",")
    return tuple(dict.fromkeys(map(OneOf(*RESUMABLE), words)))


def targets(value: object) -> str:
    return ",".join(target_names(value))


def secret_word(value: object) -> str:
    """A complaint must not quote it."""
    try:
        return word(value)
    except ValueError:
        raise ValueError("it is not text, or is empty, too long or holds a control character") from None


size = positive(parse_size)

GROUPS = {
    "resources": [
        Option("gpus", whole(0), "N", "whole GPUs on one node (default 1)", placement=True, remote="always"),
        Option(
            "gpu_model",
            word,
            "M",
            "a100 matches NVIDIA A100-SXM4-40GB; a10 does not",
            placement=True,
            remote="always",
        ),
        Option(
            "gpu_mem",
            size,
            "SIZE",
            "each GPU has at least this much, such as 24G",
            placement=True,
            remote="always",
        ),
        Option(
            "share",
            switch,
            None,
            "reserve only --gpu-mem of a GPU, which other such jobs may use too",
            placement=True,
            remote="always",
        ),
        Option(
            "gpu_vendor",
            OneOf("nvidia", "amd", "intel", "opencl"),
            "V",
            "nvidia, amd, intel or opencl",
            placement=True,
            remote="always",
        ),
        Option(
            "gpu_mode",
            OneOf(*GPU_MODES),
            "M",
            "compute mode, such as exclusive_process",
            placement=True,
            remote="always",
        ),
        Option(
            "mics",
            whole(0),
            "N",
            "Xeon Phi cards; --gpus then defaults to 0",
            placement=True,
            remote="always",
        ),
        Option("isolate", switch, None, "make other devices impossible to open", remote="always"),
        Option("cpus", whole(1), "N", "CPU cores to reserve", placement=True, remote="always"),
        Option("mem", size, "SIZE", "main memory to reserve, such as 8G", placement=True, remote="always"),
        Option(
            "time",
            positive(parse_duration),
            "TIME",
            "time limit, such as 90m, 2d or 02:00:00",
            placement=True,
            remote="always",
            change="always",
        ),
    ],
    "the program": [
        Option(
            "name",
            text,
            "NAME",
            "the job's name (default: its script's or program's)",
            remote="always",
            change="always",
        ),
        Option(
            "cwd", text, "DIR", "the folder to run in (default: this one); takes parameters", change="never"
        ),
        Option(
            "stdout",
            text,
            "PATH",
            "file for standard output; takes {id}, {name} and parameters",
            remote="always",
            change="never",
        ),
        Option("stderr", text, "PATH", "file for standard error, likewise", remote="always", change="never"),
        Option("env", variable, "K[=V]", "set a variable, or copy yours", many=True, remote="always"),
        Option(
            "env_file", text, "FILE", "read variables from a file of K=V lines", many=True, change="never"
        ),
        Option("clean_env", switch, None, "inherit no other variables", remote="always", change="never"),
        Option(
            "no_directives", switch, None, "ignore a script's #SBATCH lines", remote="always", change="never"
        ),
        Option("snapshot", switch, None, "run the project's files as they are now", change="never"),
        Option(
            "payload",
            text,
            "FILE",
            "give it a private copy as $GPUCE_PAYLOAD, and keep its $GPUCE_REPLY",
            remote="always",
            change="never",
        ),
    ],
    "containers": [
        Option("image", image, "REF", "run in this image; the command is then optional", remote="always"),
        Option(
            "runtime",
            OneOf("podman", "docker", "apptainer"),
            "R",
            "podman, docker or apptainer",
            remote="always",
        ),
        Option(
            "mount",
            mount,
            "SRC[:DST][:ro]",
            "a path that the container sees too",
            many=True,
            remote="if_allowed",
        ),
        Option("entrypoint", text, "PROGRAM", "in place of the image's entry point", remote="always"),
    ],
    "order and endings": [
        Option("priority", whole(-1_000_000), "N", "higher goes first (default 0)", remote="always"),
        Option(
            "after",
            job_ids,
            "ID",
            "start once these have succeeded, or else be cancelled",
            many=True,
            remote="always",
            change="never",
        ),
        Option(
            "after_any",
            job_ids,
            "ID",
            "start once these have ended in any way",
            many=True,
            remote="always",
            change="never",
        ),
        Option(
            "after_each",
            job_ids,
            "SWEEP",
            "as --after, for each job on the one at its place in that sweep",
            many=True,
            remote="always",
            change="never",
        ),
        Option(
            "retries", whole(0, 1000), "N", "new attempts after a failure", remote="always", change="always"
        ),
        Option(
            "resume_on",
            endings,
            "ENDINGS",
            "new attempts after these, such as timeout,preempted",
            remote="always",
            change="always",
        ),
        Option(
            "max_resumes",
            whole(0, 1000),
            "N",
            "at most this many of those (default 20)",
            remote="always",
            change="always",
        ),
        Option(
            "max_running",
            whole(1),
            "N",
            "run at most N jobs of this sweep at once",
            remote="always",
            change="always",
        ),
        Option(
            "grace", parse_duration, "TIME", "time between SIGTERM and SIGKILL (default 10s)", remote="always"
        ),
        Option(
            "signal",
            warning_signal,
            "SIG@TIME",
            "warn before the time limit, such as USR1@2m",
            remote="always",
        ),
        Option(
            "notify",
            secret_word,
            "URL",
            "say so there when the job or sweep has ended",
            many=True,
            remote="always",
            change="always",
        ),
        Option(
            "notify_command",
            text,
            "CMD",
            "run this then, with the outcome as JSON on its input",
            change="always",
        ),
        Option("key", word, "K", "the same key again returns the same jobs", remote="always", change="never"),
    ],
    "where": [
        Option(
            "target",
            targets,
            "TARGET",
            "local (the default, or $GPUCE_TARGET), a batch system or a host; a,b deals jobs among them",
            remote="always",
            change="never",
        ),
        Option("queue", word, "Q", "its queue or partition", remote="always"),
        Option(
            "nodes",
            whole(1),
            "N",
            "resources are per node, and the program starts on the first",
            placement=True,
            remote="always",
        ),
        Option("each_node", switch, None, "start the program on every one of --nodes", remote="always"),
        Option(
            "tasks_per_node",
            whole(1),
            "N",
            "for srun and mpirun; the tasks share the node's --cpus",
            remote="always",
        ),
        Option(
            "pack",
            whole(1, 1000),
            "N",
            "run a sweep inside at most N allocations at once",
            remote="always",
            change="never",
        ),
        Option(
            "pack_time",
            positive(parse_duration),
            "TIME",
            "each allocation's limit (default 4h, or twice --time)",
            remote="always",
        ),
        Option("account", word, "A", "the account or project to charge", remote="if_allowed"),
        Option("qos", word, "Q", "quality of service", remote="if_allowed"),
        Option(
            "constraint",
            word,
            "C",
            "which nodes will do, in the batch system's own terms",
            remote="if_allowed",
        ),
        Option(
            "native",
            word,
            "ARG",
            "one more argument for the batch system, as --native=ARG",
            many=True,
            remote="if_allowed",
        ),
    ],
    # The client turns these into a sandbox, so the daemon never sees them as options.
    "a folder of its own": [
        Option(
            "input",
            text,
            "PATH",
            "copy these files or folders into a sandbox, and run there",
            many=True,
            change="never",
        ),
        Option(
            "output",
            text,
            "PATTERN",
            "keep these files of the sandbox for `gpuce output`",
            many=True,
            change="never",
        ),
    ],
}
OPTIONS: dict[str, Option] = {option.name: option for group in GROUPS.values() for option in group}

# They say what runs, or who is told. Only a job's owner can change them, with a token that may create jobs.
OWNERS_ONLY: frozenset[OptionName] = frozenset(
    {"env", "image", "runtime", "mount", "entrypoint", "native", "notify", "notify_command"}
)

# Other names for an option, as flags and as keys in files.
ALIASES: dict[str, OptionName] = {"on": "target", "partition": "queue"}

Path = str | os.PathLike[str]
Value = str | int | float | bool


class HasId(Protocol):
    """A `Job` of the Python API."""

    @property
    def id(self) -> int: ...


class JobOptions(TypedDict, total=False):
    """The command line's job options. Sizes and durations are text with a unit, such as `24G` and `2h`."""

    gpus: int
    gpu_model: str
    gpu_mem: str
    gpu_vendor: str
    gpu_mode: str
    mics: int
    share: bool
    isolate: bool
    cpus: int
    mem: str
    time: str
    name: str
    cwd: Path
    stdout: Path
    stderr: Path
    env: Mapping[str, Value] | Sequence[str]
    env_file: Path | Sequence[Path]
    clean_env: bool
    no_directives: bool
    snapshot: bool
    payload: Path
    input: Path | Sequence[Path]
    output: str | Sequence[str]
    image: str
    runtime: str
    mount: Path | Sequence[Path]
    entrypoint: str
    priority: int
    after: HasId | int | Sequence[HasId | int]
    after_any: HasId | int | Sequence[HasId | int]
    after_each: str | Sequence[HasId | int]
    retries: int
    resume_on: str | Sequence[str]
    max_resumes: int
    max_running: int
    grace: str
    signal: str
    notify: str | Sequence[str]
    notify_command: str
    key: str
    on: str | Sequence[str]
    queue: str
    nodes: int
    each_node: bool
    tasks_per_node: int
    pack: int
    pack_time: str
    account: str
    qos: str
    constraint: str
    native: str | Sequence[str]
