"""A whole request in its submitter's terms, for `show`, `show --toml` and a dry run."""

from __future__ import annotations

import shlex
from typing import Any

from gpuce.api.options import OPTIONS
from gpuce.formats.optiontext import as_flags, as_typed
from gpuce.home import Home
from gpuce.model.job import JobSpec, StoredJob, Submission
from gpuce.model.sandbox import Sandbox, scheme_of
from gpuce.targets.orders import command_of, folder_of, log_paths

_UNSET = JobSpec()
_MOST_FILES_NAMED = 20


def options_of(submission: Submission) -> dict[str, Any]:
    """Those that are set, as a job file has them. Of variables and notifications' URLs, it has only the names."""
    spec = submission.spec
    values: dict[str, Any] = {
        name: value
        for name in OPTIONS
        if (value := getattr(spec, name, None)) != getattr(_UNSET, name, None) or name in ("gpus", "cwd")
    }
    values |= {"env": submission.variable_names, **submission.waits_for}
    options = {name: as_typed(name, values[name]) for name in OPTIONS if values.get(name, ()) != ()}
    options.pop("target", None)
    if spec.sandbox is not None:
        options |= _files(spec.sandbox, submission.owner.remote)
    if submission.owner.remote:
        # The service gives every job these.
        options = {name: value for name, value in options.items() if name not in ("cwd", "clean_env")}
    return {"on": spec.target, **options}


def _files(sandbox: Sandbox, is_remote: bool) -> dict[str, list[str]]:
    """A folder stands for its files. Of an upload, only the names are known."""
    inputs: dict[str, None] = {}
    for name, source in sandbox.inputs:
        top, slash, below = name.partition("/")
        if is_remote and not scheme_of(source):
            inputs[top] = None
        else:
            inputs[source.removesuffix(slash + below)] = None
    files = {"input": list(inputs), "output": [pattern for pattern, _ in sandbox.outputs]}
    return {name: paths for name, paths in files.items() if paths}


def request_comments(job: StoredJob, home: Home) -> list[str]:
    """Lines for a dry run, of its first job."""
    options, sandbox = options_of(job.submission), job.spec.sandbox
    for name in "cwd", "stdout", "stderr":
        options.pop(name, None)
    if more := len(options.get("input", ())[_MOST_FILES_NAMED:]):
        options["input"] = [*options["input"][:_MOST_FILES_NAMED], f"and {more:,} more"]
    stdout, stderr = log_paths(job, home)
    facts = {
        "name": job.name,
        "command": shlex.join(command_of(job)),
        "folder": folder_of(job, home),
        "stdin": sandbox and sandbox.stdin,
        "stdout": stdout,
        "stderr": stderr,
        "prologue": sandbox and shlex.join(sandbox.prologue),
        "epilogue": sandbox and shlex.join(sandbox.epilogue),
        "sent to": sandbox and ", ".join(f"{name} to {place}" for name, place in sandbox.outputs if place),
        "options": as_flags(options),
    }
    heading = ["# the first job:"] if job.submission.count > 1 else []
    return heading + [f"# {title + ':':9} {_on_one_line(text)}" for title, text in facts.items() if text]


def _on_one_line(text: str) -> str:
    """It must stay a comment."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
