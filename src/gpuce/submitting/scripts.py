"""The submitter's side of a batch script: finding it in the command, and reading it. The daemon makes sense of it."""

from __future__ import annotations

import os
from typing import Literal

from gpuce.api.requests import JobRequest, ScriptFile
from gpuce.model.errors import Refused

# The command's first word is a script to `copy`, or else a program, which for `one_job` must not be an array.
ScriptUse = Literal["copy", "program", "one_job"]

# One more than the daemon takes.
_MOST_COPIED = (4 << 20) + 1
# Directives are at the top.
_MOST_SEARCHED = 256 << 10
_MARKS = b"#SBATCH", b"#SLURM", b"#PBS", b"#BSUB", b"\n#$"
_INTERPRETERS = "sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "python", "perl", "Rscript", "julia"
# These too run a file that is among their first arguments.
_LAUNCHERS = "env", "nice", "nohup", "time", "timeout", "stdbuf", "srun"
_MOST_ARGUMENTS_SEARCHED = 8
_SUFFIXES = ".sbatch", ".slurm", ".sh"
FOR_SBATCH = "SBATCH_", "SLURM_CLUSTERS"


def is_script(word: str) -> bool:
    """Whether a word that stands before any `--` is meant as a script, rather than as the start of a command."""
    if word.lower().endswith(_SUFFIXES):
        return True
    head = _head(word).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    return head.startswith(b"#!") or b"#SBATCH" in head


def script_of(request: JobRequest, use: ScriptUse) -> ScriptFile | None:
    """None if the command has nothing that looks like a directive."""
    name, *arguments = request["command"]
    role: Literal["copy", "program", "argument"] = "program"
    if use == "copy":
        role, data = "copy", _whole(name)
    elif os.path.basename(name).rstrip("0123456789.") in _INTERPRETERS + _LAUNCHERS:
        role, (name, data) = "argument", _first_file(arguments, request)
    else:
        data = _head(_place_of(name, request, on_path=True))
    if role != "copy" and not any(mark in data for mark in _MARKS):
        return None
    environ = request["context"]["environ"]
    return {
        "name": name,
        "text": os.fsdecode(data),
        "role": role,
        "variables": {key: value for key, value in environ.items() if key.startswith(FOR_SBATCH)},
        "one_job": use == "one_job",
    }


def _first_file(arguments: list[str], request: JobRequest) -> tuple[str, bytes]:
    """With its head. What comes before it may be options, their values and further programs."""
    words = (word for word in arguments[:_MOST_ARGUMENTS_SEARCHED] if not word.startswith("-"))
    heads = ((word, _head(_place_of(word, request, on_path=False))) for word in words)
    return next(((word, head) for word, head in heads if head), ("", b""))


def _place_of(name: str, request: JobRequest, on_path: bool) -> str:
    """The file here that the job will find under this name. It is empty if there is none."""
    options, sandbox = request["options"], request["sandbox"]
    folder = os.path.join(request["cwd"], str(options.get("cwd", "")))
    searched = on_path and "/" not in name
    if "image" in options and (searched or os.path.isabs(name)):
        return ""
    if searched:
        places = (os.path.join(folder, one, name) for one in os.get_exec_path(request["context"]["environ"]))
        return "" if sandbox else next(filter(os.path.isfile, places), "")
    if sandbox and not os.path.isabs(name):
        name = dict(sandbox["inputs"]).get(os.path.normpath(name), "")
    return os.path.join(folder, name)


def _head(path: str) -> bytes:
    """Nothing for what is not a plain file, or is a compiled program."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return b"" if file.peek().startswith(b"\x7fELF") else file.read(_MOST_SEARCHED)
    except OSError:
        pass  # The job may yet be able to, and the daemon says so if it cannot.
    return b""


def _whole(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_COPIED)
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
