"""The JSON that the daemon answers with. Later releases only add keys. None is unknown, and times are ISO 8601."""

from typing import Any, Literal, NotRequired, TypedDict

StateName = Literal["waiting", "held", "running", "suspended", "succeeded", "failed", "cancelled", "lost"]


class Resources(TypedDict):
    """What a job asks for on each node. Sizes are in bytes, and the time is in seconds."""

    gpus: int
    gpu_model: str | None
    gpu_vendor: str | None
    gpu_mem: int | None
    share: bool
    gpu_mode: str | None
    mics: int
    cpus: int | None
    mem: int | None
    time: float | None
    nodes: int


class AssignedGpu(TypedDict):
    index: int | None
    uuid: str | None
    model: str | None
    # Only with `--each-node`.
    node: NotRequired[str | None]


class DeviceUsageView(TypedDict):
    """What a job's latest attempt did with one device."""

    seconds: float
    index: int | None
    uuid: str | None
    share: float | None
    measured_seconds: float | None
    mean_utilization: float | None
    peak_utilization: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    idle_seconds: float | None
    # The utilisation in per cent, for each `series_seconds` from the start.
    series: list[int | None] | None
    series_seconds: float | None
    # Why a reading is unknown, by its key.
    unknown: dict[str, str]


class UsageView(TypedDict):
    """The totals are over all of a job's attempts. The devices, idle time and hints are the latest attempt's."""

    gpu_seconds: float | None
    mean_utilization: float | None
    peak_memory_bytes: int | None
    energy_joules: float | None
    cpu_seconds: float | None
    peak_utilization: float | None
    host_memory_bytes: int | None
    idle_seconds: float | None
    devices: list[DeviceUsageView]
    hints: list[str]
    unknown: dict[str, str]


class GitState(TypedDict):
    """The checkout that a job was submitted from. `dirty` is null unless the project was copied."""

    commit: str
    dirty: bool | None


class JobFields(TypedDict):
    name: str
    user: str
    target: str
    # The host whose queue has it, if that is not the one that was asked.
    host: str | None
    native_id: str | None
    state: StateName
    reason: str | None
    reason_code: str | None
    stale: bool
    exit_code: int | None
    signal: int | None
    warnings: list[str]
    command: list[str]
    image: str | None
    cwd: str | None
    stdout_path: str | None
    stderr_path: str | None
    sweep: int | None
    params: dict[str, str]
    priority: int
    attempts: int
    node: str | None
    # Its `$GPUCE_PORT` there, from a moment after its start.
    port: int | None
    queue: str | None
    vo: str | None
    request: Resources
    gpus: list[AssignedGpu]
    submitted_at: str
    started_at: str | None
    ended_at: str | None
    usage: UsageView
    # The JSON object that its latest attempt wrote to `$GPUCE_RESULT`.
    result: dict[str, Any] | None
    git: GitState | None
    # The copy of the project in which it runs, with `--snapshot`.
    snapshot: str | None
    # The last lines of a failed or lost job's latest attempt. A listing reads no logs, and has null.
    log_tail: str | None


class JobView(JobFields):
    """A job, as `gpuce ls --json` prints it. Of another user's job, the private parts are empty or null."""

    id: int


class PlannedJob(JobFields):
    """A job of a dry run."""

    id: None
    options: dict[str, Any]


# A job's doors: that of `attach` and `forward`, and that of its own terminal.
Door = Literal["visits", "terminal"]


class Entrance(TypedDict):
    """How its owner gets into a running job."""

    # The door's; see `system.door`.
    name: str
    # What joins its standard input and output to the door, in `environ`. It is empty for a job on this machine.
    command: list[str]
    environ: dict[str, str]


class EventView(TypedDict):
    at: str
    event: str


class AttemptView(TypedDict):
    number: int
    state: StateName
    reason: str | None
    reason_code: str | None
    started_at: str | None
    ended_at: str | None
    node: str | None
    gpus: list[AssignedGpu]
    # Where its output begins in each log.
    stdout_offset: int | None
    stderr_offset: int | None


