"""The host's paths that a container needs: its image, its mounts and its devices. Each is checked first."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from glob import glob

from gpuce.model.mounts import parse_mount
from gpuce.shepherd.containers.runtime import Mount, is_path
from gpuce.shepherd.steps import Failure


def image_of(image: str, cwd: str, environ: Mapping[str, str]) -> str:
    if is_path(image) and not os.path.exists(image := _absolute(image, cwd, environ)):
        raise Failure("not_started", f"there is no image {image}; check the path, or `apptainer pull` it")
    return image


def job_mounts(
    written: Sequence[str], cwd: str, environ: Mapping[str, str], folders: Sequence[str] = ()
) -> list[Mount]:
    """The working folder and `folders` at their own paths, and those that the job named. Parents come first."""
    if cwd == "/":
        raise Failure("not_started", "a container cannot be given / as its folder; choose another with --cwd")
    mounts = {folder: Mount(folder, folder) for folder in (cwd, *folders)}
    for source, destination, read_only in map(parse_mount, written):
        if not os.path.exists(source := _absolute(source, cwd, environ)):
            raise Failure("not_started", f"there is no {source} to mount; create it, or correct --mount")
        destination = os.path.normpath(destination or source)
        mounts[destination] = Mount(source, destination, read_only)
    return [mounts[destination] for destination in sorted(mounts)]


def driver_mounts(patterns: Sequence[str], library_folders: Sequence[str]) -> list[Mount]:
    """A grant's mounts. Libraries and programs go where the image will look, and the rest keep their paths."""
    sources = {}
    for path in sorted({path for pattern in patterns for path in glob(pattern) if os.path.exists(path)}):
        folder, name = os.path.split(path)
        if re.fullmatch(r"lib.+\.so[.\d]*", name):
            # Compilers link `-lcuda` by the name with no version, which not every host has.
            names = [name, "libcuda.so"] if name == "libcuda.so.1" else [name]
            sources.update({f"{inside}/{one}": path for inside in library_folders for one in names})
        else:
            sources[f"{'/usr/bin' if name == 'nvidia-smi' else folder}/{name}"] = path
    return [Mount(source, destination, True) for destination, source in sources.items()]


def driver_variables(mounts: Sequence[Mount]) -> dict[str, str]:
    """Triton, and so `torch.compile`, does not ask the loader for libcuda.

    It looks in this variable, then in the loader's cache, which is the image's, and then in LD_LIBRARY_PATH.
    That cannot be added to without replacing the image's own.
    """
    places = (os.path.split(mount.destination) for mount in mounts)
    folders = [folder for folder, name in places if name == "libcuda.so.1"]
    return {"TRITON_LIBCUDA_PATH": folders[-1]} if folders else {}


def check_nodes(nodes: Sequence[str]) -> None:
    for node in nodes:
        if not os.path.exists(node):
            remedy = "run `nvidia-modprobe -u -c0`" if "nvidia" in node else "load its driver"
            raise Failure("not_started", f"the container needs the device {node}, which is missing; {remedy}")


def in_cdi_specs(devices: Sequence[str], folders: Sequence[str]) -> bool:
    """Whether each `kind=name` is described. A node has no YAML parser, and a search for the two will do."""
    specs = []
    for path in (path for folder in folders for path in glob(f"{folder}/*.json") + glob(f"{folder}/*.yaml")):
        try:
            with open(path, errors="replace") as file:
                specs.append(set(re.findall(r"""\b(kind|name)["']?\s*:\s*["']?([\w./:-]+)""", file.read())))
        except OSError:
            continue
    wanted = [set(zip(("kind", "name"), device.split("=", 1))) for device in devices]
    return all(any(one <= spec for spec in specs) for one in wanted)


def _absolute(path: str, cwd: str, environ: Mapping[str, str]) -> str:
    if path.split("/")[0] == "~":
        path = environ.get("HOME", "~") + path[1:]
    return os.path.normpath(os.path.join(cwd, path))
