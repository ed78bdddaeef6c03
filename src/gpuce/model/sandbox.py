"""What a grid job has beyond a command: a folder of its own, and files that come and go."""

from __future__ import annotations

import re
from posixpath import join, normpath

from msgspec import Struct, structs

from gpuce.model.parsers import text

_MAX_DEPTH = 64


class Sandbox(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Each file's path in the job's folder, and its source: a path that is copied at submission, or a URI.
    inputs: tuple[tuple[str, str], ...] = ()
    # Each pattern in the job's folder, and the path or URI that it is sent to, if any. A folder's ends in `/`.
    outputs: tuple[tuple[str, str | None], ...] = ()
    # Whether an output that has no destination keeps its path, or only its name as in JDL. A new job's does,
    # unless it says otherwise.
    keep_paths: bool | None = None
    # The inputs that are made executable.
    programs: tuple[str, ...] = ()
    # The input that is the job's X.509 proxy.
    proxy: str | None = None
    stdin: str | None = None
    prologue: tuple[str, ...] = ()
    epilogue: tuple[str, ...] = ()
    # The named variables whose values a shell evaluates on the node, in order.
    evaluated: tuple[str, ...] = ()
    # A redirect could lead a transfer to a host that the site does not allow.
    no_redirects: bool = False
    # If it holds a project that another queue has packed, the folder of that in which the program runs. All that
    # the job writes is then an output.
    project: str | None = None

    def seen_from(self, folder: str) -> Sandbox:
        """With every local input's full path."""
        inputs = [(name, place if scheme_of(place) else join(folder, place)) for name, place in self.inputs]
        return structs.replace(self, inputs=tuple(inputs))


def scheme_of(place: str) -> str | None:
    """None for a path."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*):/", place)
    return match[1].lower() if match else None


def is_plain_path(path: str) -> bool:
    """Whether it names something below a folder, with no detours."""
    parts = path.split("/")
    return "\0" not in path and len(parts) <= _MAX_DEPTH and not {"", ".", ".."}.intersection(parts)


def inner_path(value: object) -> str:
    """A path that stays within the job's folder."""
    path = normpath(text(value).strip())
    if path.split("/")[0] in ("", ".", ".."):
        raise ValueError(f"{value!r} is not a file in the job's folder; give a name, or a path below it")
    return path