class JobHistory(JobView):
    """A job with its events, as `gpuce show --json` prints it."""

    events: list[EventView]
    # Its last hundred.
    attempt_history: list[AttemptView]
    # Those that are set now, as a job file has them. `env` has only names, and `notify` only how each URL starts.
    options: dict[str, Any]
    # Whether it runs in a folder of its own, and so may have output files.
    sandbox: bool
    # The folder on its host in which its latest attempt ran, if it has one and has started.
    folder_on_host: str | None


class Advice(TypedDict):
    """What a job lacked. `options` are for `retry`, which would take them. With no `command`, a retry is no help."""

    cause: Literal["gpu_memory", "memory", "time"]
    text: str
    options: dict[str, Any]
    command: str | None


class JobExplanation(JobHistory):
    """A job with the `details` of what is in its way, as `gpuce why --json` prints it."""

    details: list[str]
    advice: Advice | None


class JobTail(TypedDict):
    id: int
    log_tail: str | None


class ParameterValues(TypedDict):
    """A group's jobs have these `values` and `more` others.

    Of all the jobs, `among` have them and those of the parameters before it. It is null if there were too many.
    """

    name: str
    values: list[str]
    more: int
    among: int | None


class WaitingGroup(TypedDict):
    """Jobs that wait for the same reason. `ids` has ranges, and the rest is of the one `job`."""

    count: int
    ids: list[str]
    job: int
    state: StateName
    reason: str | None
    reason_code: str | None
    details: list[str]


class FailureGroup(WaitingGroup):
    """Jobs that ended alike, without success. `cause` is the line of the log that tells why."""

    cause: str | None
    log_tail: str | None
    params: list[ParameterValues]
    advice: Advice | None


class JobsExplanation(TypedDict):
    """As `gpuce why sweep:12 --json` prints it. `ungrouped` counts, by state, the jobs that were too many."""

    counts: dict[str, int]
    failures: list[FailureGroup]
    waits: list[WaitingGroup]
    ungrouped: dict[str, int]


class JobFileText(TypedDict):
    text: str


class LatestJob(TypedDict):
    id: int | None


class JobPage(TypedDict):
    """`next` is the `after` of the next page, or null on the last."""

    jobs: list[JobView]
    next: int | None


class RecentJobs(TypedDict):
    """`others` counts the jobs that are not shown, by state."""

    jobs: list[JobView]
    others: dict[str, int]


class Accepted(TypedDict):
    """The new jobs are `id` to `id + count - 1`."""

    id: int
    count: int
    sweep: bool
    target: str
    warnings: list[str]


class Preview(TypedDict):
    """`text` is what the target would be handed."""

    text: str
    jobs: list[PlannedJob]
    warnings: list[str]


class Changed(TypedDict):
    """`changed` has ranges of ids. `problems` is about the jobs that were named and could not be acted on."""

    changed: list[str]
    count: int
    problems: list[str]
    warnings: list[str]


def unchanged(*problems: str) -> Changed:
    return {"changed": [], "count": 0, "problems": list(problems), "warnings": []}


class WaitResult(TypedDict):
    """`counts` is by state. Once all have ended, `failures` has the first ten that did not succeed."""

    done: bool
    counts: dict[str, int]
    failures: list[JobView]
    # By then too, how the first job's sweep would have run better.
    hint: NotRequired[str]


class JobsOutcome(TypedDict):
    """How a job or a whole sweep has ended, as `--notify-command` gets it."""

    # Of the job, or of the sweep's first.
    id: int
    sweep: bool
    name: str
    user: str
    # A sweep has `succeeded` only if all of its jobs have. Otherwise it is as the worst of them.
    state: StateName
    counts: dict[str, int]
    # One line, such as `sweep:12 (train.py) failed: 195 succeeded, 5 failed`.
    summary: str
    # The job that ended last, and the first ten that did not succeed.
    job: JobView | None
    failures: list[JobView]


