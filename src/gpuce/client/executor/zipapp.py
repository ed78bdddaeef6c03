"""The program at the end of a payload, and the command that starts it. A node needs nothing but Python."""

from __future__ import annotations

import importlib.util
import io
import marshal
import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import cloudpickle

from gpuce.client.executor import runner
from gpuce.model.payloads import PYTHON

_VERSION = "{}.{}".format(*sys.version_info)
COMMAND = (
    "sh",
    "-c",
    f'for p in "${PYTHON}" python3 python "$0"; do command -v "$p" >/dev/null && exec "$p" "$GPUCE_PAYLOAD" "$@"; '
    'done; echo "there is no $0 on the PATH" >&2; exit 127',
    f"python{_VERSION}",
)
# Any Python can run this. Bytecode, which a pickled function holds too, suits only one minor version.
_MAIN = f"""\
import gc, os, sys
version = "%d.%d" % sys.version_info[:2]
if version != "{_VERSION}":
    if len(sys.argv) == 2 and sys.executable != os.environ.get("{PYTHON}"):
        try:
            os.execvp("python{_VERSION}", ["python{_VERSION}"] + sys.argv + ["again"])
        except OSError:
            pass
    sys.exit("the call needs Python {_VERSION}, as its caller has, but %s on %s is Python %s; put python{_VERSION} "
             "on the job's PATH, or name it in the variable {PYTHON}" % (sys.executable, os.uname()[1], version))
# The collector need not search what is loaded now, neither meanwhile nor at the exit.
gc.disable()
import {runner.NAME}
gc.freeze()
gc.enable()
{runner.NAME}.main(int(sys.argv[1]))
"""
# Beyond this, the caller's modules are a project, and do not go with every call.
_MOST_SOURCE_BYTES = 4 << 20

# Its name in the archive, its path, its size and its time.
_Source = tuple[str, str, int, int]


def zipapp(search_path: list[str]) -> bytes:
    """With the modules that have been imported from beside the script, for a job that does not see them."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    beside = {os.getcwd(), os.path.dirname(os.path.realpath(script)) if script else None}
    sources = [one for folder in search_path if folder in beside for one in _imported_from(folder)]
    return _archive(tuple(sources) if sum(one[2] for one in sources) <= _MOST_SOURCE_BYTES else ())


def _imported_from(folder: str) -> Iterator[_Source]:
    """It goes by names, since looking into a lazy module would load it."""
    with suppress(OSError):
        there = {name.removesuffix(".py") for name in os.listdir(folder)} - {"__main__", "cloudpickle"}
        for module in [name for name in list(sys.modules) if name.partition(".")[0] in there]:
            for name in (module.replace(".", "/") + ending for ending in ("/__init__.py", ".py")):
                if os.path.isfile(path := f"{folder}/{name}"):
                    status = os.stat(path)
                    yield name, path, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=1)
def _archive(sources: tuple[_Source, ...]) -> bytes:
    members = dict(_own_members())
    for name, path, _, _ in sources:
        with suppress(OSError), open(path, "rb") as file:
            members.setdefault(name, file.read())
        while name := os.path.dirname(name):
            members[f"{name}/"] = b""  # A package need have no `__init__.py`.
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(members.items()):
            # With no times, so that the same call is the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def _own_members() -> dict[str, bytes]:
    return {
        "__main__.py": _MAIN.encode(),
        f"{runner.NAME}.pyc": _bytecode(runner),
        "cloudpickle/__init__.pyc": _bytecode(cloudpickle),
        "cloudpickle/cloudpickle.pyc": _bytecode(cloudpickle.cloudpickle),
    }


def _bytecode(module: Any) -> bytes:
    """Compiling these would cost a job more than all else. With no source beside it, its header is not looked at."""
    code = compile(module.__loader__.get_source(module.__name__), module.__file__, "exec", dont_inherit=True)
    return importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code, 2)
