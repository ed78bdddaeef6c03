"""The files that make up gpuce on a host, taken from wherever this installation has them."""

from __future__ import annotations

import hashlib
import io
import re
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

# The distributions in pure Python that gpuce uses there. What they need in turn goes too.
NEEDED = "cloudpickle", "httpx", "lark", "nvidia-ml-py", "rich", "textual", "tomlkit", "webencodings"
_COMPILED = ".pyc", ".so", ".dylib"
# For a distribution that does not list its files, as Debian's do not.
_MODULES = {"nvidia_ml_py": "pynvml", "markdown_it_py": "markdown_it", "linkify_it_py": "linkify_it"}

# The contents, by their paths in site-packages.
Files = dict[str, bytes]


def own_files() -> Files:
    """All but msgspec, which alone depends on the host."""
    packed = module_files("gpuce")
    for name, distribution in _distributions().items():
        tops = {file.parts[0].removesuffix(".py") for file in distribution.files or ()}
        for module in sorted(filter(str.isidentifier, tops - {"__pycache__"})) or [_MODULES.get(name, name)]:
            packed |= module_files(module)
        # Some ask for their own version.
        about = f"Metadata-Version: 2.1\nName: {distribution.name}\nVersion: {distribution.version}\n"
        packed[f"{name}-{distribution.version}.dist-info/METADATA"] = about.encode()
    return {path: data for path, data in packed.items() if not path.endswith(_COMPILED)}


def module_files(module: str) -> Files:
    """From where it is imported, which also suits an editable installation."""
    if (spec := find_spec(module)) is None:
        return {}
    top = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    paths = [path for path in (top, *top.rglob("*")) if "__pycache__" not in path.parts and path.is_file()]
    return {path.relative_to(top.parent).as_posix(): path.read_bytes() for path in paths}


def fingerprint(packed: Files) -> str:
    digest = hashlib.sha256()
    for path, data in sorted(packed.items()):
        digest.update(f"{path!a} {len(data)}\n".encode() + data)
    return digest.hexdigest()[:16]


def zipped(packed: Files) -> bytes:
    """It holds no times, so the same files give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in sorted(packed.items()):
            archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _distributions() -> dict[str, metadata.Distribution]:
    """Whatever is required on some platform and is installed here, by its name as a wheel spells it."""
    found: dict[str, metadata.Distribution] = {}
    wanted, seen = list(NEEDED), set()
    while wanted:
        if (requirement := wanted.pop()) in seen:
            continue
        seen.add(requirement)
        name, *extras = re.findall(r"[\w.-]+", re.split(r"[]<>=!~;(@]", requirement)[0])
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        found[re.sub(r"[-.]", "_", name.lower())] = distribution
        for further in distribution.requires or ():
            needing = re.findall(r"extra *== *['\"](.*?)['\"]", further)
            if not needing or set(needing) & set(extras):
                wanted.append(further)
    return found