class BroughtBack(TypedDict):
    """`problems` says why some files are still only on their host."""

    paths: list[str]
    warnings: list[str]
    problems: list[str]


class SandboxFile(TypedDict):
    name: str
    size: int
    executable: bool


class DeviceView(TypedDict):
    """A row of `gpuce gpus`."""

    index: int | None
    uuid: str | None
    vendor: str | None
    model: str | None
    memory_bytes: int | None
    state: str
    reason: str | None
    node: str
    target: str
    jobs: list[int]
    kind: str
    slice: bool
    held_back: str | None
    mode: str | None
    utilization: float | None
    memory_used_bytes: int | None
    temperature: float | None
    queues: list[str] | None
    node_cpus: int | None
    node_memory_bytes: int | None


class JobCount(TypedDict):
    queue: str | None
    vo: str | None
    state: str
    count: int


class TargetView(TypedDict):
    name: str
    kind: str
    # Why it is out of service, if it is.
    drained: str | None
    # Everyone's unfinished jobs.
    jobs: list[JobCount]


class UserView(TypedDict):
    """A row of `gpuce users`."""

    user: str
    # Numbers of jobs. A suspended one counts as running.
    running: int
    waiting: int
    held: int
    # The GPUs of the running jobs, the cards that are held outside the queue, and the GPUs of the waiting jobs.
    gpus: int
    gpus_outside: int
    gpus_wanted: int
    gpu_limit: int | None
    cpus: int
    mem: int
    # As fair share counts them, and their part of everyone's.
    recent_gpu_hours: float
    share: float
    weight: float
    # In the state folder. Only an administrator learns another's.
    disk_bytes: int | None
    # Why none of their jobs starts, if so.
    held_up: str | None


class FindingView(TypedDict):
    """A line of `gpuce doctor`. `status` is ok, warning or fault."""

    check: str
    status: str
    detail: str
    # From `--probe`: the settings that the site needs.
    toml: NotRequired[str]


class DaemonStatus(TypedDict):
    pid: int
    version: str
    started_at: str
    jobs: dict[str, int]


class TokenView(TypedDict):
    id: str
    user: str
    name: str
    scopes: list[str]
    created_at: str
    expires_at: str


class CallerView(TypedDict):
    """Whom a token stands for, and what the site offers."""

    user: str
    subject: str | None
    vo: str | None
    admin: bool
    scopes: list[str]
    targets: list[str]
    default_target: str
    # The bytes that one user's uploads may come to.
    max_sandbox: int
    pretend: bool
    # The time with the offset of the site's zone, and that zone's short name. Usage is reported in it.
    now: str
    timezone: str


class ServeLimits(TypedDict):
    """The settings under `[serve]` that the REST service applies itself."""

    max_body: int
    max_connections: int
    max_delay: float
    max_rate: int


class UsageFigures(TypedDict):
    """Hours that were held are used, wasted or unmeasured."""

    jobs: int
    gpu_hours: float
    used_gpu_hours: float | None
    wasted_gpu_hours: float | None
    # Of the wasted hours, those in which allocations ran no job.
    idle_gpu_hours: NotRequired[float]
    unmeasured_gpu_hours: float
    mean_utilization: float | None
    energy_kwh: float | None


class UsageRow(UsageFigures, total=False):
    """The figures of one group, with the keys that the report is by."""

    user: str
    vo: str | None
    model: str | None
    target: str
    month: str
    day: str


class UsageReport(TypedDict):
    by: list[str]
    rows: list[UsageRow]
    total: UsageFigures
    warnings: list[str]
    # The period's ends, as the site has read them. A service of 0.1.1 leaves these three out.
    since: NotRequired[str | None]
    until: NotRequired[str | None]
    pretend: NotRequired[bool]
