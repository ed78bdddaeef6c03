"""The batch script, which starts the shepherd on a node."""

from __future__ import annotations

from collections.abc import Sequence


def script(
    directives: Sequence[str], task: str, folder: str | None, python: str, setup: Sequence[str]
) -> str:
    lines = ["#!/bin/bash -l" if setup else "#!/bin/sh", *directives]
    lines.append(f'cd "{folder}" || exit 125' if folder else "")
    launch = f'exec {python} -I -S -X utf8 shepherd.pyz "{task}"'
    if setup:
        lines += ["GPUCE_BEFORE_SETUP=$(env); gpuce_folder=$PWD", "set -e", *setup]
        lines.append('export GPUCE_BEFORE_SETUP; cd "$gpuce_folder"')
    return "\n".join(line for line in [*lines, launch] if line) + "\n"
