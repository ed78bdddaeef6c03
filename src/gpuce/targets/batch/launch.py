"""The batch script, which starts the shepherd on a node, and what it means when that fails."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from gpuce.shepherd import exits

# How a failure's reason says what went wrong. `doctor --probe` sorts failures by these.
NO_PYTHON = "no Python 3.9 or later"
STATE_FOLDER = "the state folder"

_USUAL_PYTHON = "python3"
# In the batch's folder. It has parts of the submitter's environment, which a script would show to the scheduler.
_MORE_PYTHONS = "pythons"
# The modules are those that need libraries of their own. A Python of any age can say why it will not do.
_CHECK = (
    'import sys; sys.version_info < (3, 9) and sys.exit("it is %d.%d" % sys.version_info[:2]); '
    "import ctypes, zlib"
)
# Starts the shepherd if the interpreter will do, and otherwise notes the last line of its complaint.
_TRY = """\
gpuce_try() {{
    gpuce_said=$("$@" -E -S -c '{check}' 2>&1) && exec "$@" -I -S -X utf8 shepherd.pyz "$gpuce_task"
    gpuce_said="$*: $(printf '%s\\n' "$gpuce_said" | tail -n 1 | sed 's/.*: \\(.*not found\\)/\\1/' | cut -c -200)"
    case $gpuce_tried in *"$gpuce_said"*) ;; *) gpuce_tried="$gpuce_tried; $gpuce_said" ;; esac
}}"""
_NEWER = (
    "for minor in 20 19 18 17 16 15 14 13 12 11 10 9; do "
    "command -v python3.$minor >/dev/null && gpuce_try python3.$minor; done"
)
_SETUP_FAILED = 'printf "a line of the setting setup failed, with status %s\\n" $? >&2; exit 1'


def script(
    directives: Sequence[str], task: str, folder: str | None, python: str, setup: Sequence[str]
) -> str:
    lines = ["#!/bin/bash -l" if setup else "#!/bin/sh", *directives]
    lines.append(f'cd "{folder}" || exit {exits.UNSEEN}' if folder else "")
    lines += [f"[ -r shepherd.pyz ] || exit {exits.UNSEEN}", f'gpuce_task="{task}" gpuce_tried=']
    if setup:
        lines += [
            "GPUCE_BEFORE_LOGIN=$(tr '\\0' '\\n' </proc/$$/environ); GPUCE_BEFORE_SETUP=$(env); gpuce_folder=$PWD",
            f"set -e; trap '{_SETUP_FAILED}' EXIT",
            *setup,
            'export GPUCE_BEFORE_LOGIN GPUCE_BEFORE_SETUP; cd "$gpuce_folder"; set +eu; trap - EXIT',
        ]
    lines += [_TRY.format(check=_CHECK), f"gpuce_try {python}"]
    others = f"{_NEWER}\n[ -r {_MORE_PYTHONS} ] && . ./{_MORE_PYTHONS}"
    if python != _USUAL_PYTHON:
        # One that was named and is not there is a mistake, which another must not hide.
        others = f"if command -v {python} >/dev/null; then\n{others}\nfi"
    lines += [
        others,
        f'printf "%s has {NO_PYTHON} (%s)\\n" "$(uname -n)" "${{gpuce_tried#; }}" >&2',
        f"[ -w . ] && exit {exits.NO_PYTHON} || exit {exits.UNWRITABLE_AND_NO_PYTHON}",
    ]
    return "\n".join(filter(None, lines)) + "\n"


def provide_pythons(folder: str, python: str, submitters: Mapping[str, str], own: Mapping[str, str]) -> None:
    """Writes what the script tries next: with the submitter's libraries, the submitter's Python, and gpuce's own.

    `own` is the environment in which gpuce's own interpreter runs.
    """
    places = (
        place for environ in (submitters, own) for place in environ.get("LD_LIBRARY_PATH", "").split(":")
    )
    lines = []
    if libraries := ":".join(dict.fromkeys(place for place in places if place.startswith("/"))):
        lines += [
            'export GPUCE_NODE_LIBRARIES="$LD_LIBRARY_PATH"',
            f'export LD_LIBRARY_PATH={shlex.quote(libraries)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"',
            f"gpuce_try {python}",
        ]
    if path := submitters.get("PATH"):
        find = f"PATH={shlex.quote(path)}; command -v {_USUAL_PYTHON}"
        lines.append(f'gpuce_python=$({find}) && gpuce_try "$gpuce_python"')
    # A virtual environment may be on a disk that the node lacks, and its base on one that it has.
    for program in dict.fromkeys([sys.executable, os.path.realpath(sys.executable)]):
        lines.append(f"[ -x {shlex.quote(program)} ] && gpuce_try {shlex.quote(program)}")
    with open(os.open(f"{folder}/{_MORE_PYTHONS}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(os.fsencode("\n".join(lines) + "\n"))
