"""The installer's half on the host. Its text is sent there, so it uses only the standard library.

In ~/.local/share/gpuce, which installers of every release share:

bin/gpuce                   a link to the launcher of the present version. Replacing it is the upgrade
versions/NAME/              a virtual environment, named by what is in it, and whole once it has that name
versions/NAME/record.json   what it is
versions/NAME/nodes/NODE    touched by the launcher, since other nodes that share the home may be using it
"""

import fcntl
import hashlib
import io
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

ROOT = ".local/share/gpuce"
# What has been touched more lately than this may be about to be used.
_SETTLED_SECONDS = 3600
_LAUNCHER = """\
#!/bin/sh
{libraries}gpuce_folder=$(readlink -f "$0")
gpuce_folder=${{gpuce_folder%/bin/gpuce}}
true 2>/dev/null >"$gpuce_folder/nodes/$(uname -n)"
exec "$gpuce_folder/bin/python" -I -m gpuce "$@"
"""


class HostPlatform(TypedDict):
    """What decides which msgspec it needs."""

    # Such as 3.13, cp313t, .cpython-313t-x86_64-linux-gnu.so and x86_64.
    python: str
    abi: str
    suffix: str
    machine: str
    # Such as 2.36. It is empty for musl.
    glibc: str


class InstalledRecord(TypedDict):
    version: str
    # Neither is known if the user has put a launcher of their own there.
    build: str | None
    python: str | None


class HostFacts(TypedDict):
    python: str
    # The LD_LIBRARY_PATH without which it does not start.
    libraries: str
    platform: HostPlatform
    # None unless it works.
    present: InstalledRecord | None


class InstallOrder(TypedDict):
    version: str
    build: str
    rebuild: bool
    # Of the zip that follows on standard input.
    size: int


class Placed(TypedDict):
    # The one that is there now.
    version: str
    # The processes of the one that was there before.
    outdated: list[int]
    fault: str | None
    wrong_msgspec: bool


class UnfitCopy(Exception):
    pass


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]


def reply(marker: str, answer: object) -> None:
    print(f"\n{marker} {json.dumps(answer)}")


def probe() -> HostFacts:
    with suppress(OSError), _locked():
        _tidy()
    library, glibc = platform.libc_ver()
    return {
        "python": _python(),
        "libraries": sys.argv[1],
        "platform": {
            "python": sysconfig.get_python_version(),
            "abi": "cp{}{}{}".format(*sys.version_info[:2], "t" * ("t" in sys.abiflags)),
            "suffix": sysconfig.get_config_var("EXT_SUFFIX"),
            "machine": platform.machine(),
            "glibc": glibc if library == "glibc" else "",
        },
        "present": _record(_launcher()),
    }


def place(order: InstallOrder, libraries: str) -> Placed:
    placed: Placed = {"version": order["version"], "outdated": [], "fault": None, "wrong_msgspec": False}
    if len(archive := sys.stdin.buffer.read(order["size"])) < order["size"]:
        sys.exit("the link was cut")
    record: InstalledRecord = {"version": order["version"], "build": order["build"], "python": _python()}
    digest = hashlib.sha256(archive + json.dumps([record, libraries]).encode()).hexdigest()
    folder = _versions() / f"{order['version']}-{digest[:12]}"
    os.umask(os.umask(0) | 0o022)
    try:
        # Private, since Python adds bytecode to it later, under whatever umask the user has.
        _versions().mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=_versions()) as scratch:
            _build(draft := Path(scratch, "new"), archive, record, libraries)
            with _locked():
                present = _record(_launcher())
                if present and not _supersedes(order, present):
                    placed["version"] = present["version"]
                    return placed
                if _record(folder / "bin/gpuce") is None:
                    with suppress(FileNotFoundError):
                        folder.rename(Path(scratch, "damaged"))
                    draft.rename(folder)
                if present and (before := _launcher().resolve().parents[1]) != folder.resolve():
                    placed["outdated"] = _processes_of(before)
                _launcher().parent.mkdir(exist_ok=True)
                (link := Path(scratch, "link")).symlink_to(f"../versions/{folder.name}/bin/gpuce")
                link.rename(_launcher())
    except OSError as error:
        placed["fault"] = f"cannot write in {_versions().parent}: {error.strerror}"
    except UnfitCopy as error:
        placed["fault"] = f"it does not start with {_python()}: {error}"
        placed["wrong_msgspec"] = "msgspec" in str(error)
    return placed


