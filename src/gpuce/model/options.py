"""The job options: one table for the command line, job files, default settings and the Python API.

Each option is also a field of `JobSpec`.
"""

from __future__ import annotations

from collections.abc import Callable

from gpuce.model.mounts import parse_mount
from gpuce.model.units import parse_duration, parse_size

GPU_MODES = ("default", "exclusive_process", "exclusive_thread", "prohibited")


class Option:
    """`metavar` is None for a switch. `many` options may be repeated, and are lists in a file."""

    def __init__(
        self, name: str, parse: Callable[[object], object], metavar: str | None, help: str, many: bool = False
    ) -> None:
        self.name, self.parse, self.metavar, self.help, self.many = name, parse, metavar, help, many


def flag(name: str) -> str:
    return "--on" if name == "target" else "--" + name.replace("_", "-")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r} is not text; put it in quotes")
    if "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return value


def word(value: object) -> str:
    """Text that may reach a scheduler's command line, where a control character could split it."""
    stripped = text(value).strip()
    if not stripped or not stripped.isprintable() or len(stripped) > 4096:
        raise ValueError(f"{stripped[:60]!r} is empty, too long or holds a control character")
    return stripped


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is neither true nor false")
    return value


def whole(least: int, most: int = 1_000_000) -> Callable[[object], int]:
    def parse(value: object) -> int:
        try:
            number = int(str(value))
        except ValueError:
            raise ValueError(f"{value!r} is not a whole number") from None
        if not least <= number <= most:
            raise ValueError(f"{number} is not between {least} and {most}")
        return number

    return parse


def one_of(*allowed: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := text(value).strip().lower().replace("-", "_")) not in allowed:
            raise ValueError(f"{value!r} is not one of {', '.join(allowed)}")
        return choice

    return parse


def positive(parse: Callable[[object], float]) -> Callable[[object], float]:
    def parse_positive(value: object) -> float:
        if not (amount := parse(value)):
            raise ValueError(f"{value!r} is zero; leave it out for no limit")
        return amount

    return parse_positive


def variable(value: object) -> tuple[str, str | None]:
    """`K=V`, or `K` to copy the submitter's value."""
    name, equals, content = text(value).partition("=")
    if not name or name.split() != [name]:
        raise ValueError(f"{name!r} is not a variable's name; write NAME=VALUE")
    return name, content if equals else None


def warning_signal(value: object) -> tuple[str, float]:
    import signal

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


size = positive(parse_size)

GROUPS = {
    "resources": [
        Option("gpus", whole(0), "N", "whole GPUs on one node (default 1)"),
        Option("gpu_model", word, "M", "a100 matches NVIDIA A100-SXM4-40GB; a10 does not"),
        Option("gpu_mem", size, "SIZE", "each GPU has at least this much, such as 24G"),
        Option("share", switch, None, "reserve only --gpu-mem of a GPU, which other such jobs may use too"),
        Option("gpu_vendor", one_of("nvidia", "amd", "intel", "opencl"), "V", "nvidia, amd, intel or opencl"),
        Option("gpu_mode", one_of(*GPU_MODES), "M", "compute mode, such as exclusive_process"),
        Option("mics", whole(0), "N", "Xeon Phi cards; --gpus then defaults to 0"),
        Option("isolate", switch, None, "make other devices impossible to open"),
        Option("cpus", whole(1), "N", "CPU cores to reserve"),
        Option("mem", size, "SIZE", "main memory to reserve, such as 8G"),
        Option("time", positive(parse_duration), "TIME", "time limit, such as 90m, 2d or 02:00:00"),
    ],
    "the program": [
        Option("name", text, "NAME", "the job's name (default: the program's)"),
        Option("cwd", text, "DIR", "the folder to run in (default: this one)"),
        Option("stdout", text, "PATH", "file for standard output; takes {id}, {name} and parameters"),
        Option("stderr", text, "PATH", "file for standard error, likewise"),
        Option("env", variable, "K[=V]", "set a variable, or copy yours", many=True),
        Option("env_file", text, "FILE", "read variables from a file of K=V lines", many=True),
        Option("clean_env", switch, None, "inherit no other variables"),
    ],
    "containers": [
        Option("image", image, "REF", "run in this image; the command is then optional"),
        Option("runtime", one_of("podman", "docker", "apptainer"), "R", "podman, docker or apptainer"),
        Option("mount", mount, "SRC[:DST][:ro]", "a path that the container sees too", many=True),
        Option("entrypoint", text, "PROGRAM", "in place of the image's entry point"),
    ],
    "order and endings": [
        Option("priority", whole(-1_000_000), "N", "higher goes first (default 0)"),
        Option("after", job_ids, "ID", "start once these have succeeded, or else be cancelled", many=True),
        Option("after_any", job_ids, "ID", "start once these have ended in any way", many=True),
        Option("retries", whole(0, 1000), "N", "new attempts after a failure"),
        Option("max_running", whole(1), "N", "run at most N jobs of this sweep at once"),
        Option("grace", parse_duration, "TIME", "time between SIGTERM and SIGKILL (default 10s)"),
        Option("signal", warning_signal, "SIG@TIME", "warn before the time limit, such as USR1@2m"),
        Option("key", word, "K", "the same key again returns the same jobs"),
    ],
    "where": [
        Option("target", word, "TARGET", "local (the default, or $GPUCE_TARGET) or a batch system"),
        Option("queue", word, "Q", "its queue or partition"),
        Option("nodes", whole(1), "N", "resources are per node, and the program starts on the first"),
        Option("account", word, "A", "the account or project to charge"),
        Option("qos", word, "Q", "quality of service"),
        Option("constraint", word, "C", "which nodes will do, in the batch system's own terms"),
        Option("native", word, "ARG", "one more argument for the batch system, as --native=ARG", many=True),
    ],
}
OPTIONS = {option.name: option for group in GROUPS.values() for option in group}

# Other names for an option, as flags and as keys in files.
ALIASES = {"on": "target", "partition": "queue"}
