"""Starting a batch script: from the copy that was made at its submission, or with the variables of a login."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from gpuce.shepherd import files
from gpuce.shepherd.steps import Failure, Step

VARIABLE = "GPUCE_SCRIPT"
# Its `$0` is the number of words in the interpreter's command, after which the file's name goes.
# An image may have no /tmp, or a read-only one.
_FROM_VARIABLE = f"""\
file=$(mktemp 2>/dev/null || mktemp -p /dev/shm) && printf %b "${VARIABLE}" >"$file" || exit 126
unset {VARIABLE}
first=$1 second=$2
shift "$0"
[ "$0" = 1 ] && exec "$first" "$file" "$@"
exec "$first" "$second" "$file" "$@"
"""
# The profiles are read as a login reads them, but what the job was given, such as its GPU mask, is then put back.
# Its `$0` is the job's folder, and `$1` names the variable that is left to the profiles, if any.
_AFTER_LOGIN = """\
_gpuce_given=$(unset $1 PWD OLDPWD SHLVL; export -p) _gpuce_command=("${@:2}")
set --
[ -r /etc/profile ] && . /etc/profile
for _gpuce_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    [ -r "$_gpuce_file" ] && { . "$_gpuce_file"; break; }
done
eval "$_gpuce_given" 2>/dev/null
cd -- "$0" && exec "${_gpuce_command[@]}"
"""


def as_variable(text: str) -> str:
    """In ASCII for `printf %b`, and with no braces, which would be taken for a sweep's parameters."""
    return re.sub(rb"[^\n -\[\]-z|}~]", lambda match: b"\\0%03o" % match[0][0], os.fsencode(text)).decode()


def from_variable(interpreter: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """The command for a script that is in `VARIABLE`. It needs no shepherd."""
    return ["sh", "-c", _FROM_VARIABLE, str(len(interpreter)), *interpreter, *arguments]


class ScriptStart(Step):
    _copy: str | None = None

    def begin(self) -> None:
        attempt, script = self.attempt, self.attempt.order["script"]
        if script["interpreter"]:
            self._copy = attempt.order["files"] + files.SCRIPT
            try:
                with open(os.open(self._copy, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as copy:
                    copy.write(os.fsencode(attempt.context["script"]))
            except OSError as error:
                raise Failure(
                    "not_started", f"cannot write its script to {self._copy}: {error.strerror}"
                ) from None
            # Naming the interpreter works where the state folder allows no programs, too.
            attempt.command = [*script["interpreter"], self._copy, *attempt.command[1:]]
        if script["login"]:
            left = "" if "PATH" in attempt.context.get("named", {}) else "PATH"
            login = "/bin/bash", "--login", "--noprofile", "-c", _AFTER_LOGIN
            attempt.command = [*login, attempt.cwd, left, *attempt.command]

    def end(self) -> None:
        if self._copy:
            with suppress(OSError):
                os.unlink(self._copy)