def _supersedes(order: InstallOrder, present: InstalledRecord) -> bool:
    new, old = release(order["version"]), release(present["version"])
    return new > old or (new == old and order["rebuild"])


def _build(draft: Path, archive: bytes, record: InstalledRecord, libraries: str) -> None:
    """The `venv` module is not used, since distributions leave it out."""
    packages = (
        draft / f"lib/python{sysconfig.get_python_version()}{'t' * ('t' in sys.abiflags)}/site-packages"
    )
    zipfile.ZipFile(io.BytesIO(archive)).extractall(packages)
    for name in "bin", "nodes":
        (draft / name).mkdir()
    (draft / "bin/python").symlink_to(_python())
    settings = f"home = {os.path.dirname(_python())}\ninclude-system-site-packages = false\n"
    (draft / "pyvenv.cfg").write_bytes(os.fsencode(settings))
    (draft / "record.json").write_text(json.dumps(record))
    exports = f"export LD_LIBRARY_PATH={shlex.quote(libraries)}\n" if libraries else ""
    launcher = _LAUNCHER.format(libraries=exports)
    (draft / "bin/gpuce").write_bytes(os.fsencode(launcher))
    (draft / "bin/gpuce").chmod(0o755)
    trial = _call(draft / "bin/python", "-Ic", "import msgspec, gpuce.daemon.lifetime")
    if trial.returncode:
        raise UnfitCopy(trial.stderr.strip().rpartition("\n")[2] or f"status {trial.returncode}")


def _record(launcher: Path) -> InstalledRecord | None:
    """None unless it runs. Its Python may have been removed, for example."""
    try:
        version = re.search(r"^gpuce (\d[\w.+]*)$", _call(launcher, "--version").stdout, re.MULTILINE)
    except OSError:
        return None
    if version is None:
        return None
    with suppress(OSError, ValueError):
        record: InstalledRecord = json.loads((launcher.resolve().parents[1] / "record.json").read_text())
        return record
    return {"version": version[1], "build": None, "python": None}


def _tidy() -> None:
    present = _launcher().resolve().parents[1]
    for folder in _versions().resolve().iterdir():
        with suppress(OSError):
            if folder.name.startswith(".draft-"):
                if _has_settled(folder):
                    shutil.rmtree(folder)
            elif folder != present and (folder / "lib").exists() and not _is_in_use(folder):
                # The rest is a few bytes, and a batch job that is queued or running may need that link to Python.
                (folder / "bin/gpuce").unlink(missing_ok=True)
                shutil.rmtree(folder / "lib")


def _is_in_use(folder: Path) -> bool:
    """Each node can only answer for itself."""
    note = folder / "nodes" / os.uname().nodename
    if _processes_of(folder):
        return True
    if note.exists() and _has_settled(note):
        note.unlink()
    return any(note.parent.iterdir())


def _processes_of(folder: Path) -> list[int]:
    found, python = [], os.fsencode(f"/versions/{folder.name}/bin/python\0")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if process.stat().st_uid == os.getuid() and python in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found


@contextmanager
def _locked() -> Iterator[None]:
    """Without locks, as on some clusters, an older release may win a race. The newer one then installs again."""
    with open(_versions().parent / "lock", "a") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _call(*words: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")


def _has_settled(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _SETTLED_SECONDS


def _python() -> str:
    """Not a virtual environment's link, since projects' environments come and go."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _versions() -> Path:
    """Like the agent's command, it is relative to where a login begins."""
    return Path.cwd() / ROOT / "versions"


def _launcher() -> Path:
    return Path.cwd() / ROOT / "bin/gpuce"
