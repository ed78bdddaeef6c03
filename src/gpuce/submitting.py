"""The submitter's side of a submission, for every front end: its context, and the files that it names.

The quick commands load this module, so it imports little.
"""

from __future__ import annotations

import os
import sys

from gpuce.model.errors import Refused
from gpuce.shepherd import context

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


def submission(environ: Mapping[str, str], **parts: Any) -> dict[str, Any]:
    """What the daemon's `submit` takes. `parts` has `command` and canonical `options`, and may have more."""
    options = dict(parts["options"])
    if paths := options.pop("env_file", None):
        from gpuce.textfile import read_env_files

        options["env"] = read_env_files([os.path.expanduser(path) for path in paths]) + options.get("env", [])
    for name in "cwd", "stdout", "stderr":
        if isinstance(options.get(name), str):
            options[name] = os.path.expanduser(options[name])
    sent = {
        **parts,
        "options": options,
        "cwd": _working_folder(environ),
        "context": {**context.capture(), "environ": context.outside_job(environ)},
        "default_target": environ.get("GPUCE_TARGET"),
        # The key, unless the user gave one: it makes repeating the call safe.
        "nonce": os.urandom(16).hex(),
    }
    return sent if sys.getfilesystemencoding() == "utf-8" else _as_utf8(sent)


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


def _as_utf8(value: Any) -> Any:
    """The daemon takes text for UTF-8 with escapes, whatever our locale makes of the same bytes."""
    if isinstance(value, dict):
        return {_as_utf8(key): _as_utf8(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_utf8(item) for item in value]
    try:
        return os.fsencode(value).decode("utf-8", "surrogateescape") if isinstance(value, str) else value
    except UnicodeEncodeError:
        return value
