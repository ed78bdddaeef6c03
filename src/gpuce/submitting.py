"""The submitter's side of a submission, for every front end: its context, and the files that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from gpuce.model.errors import Refused
from gpuce.system import context
from gpuce.system.localtext import for_daemon


def submission(environ: Mapping[str, str], **parts: Any) -> dict[str, Any]:
    """What the daemon's `submit` takes. `parts` has `command` and canonical `options`, and may have more."""
    options = dict(parts["options"])
    if paths := options.pop("env_file", None):
        from gpuce.textfile import read_env_files

        parts["file_variables"] = read_env_files([os.path.expanduser(path) for path in paths])
    for name in "cwd", "stdout", "stderr":
        if isinstance(options.get(name), str):
            options[name] = os.path.expanduser(options[name])
    inputs, outputs = options.pop("input", []), options.pop("output", [])
    cwd = _working_folder(environ)
    if inputs or outputs or parts.get("sandbox", {}).get("inputs"):
        folder = os.path.join(cwd, str(options.get("cwd", "")))
        parts["sandbox"] = _with_files(parts.get("sandbox", {}), inputs, outputs, folder)
    sent = {
        **parts,
        "options": options,
        "cwd": cwd,
        "context": {**context.capture(), "environ": context.outside_job(environ)},
        "default_target": environ.get("GPUCE_TARGET"),
        # The key, unless the user gave one: it makes repeating the call safe.
        "nonce": os.urandom(16).hex(),
    }
    return for_daemon(sent)


def read_jdl(path: str, typed: dict[str, Any]) -> dict[str, Any]:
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


def _with_files(sandbox: dict[str, Any], inputs: list[str], outputs: list[str], cwd: str) -> dict[str, Any]:
    from gpuce.inputfiles import typed_inputs, with_folders_listed
    from gpuce.model.sandbox import inner_path

    named = with_folders_listed([*sandbox.get("inputs", ()), *typed_inputs(inputs, cwd)], cwd)
    try:
        patterns = [*sandbox.get("outputs", ()), *([inner_path(one), None] for one in outputs)]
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
