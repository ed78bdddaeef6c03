"""What a container runtime's module provides, and the table of them."""

from __future__ import annotations

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

from gpuce.model.attempt import CgroupLimits, ContainersSection, SpecJson
from gpuce.model.loading import load
from gpuce.shepherd.steps import Failure

# A job that names none gets the first that is installed and can run its image.
RUNTIMES = ("podman", "docker", "apptainer")
# The folder of `$GPUCE_RESULT` and `$GPUCE_DONE`, in the container and beneath its scratch folder.
ANSWERS = "/gpuce-answers"
_ASK_SECONDS = 60


class Mount(NamedTuple):
    source: str
    destination: str
    read_only: bool = False


class ContainerPlan(NamedTuple):
    """A container, in no runtime's terms."""

    name: str
    image: str
    entrypoint: str | None
    command: list[str]
    cwd: str
    variables: dict[str, str]
    mounts: list[Mount]
    # Its devices: either their files, or their names in the Container Device Interface.
    nodes: tuple[str, ...]
    cdi: tuple[str, ...]
    # A private folder, which is removed with the container.
    scratch: str
    # Whether there is input for it, and whether all its streams are a terminal.
    input: bool = False
    terminal: bool = False
    # Those of the shepherd's cgroup, which a container that runs outside it must be given anew.
    limits: CgroupLimits | None = None


class Runtime(ABC):
    name: ClassVar[Literal["podman", "docker", "apptainer"]]
    # Where a driver's libraries go, so that any image's programs find them.
    library_folders: ClassVar[tuple[str, ...]]
    # The exit status with which it reports a failure of its own.
    failure_status: ClassVar[int]
    # Whether it leaves services of its own running, which are not the job's.
    leaves_services: ClassVar[bool] = False

    def __init__(self, settings: ContainersSection, environ: Mapping[str, str]) -> None:
        self.program: list[str] = list(settings[self.name]) or [self.name]
        self.run_options: list[str] = list(settings["run_options"].get(self.name, ()))
        self.environ = dict(environ)

    def installed(self) -> str | None:
        """Its program's path."""
        folders = [""] if "/" in self.program[0] else os.get_exec_path(self.environ)
        paths = (os.path.join(folder, self.program[0]) for folder in folders)
        return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)

    def ask(self, *arguments: str) -> tuple[bool, str]:
        """Whether a short command succeeded, and its output or else its complaint."""
        try:
            result = subprocess.run(
                [*self.program, *arguments],
                env=self.environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_ASK_SECONDS,
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return False, str(error)
        return not result.returncode, (result.stderr if result.returncode else result.stdout).strip()

    @abstractmethod
    def runs(self, image: str) -> bool:
        """Whether it knows this kind of image."""

    def takes_cdi(self) -> bool:
        return False

    def shell_to_keep(self, plan: ContainerPlan) -> list[str] | None:
        """The shell for a keeper, where the container needs one and can have one."""
        return None

    @abstractmethod
    def command(self, plan: ContainerPlan) -> tuple[list[str], dict[str, str]]:
        """The command that runs the container to its end, and that command's environment."""

    @abstractmethod
    def beside(
        self, plan: ContainerPlan, words: list[str], variables: Mapping[str, str], terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        """The same for a visitor's command, with the container's files and devices, and these further variables."""

    @abstractmethod
    def explain(self, plan: ContainerPlan) -> str | None:
        """After its `failure_status`: why the container could not start, if that can be seen."""

    def ran_out_of_memory(self, plan: ContainerPlan, since: float) -> bool:
        """Whether a process was killed at the container's own limit."""
        return False

    def remove(self, name: str, image: str) -> str | None:
        """Removes the container if it exists. Returns why it could not, if so."""
        return None


def load_runtime(name: str, settings: ContainersSection, environ: Mapping[str, str]) -> Runtime:
    runtime: type[Runtime] = load(f"{__package__}.{name}:{name.capitalize()}")
    return runtime(settings, environ)


def choose_runtime(spec: SpecJson, settings: ContainersSection, environ: Mapping[str, str]) -> Runtime:
    able = []
    for name in [spec["runtime"]] if "runtime" in spec else RUNTIMES:
        if (runtime := load_runtime(name, settings, environ)).runs(spec["image"]):
            if runtime.installed():
                return runtime
            able.append(runtime.program[0])
    if not able:
        raise Failure("not_started", f"{name} cannot run the image {spec['image']}; use --runtime apptainer")
    raise Failure(
        "not_started",
        f"cannot find {' or '.join(able)} on {os.uname().nodename}; install it, put it on your PATH, "
        "or give its command under [containers] in the settings",
    )


def is_path(image: str) -> bool:
    return image.startswith(("/", "./", "../", "~/")) or (image.endswith(".sif") and "://" not in image)


def mount_options(mounts: list[Mount]) -> list[str]:
    """All three runtimes read this option as a line of CSV."""
    options = []
    for source, destination, read_only in mounts:
        fields = ["type=bind", f"source={source}", f"destination={destination}", *["readonly"] * read_only]
        options += ["--mount", ",".join('"' + field.replace('"', '""') + '"' for field in fields)]
    return options
