"""The shepherd as a zipapp, which travels with the job so that nodes need nothing but Python."""

from __future__ import annotations

import hashlib
import importlib.util
import marshal
import os
import threading
import zipfile
from functools import cache
from pathlib import Path

from gpuce.home import Home

_PACKAGE = Path(__file__).parents[2]
_TRAVELLING = "shepherd", "devices", "workspace", "system", "model"
_MAIN = """\
import os, sys
sys.path[0] = os.path.abspath(sys.path[0])
from gpuce.shepherd.batch import main
main()
"""
# A bytecode file that is used without a look at its source.
_UNCHECKED_HASH = (1).to_bytes(4, "little")


def bundle(home: Home, folder: str | None = None) -> str:
    """Named by its content, so that jobs which wait through an upgrade keep the shepherd they were given.

    It is kept in `folder`, or else in the state folder.
    """
    sources, digest = _sources()
    path = f"{folder or home.root}/shepherds/{digest}.pyz"
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = f"{path}.{home.instance}.{threading.get_native_id()}"
        with open(draft, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, source in sources.items():
                    archive.writestr(name, source)
                    # A node with our version of Python is spared compiling. Any other ignores this.
                    archive.writestr(name + "c", _bytecode(source, name))
            os.fchmod(file.fileno(), 0o644)
            os.fsync(file.fileno())
        os.rename(draft, path)
    return path


@cache
def _sources() -> tuple[dict[str, bytes], str]:
    paths = [
        _PACKAGE / "__init__.py",
        *(path for part in _TRAVELLING for path in sorted((_PACKAGE / part).rglob("*.py"))),
    ]
    sources = {str(path.relative_to(_PACKAGE.parent)): path.read_bytes() for path in paths}
    binding = importlib.util.find_spec("pynvml")
    assert binding is not None and binding.origin is not None
    sources |= {"pynvml.py": Path(binding.origin).read_bytes(), "__main__.py": _MAIN.encode()}
    return sources, hashlib.sha256(importlib.util.MAGIC_NUMBER + b"".join(sources.values())).hexdigest()[:16]


def _bytecode(source: bytes, name: str) -> bytes:
    code = compile(source, name, "exec", dont_inherit=True)
    return (
        importlib.util.MAGIC_NUMBER
        + _UNCHECKED_HASH
        + importlib.util.source_hash(source)
        + marshal.dumps(code)
    )
