"""A sandbox and a payload at submission: whether transfers can be made, and copies of local files. These block."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from gpuce.model.errors import GpuceError, Refused, TooLarge
from gpuce.model.job import JobSpec
from gpuce.model.payloads import MOST_BYTES, PAST_THE_LIMIT, PAYLOAD
from gpuce.model.sandbox import is_plain_path, scheme_of
from gpuce.model.units import format_size
from gpuce.settings.sections import TransferSettings
from gpuce.shepherd.transfers import WEB_SCHEMES
from gpuce.system import disk, owners
from gpuce.system.inputs import check_input


def check(spec: JobSpec, settings: TransferSettings) -> None:
    assert spec.sandbox is not None
    for name, place in (*spec.sandbox.inputs, *spec.sandbox.outputs):
        if (scheme := scheme_of(place or "")) not in (None, *WEB_SCHEMES) and not settings.command:
            raise Refused(
                f"{name}: gpuce does not speak {scheme} itself; use file, http or https, "
                'or name a program in the settings, as in [transfer] command = ["gfal-copy"]'
            )
    folders = _folders_of(name for name, _ in spec.sandbox.inputs if is_plain_path(name))
    for name, source in spec.sandbox.inputs:
        if not is_plain_path(name) or "\0" in source:
            raise Refused(f"the input {source} does not end in a file's name")
        if name in folders:
            raise Refused(f"{name} is the name of both an input file and an input folder; rename one")
        if name in (spec.stdout, spec.stderr):
            raise Refused(f"{name} is both an input and where the job's output goes; rename one")
    for path in local_inputs(spec).values():
        check_input(path, owners.open_to_read)


def local_inputs(spec: JobSpec) -> dict[str, str]:
    """The path for each name."""
    inputs = spec.sandbox.inputs if spec.sandbox else ()
    return {name: source for name, source in inputs if not scheme_of(source)}


def copy(paths: dict[str, str], folder: str, most_bytes: float, mode: int | None = None) -> None:
    """Returns once the copies are on the disk. Without a `mode`, each has its file's."""
    with suppress(OSError):  # Copying it says what is wrong.
        _check_size(sum(map(os.path.getsize, paths.values())), most_bytes)
    size = 0
    for name, path in paths.items():
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            with (
                open(path, "rb", opener=owners.open_to_read) as source,
                open(f"{folder}/{name}", "wb") as copied,
            ):
                # It may have grown, or have been swapped for a device.
                while piece := source.read(1 << 20):
                    _check_size(size := size + len(piece), most_bytes)
                    copied.write(piece)
                copied.flush()
                os.fchmod(copied.fileno(), mode or os.fstat(source.fileno()).st_mode & 0o777)
                os.fsync(copied.fileno())
        except OSError as error:
            raise GpuceError(f"cannot copy the input file {path} to {folder}: {error.strerror}") from None
    for inner in (*_folders_of(paths), ""):
        disk.sync_folder(f"{folder}/{inner}")


def copy_payload(spec: JobSpec, folder: str, most_bytes: float) -> None:
    assert spec.payload is not None
    check_input(path := os.path.join(spec.cwd, spec.payload), owners.open_to_read)
    with suppress(OSError):
        if os.path.getsize(path) > MOST_BYTES:
            raise TooLarge(f"the payload {PAST_THE_LIMIT}")
    copy({PAYLOAD: path}, folder, min(most_bytes, MOST_BYTES), mode=0o600)


def _check_size(size: int, most: float) -> None:
    if size > most:
        raise TooLarge(
            f"the input files are past the site's limit of {format_size(int(most))}; "
            "leave large ones where they are, and give the program their paths"
        )


def _folders_of(names: Iterable[str]) -> set[str]:
    return {name[:place] for name in names for place, character in enumerate(name) if character == "/"}
