"""The documents that pass between a daemon and a shepherd, as types only: they are plain JSON.

A shepherd of one release may report to the daemon of the next, so keys are only ever added.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Union, final

from gpuce.model.device import Counters, DeviceJson, GrantJson

# The input, a gzipped tar file, that holds a sandbox's `project`.
PACKED_PROJECT = ".gpuce-project.tgz"


class SandboxJson(TypedDict, total=False):
    """A `Sandbox`, less its default values."""

    inputs: Sequence[tuple[str, str]]
    outputs: Sequence[tuple[str, str | None]]
    keep_paths: bool
    programs: Sequence[str]
    proxy: str
    stdin: str
    prologue: Sequence[str]
    epilogue: Sequence[str]
    evaluated: Sequence[str]
    no_redirects: bool
    project: str


class SpecJson(TypedDict, total=False):
    """A `JobSpec`, less its default values. An option that no shepherd or target reads here need not be listed."""

    command: Sequence[str]
    target: str
    cwd: str
    name: str
    stdout: str
    stderr: str
    clean_env: bool
    gpus: int
    gpu_model: str
    gpu_vendor: str
    gpu_mem: int
    share: bool
    gpu_mode: str
    mics: int
    cpus: int
    mem: int
    time: float
    nodes: int
    each_node: bool
    tasks_per_node: int
    isolate: bool
    image: str
    runtime: str
    mount: Sequence[str]
    entrypoint: str
    sandbox: SandboxJson
    queue: str
    account: str
    qos: str
    constraint: str
    native: Sequence[str]
    priority: int
    retries: int
    resume_on: Sequence[str]
    max_running: int
    grace: float
    signal: tuple[str, float]
    foreground: bool


# The sections of the settings that apply on a node, less what is unset. `settings.sections` describes them.


class IdleSection(TypedDict, total=False):
    max_memory: int
    max_system_memory: int
    max_display_memory: int
    max_utilization: float
    max_display_utilization: float
    max_temperature: float
    utilization_lag: float
    ignore_processes: Sequence[str]


class DevicesSection(TypedDict, total=False):
    by_uuid: bool
    ignore_ecc: bool
    timeout: float
    start_timeout: float
    prefer: Sequence[int | str]
    opencl_cpus: bool
    mode_helper: Sequence[str]


class ContainersSection(TypedDict):
    podman: Sequence[str]
    docker: Sequence[str]
    apptainer: Sequence[str]
    run_options: dict[str, Sequence[str]]
    cdi_folders: Sequence[str]


class TransferSection(TypedDict):
    command: Sequence[str]
    timeout: float
    retries: int


class MeterSection(TypedDict, total=False):
    interval: float
    warn_idle: float
    stop_idle: float
    stop_over_share: bool


class NodeSettings(TypedDict):
    idle: IdleSection
    devices: DevicesSection
    containers: ContainersSection
    transfer: TransferSection
    meter: MeterSection


class AssignmentJson(TypedDict):
    """A scheduler's `Assignment`."""

    variable: str | None
    file_variable: str | None
    required: bool
    share_variable: str | None
    node_variable: str | None


class OuterVariables(TypedDict):
    """The variables that describe a job or node in which the submitter runs, and so must not travel."""

    prefixes: list[str]
    # Those that have such a prefix, but are the site's settings.
    kept: list[str]
    devices: list[str]
    names: list[str]


class _AllocationFields(TypedDict):
    target: str
    assignment: AssignmentJson
    outer: OuterVariables
    # The folder in which the shepherd leaves word that the job has started or ended, if the node sees it.
    inbox: str | None
    # How many seconds it may wait for its devices to be idle.
    device_wait: float


class SchedulersWarning(TypedDict):
    """A warning signal that the scheduler sends by itself."""

    signal: int
    # The most seconds before the scheduler's time limit at which it may come.
    before: float
    # It goes straight to the job's tasks, and the shepherd does not get it.
    unseen: bool


class NodeLauncherJson(TypedDict):
    """A scheduler's `NodeLauncher`."""

    command: str
    reads: list[str]
    count_variable: str
    task_variable: str
    address_variable: str | None
    node_variables: list[str]
    rank_variables: list[str]


class BatchAllocation(_AllocationFields, total=False):
    # The `Scheduler`'s attributes of these names.
    limit_command: str | None
    task_stopper: tuple[str, str] | None
    starts_bare: bool
    # A variable that may give the time at which the scheduler will end the job, in seconds since 1970.
    end_variable: str
    warning: SchedulersWarning
    # Only for `--each-node`.
    node_launcher: NodeLauncherJson


class CgroupLimits(TypedDict):
    # Its weight when CPUs are short.
    cpus: int
    memory: int | None


class ScriptOrder(TypedDict):
    """What a job that is a batch script needs on its node."""

    # What runs the copy in its context. It is empty if the command needs no such copy.
    interpreter: list[str]
    # It starts from the variables of a login.
    login: bool
    # Those of Slurm's variables that gpuce sets. There are none unless it has directives.
    variables: dict[str, str]
    # Slurm has read its directives, and sets the other variables.
    on_slurm: bool
    # It gets all the GPUs that the scheduler gave it on this node, since `gpus` is only an estimate.
    all_gpus: bool


class WorkspaceOrder(TypedDict):
    """A `Workspace`."""

    project: str
    folder: str


class PackOrder(TypedDict):
    """What makes an order an allocation's, whose shepherd then runs the orders that it finds in `folder`."""

    folder: str
    serial: int


