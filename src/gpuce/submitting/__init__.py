"""The submitter's side of a submission, for every front end: its context, and the files that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuce.api.options import Options
from gpuce.api.requests import GridIdentity, GridJob, JobRequest, SandboxRequest, SweepParams, SweepTable
from gpuce.connections.delays import waiting_for
from gpuce.model.errors import Refused
from gpuce.submitting.scripts import ScriptUse, script_of
from gpuce.system import context
from gpuce.system.localtext import for_daemon
from gpuce.system.portability import is_linux
from gpuce.workspace.checkout import commit_around


def submission(
    environ: Mapping[str, str],
    *,
    command: list[str],
    options: Options,
    params: SweepParams | None = None,
    table: SweepTable | str | None = None,
    lines: list[str] | None = None,
    sandbox: SandboxRequest | None = None,
    identity: GridIdentity | None = None,
    spelling: dict[str, str] | None = None,
    warnings: list[str] | None = None,
    foreground: bool = False,
    script: ScriptUse | None = None,
) -> JobRequest:
    """A job as the daemon takes it, with this process's context and the files that the options name.

    Without `script`, the program is not searched for directives.
    """
    options = dict(options)
    file_variables = []
    if paths := options.pop("env_file", None):
        from gpuce.textfile import read_env_files

        file_variables = read_env_files([os.path.expanduser(path) for path in paths])
    for name, value in options.items():
        if name in ("cwd", "stdout", "stderr") and isinstance(value, str):
            options[name] = os.path.expanduser(value)
    inputs, outputs = options.pop("input", []), options.pop("output", [])
    with waiting_for("the file system of the current folder"):
        cwd = _working_folder(environ)
        folder = os.path.join(cwd, str(options.get("cwd", "")))
        commit = (commit_around(folder) if "cwd" in options else None) or commit_around(cwd)
    if isinstance(payload := options.get("payload"), str):
        options["payload"] = os.path.join(cwd, os.path.expanduser(payload))
    if inputs or outputs or (sandbox and sandbox["inputs"]):
        sandbox = _with_files(sandbox or {"inputs": [], "outputs": []}, inputs, outputs, folder)
    request: JobRequest = {
        "command": command,
        "options": options,
        "params": params or {},
        "table": None if table is None else _table_from(table),
        "lines": lines,
        "file_variables": file_variables,
        "sandbox": sandbox,
        "script": None,
        "batch": None,
        "unseen": False,
        "identity": identity or {"subject": None, "vo": None},
        "spelling": spelling or {},
        "warnings": warnings or [],
        "cwd": cwd,
        "commit": commit,
        "context": {**(context.capture() if is_linux() else {}), "environ": context.outside_job(environ)},
        "default_target": environ.get("GPUCE_TARGET"),
        "foreground": foreground,
        "mounts": os.readlink("/proc/self/ns/mnt") if foreground and is_linux() else None,
        "nonce": os.urandom(16).hex(),
    }
    if script and command:
        with waiting_for(f"the file system of {command[0]}"):
            request["script"] = script_of(request, script)
    return for_daemon(request)


def read_jdl(path: str, typed: Options) -> GridJob:
    """The parts of a submission that a JDL file gives. `typed` has the options that will override it."""
    from glob import glob

    from gpuce.formats.jdl import parse_jdl
    from gpuce.textfile import read_text

    folder = os.path.expanduser(typed.get("cwd", "."))

    def find(pattern: str) -> list[str]:
        """One that matches nothing stays, to be refused as missing."""
        if os.path.lexists(os.path.join(folder, pattern)):
            return [pattern]
        pattern = os.path.expanduser(os.path.expandvars(pattern))
        return sorted(glob(pattern, root_dir=folder)) or [pattern]

    parts = parse_jdl(read_text(path), path, find)
    # What was typed is neither called by an attribute's name nor evaluated by a shell.
    parts["spelling"] = {name: word for name, word in parts["spelling"].items() if name not in typed}
    variables = {variable.partition("=")[0] for variable in typed.get("env", ())}
    parts["sandbox"]["evaluated"] = [name for name in parts["sandbox"]["evaluated"] if name not in variables]
    return parts


def _table_from(given: SweepTable | str) -> SweepTable:
    """Text is the name of a file."""
    from gpuce.formats.table import MAX_TABLE_BYTES, as_table, parse_table
    from gpuce.textfile import read_text

    if not isinstance(given, str):
        return as_table(given)
    text = read_text(os.path.expanduser(given), MAX_TABLE_BYTES)
    return parse_table(text, "standard input" if given == "-" else given)


def _with_files(sandbox: SandboxRequest, inputs: list[str], outputs: list[str], cwd: str) -> SandboxRequest:
    from gpuce.inputfiles import typed_inputs, with_folders_listed
    from gpuce.model.sandbox import inner_path

    named = with_folders_listed([*sandbox["inputs"], *typed_inputs(inputs, cwd)], cwd)
    try:
        patterns = [*sandbox["outputs"], *((inner_path(one), None) for one in outputs)]
    except ValueError as error:
        raise Refused(f"--output: {error}") from None
    return {**sandbox, "inputs": named, "outputs": patterns}


def _working_folder(environ: Mapping[str, str]) -> str:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        raise Refused("the current folder no longer exists; change to one that does") from None
    # The shell's name for it keeps symbolic links, which may be all that another node has in common with us.
    named = environ.get("PWD", "")
    return (
        named if named.startswith("/") and os.path.realpath(named) == folder and ".." not in named else folder
    )
