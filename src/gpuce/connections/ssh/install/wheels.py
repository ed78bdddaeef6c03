"""msgspec for a host. It is gpuce's only compiled dependency, and is built for one Python and one kind of CPU."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from gpuce.connections import delays
from gpuce.connections.ssh.install.packing import Files, module_files, zipped
from gpuce.connections.ssh.install.there import HostPlatform, release
from gpuce.model.errors import Unreachable

REQUIREMENT = "msgspec>=0.18"
_FETCH_SECONDS = 180


def builds_for(host: HostPlatform, name: str) -> Iterator[Files]:
    """Those to try in turn. Our own may have been built against libraries that the host lacks."""
    if host["suffix"] == sysconfig.get_config_var("EXT_SUFFIX"):
        yield module_files("msgspec")
    # These become parts of file names and of a command.
    words = " ".join((host["python"], host["abi"], host["machine"], host["glibc"]))
    if not re.fullmatch(r"3\.\d\d cp3\d\dt? \w{1,20} (2\.\d\d)?(\.\d+)?", words, re.ASCII):
        raise Unreachable(f"gpuce knows no msgspec for the Python on {name} ({words[:80]!a})")
    wheel = _kept(host) or _fetched(host, name)
    try:
        with zipfile.ZipFile(wheel) as archive:
            packed = {path: archive.read(path) for path in archive.namelist() if path.startswith("msgspec/")}
    except zipfile.BadZipFile:
        raise Unreachable(f"{wheel} is damaged; remove it, and try again") from None
    yield packed


def _folder() -> Path:
    """Fetched wheels are kept here, and users may put their own beside them."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuce/wheels")


def _platforms(host: HostPlatform) -> list[str]:
    """The tags of the wheels that run there, the newest first."""
    if host["glibc"]:
        newest = release(host["glibc"])[1]
        systems = [*(f"manylinux_2_{minor}" for minor in range(newest, 16, -1)), "manylinux2014"]
    else:
        systems = ["musllinux_1_2", "musllinux_1_1"]
    return [f"{system}_{host['machine']}" for system in (*systems, "linux")]


def _kept(host: HostPlatform, folder: Path | None = None) -> Path | None:
    fitting = [
        wheel
        for wheel in (folder or _folder()).glob(f"msgspec-*-{host['abi']}-*.whl")
        if set(wheel.stem.rpartition("-")[2].split(".")) & set(_platforms(host))
    ]
    return max(fitting, key=lambda wheel: release(wheel.name), default=None)


def _fetched(host: HostPlatform, name: str) -> Path:
    """pip and uv go by the user's own settings for their index."""
    _folder().mkdir(parents=True, exist_ok=True)
    complaint = "neither pip nor uv is installed here"
    with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
        for command in _fetchers(host, scratch):
            try:
                with delays.waiting_for(
                    f"msgspec for Python {host['python']} to download", expected_seconds=10
                ):
                    result = subprocess.run(
                        command,
                        stdin=subprocess.DEVNULL,
                        capture_output=True,
                        errors="replace",
                        timeout=_FETCH_SECONDS,
                        start_new_session=True,  # So it cannot prompt.
                    )
                complaint = result.stderr.strip().rpartition("\n")[2].strip() or "no wheel came"
                if result.returncode == 0 and (
                    wheel := _kept(host, Path(scratch)) or _rezipped(host, scratch)
                ):
                    return wheel.rename(_folder() / wheel.name)
            except (OSError, subprocess.TimeoutExpired) as error:
                complaint = getattr(error, "strerror", None) or "the index did not answer"
    system = f"glibc {host['glibc']}" if host["glibc"] else "musl"
    raise Unreachable(
        f"{name} needs msgspec for Python {host['python']} on {host['machine']} with {system}, which could not be "
        f"fetched ({complaint}). Get msgspec-*-{host['abi']}-{'many' if host['glibc'] else 'musl'}linux*_"
        f"{host['machine']}.whl from https://pypi.org/project/msgspec/#files, or build it with `pip wheel msgspec` "
        f"on such a machine. Put it in {_folder()}, and try again"
    )


def _fetchers(host: HostPlatform, folder: str) -> Iterator[list[str]]:
    wanted = ["--python-version", host["python"], "--only-binary", ":all:", "--no-deps", REQUIREMENT]
    pip = (
        [sys.executable, "-Pm", "pip"]
        if find_spec("pip")
        else [shutil.which("pip3") or shutil.which("pip") or ""]
    )
    if pip[0]:
        platforms = [f"--platform={tag}" for tag in _platforms(host)]
        yield [*pip, "download", "--no-input", "--dest", folder, "--abi", host["abi"], *platforms, *wanted]
    if (uv := shutil.which("uv")) and not host["abi"].endswith("t"):
        # It knows only some versions of glibc by name.
        glibc = "manylinux_2_28" if release(host["glibc"]) >= [2, 28] else "manylinux_2_17"
        platform = f"{host['machine']}-{glibc if host['glibc'] else 'unknown-linux-musl'}"
        where = ["--python", sys.executable, "--target", folder, "--python-platform", platform]
        yield [uv, "pip", "install", *where, *wanted]


def _rezipped(host: HostPlatform, folder: str) -> Path | None:
    """uv can only install a wheel, and not keep it."""
    for about in Path(folder).glob("msgspec-*.dist-info"):
        paths = filter(Path.is_file, Path(folder, "msgspec").rglob("*"))
        tags = f"{host['abi'].rstrip('t')}-{host['abi']}-{_platforms(host)[0]}"
        wheel = Path(folder, f"{about.stem}-{tags}.whl")
        wheel.write_bytes(zipped({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}))
        return wheel
    return None