class Order(TypedDict, total=False):
    """All that a shepherd needs to run one attempt."""

    job: int
    name: str
    attempt: int
    # The id and the attempt's number that the program sees, if another queue has handed the job over.
    known_as: tuple[int, int]
    token: str
    # The attempt's own files are this path with a suffix; see `shepherd.files`.
    files: str
    context: str
    spec: SpecJson
    params: dict[str, str]
    command: list[str]
    # The shell line that `command` runs, if it is from `--commands`.
    line: str
    script: ScriptOrder
    # For `--snapshot`. `cwd` is then in its copy.
    workspace: WorkspaceOrder
    # The copy of its `--payload`.
    payload: str
    cwd: str
    # None leaves the shepherd's own stream to the program.
    stdout: str | None
    stderr: str | None
    # The logs hold an earlier attempt's output, or are shared with other jobs.
    append: bool
    # The logs that other jobs of its sweep may write to, and that the first to start must empty.
    shared_logs: list[str]
    grace: float
    # The `Device`s that were claimed for it, each one's last `Reading`, and their `Grant`.
    devices: list[DeviceJson]
    readings: list[Counters]
    grant: GrantJson
    # The system daemon has put the shepherd in a cgroup with these limits.
    cgroup: CgroupLimits
    # It could not keep the other devices from the job, so the shepherd is to do as for `--isolate` if it can.
    isolate: bool
    # The settings that apply on the node, by section.
    settings: NodeSettings
    # On a batch system, in place of the devices: how to learn on the node which ones are the job's.
    allocation: BatchAllocation
    pack: PackOrder
    # Only in what the first node's shepherd orders for each other node: that node's number, from 1.
    node_rank: int


class DeviceUse(TypedDict, total=False):
    """One device that an attempt held. A reading that is absent or None is unknown."""

    index: int | None
    uuid: str | None
    model: str | None
    vendor: str | None
    kind: str
    # Only with `--each-node`, whose receipt has every node's devices. Any other has the first node's.
    node: str | None
    # The part of a shared card that the job reserved, from 0 to 1. Absent for a whole device.
    share: float
    # For how long its utilisation is known. The mean is over that time.
    measured_seconds: float
    mean_utilization: float | None
    peak_utilization: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    # For how long it had been idle at the last reading.
    idle_seconds: float | None
    # The mean utilisation in per cent, for each `series_seconds` from the start.
    series: list[int | None]
    series_seconds: float
    # Why a reading is unknown, by its key.
    unknown: dict[str, str]


class Receipt(TypedDict, total=False):
    """What an attempt did and used. One without `ended_at` is progress, saved along the way."""

    node: str | None
    started_at: float | None
    ended_at: float | None
    # How long the devices were held, by a clock that does not jump.
    seconds: float | None
    exit_code: int | None
    signal: int | None
    # Why it ended, unless the program simply did. It becomes the job's `reason_code`.
    cause: str | None
    message: str | None
    # With `--each-node`, the node whose program's exit code or signal this is.
    failed_on: str | None
    devices: list[DeviceUse]
    # Its `$GPUCE_PORT`.
    port: int
    # How many CPUs it could use, if its target says.
    cpus: int | None
    cpu_seconds: float | None
    host_memory_bytes: int | None
    # What the program wrote to `$GPUCE_RESULT`.
    result: dict[str, Any]
    # It was sent its warning signal, and it made `$GPUCE_DONE`. `queue.reruns` says what follows from these.
    warned: bool
    done: bool
    # Only in the progress: all is over but for bringing a snapshot's files back, and the rest is final.
    delivering: bool
    # Only from a host: the folder there in which it runs, and whether it has the terminal of `run` and so no logs.
    folder: str
    terminal: bool
    warnings: list[str]


# What a daemon tells a local shepherd. The key `do` tells them apart.


class RunMessage(TypedDict):
    """The claims on the order's devices come with it, as descriptors."""

    do: Literal["run"]
    order: Order


class ControlMessage(TypedDict):
    """`stored` answers an `EndedMessage` that asks for it, and `leave` ends an idle shepherd."""

    do: Literal["cancel", "suspend", "resume", "stored", "leave"]


class LimitMessage(TypedDict):
    """The job's time limit, which may have been changed."""

    do: Literal["limit"]
    seconds: float | None


class GuardMessage(TypedDict):
    """Whether there is work for which the shepherd should start another daemon if this one dies."""

    do: Literal["guard"]
    on: bool


class BecomeMessage(TypedDict):
    """The system daemon's shepherds start as root, and each is then given to one user for good."""

    do: Literal["become"]
    uid: int
    gid: int
    groups: Sequence[int]
    environ: dict[str, str]


ToShepherd = Union[BecomeMessage, RunMessage, ControlMessage, LimitMessage, GuardMessage]

# What a local shepherd tells its daemon. Each has a first key of its own, as in `"ended" in message`.


@final
class AttachMessage(TypedDict):
    """The first words to a daemon that did not start this shepherd: its job and attempt, if it has any."""

    attach: int | None
    token: str | None


class _EndedFields(TypedDict):
    # The attempt's token.
    ended: str
    receipt: Receipt


@final
class EndedMessage(_EndedFields, total=False):
    # The receipt could not be written, so the shepherd keeps it until it hears `stored`.
    confirm: bool


@final
class DeclinedMessage(TypedDict):
    """The program was certainly not started."""

    # The attempt's token.
    declined: str
    # The system's error, or None if the attempt had been taken already.
    why: str | None


@final
class IdleMessage(TypedDict):
    """Answers `stored` and `become`."""

    idle: bool


@final
class PortMessage(TypedDict):
    """The `$GPUCE_PORT` of the attempt with this token."""

    port: int
    token: str


FromShepherd = Union[AttachMessage, EndedMessage, DeclinedMessage, IdleMessage, PortMessage]
