"""A job as a client asks for it: on the daemon's machine, or over REST."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from gpuce.api.handover import HandedBatch
from gpuce.api.options import Options
from gpuce.api.parameters import Parameter
from gpuce.model.context import Context
from gpuce.model.variables import FileVariable

UPLOAD_ID = r"^[A-Za-z0-9_-]{1,64}$"
COMMIT = r"^([0-9a-f]{40}|[0-9a-f]{64})$"

# A sweep's parameters by name. Each is text such as `1..5` or `a,b`, or a list of single values.
SweepParams = dict[str, Any]
# A job for each row: a list of rows with their values by name, or else a list of values for each column.
SweepTable = list[dict[str, Any]] | dict[str, list[Any]]


class SandboxRequest(TypedDict, total=False):
    """A folder of the job's own. An input is a name and its source, and an output a pattern and its destination."""

    # `model.sandbox.Sandbox` describes each key.
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str | None]]
    keep_paths: bool | None
    programs: list[str]
    proxy: str | None
    stdin: str | None
    prologue: list[str]
    epilogue: list[str]
    evaluated: list[str]
    no_redirects: bool
    project: str | None


class GridIdentity(TypedDict):
    """Whose a grid job says that it is."""

    subject: str | None
    vo: str | None


class ScriptText(TypedDict):
    """A batch script, whose `#SBATCH` lines are options. The command's first word stands for it."""

    name: str
    text: str
    # A `copy` runs in the place of that word, and a `program` runs where it is. An `argument`, as of bash, is
    # only looked at.
    role: Literal["copy", "program", "argument"]


class ScriptFile(ScriptText):
    # The submitter's `SBATCH_*` variables, which override its directives on Slurm.
    variables: dict[str, str]
    # The caller cannot take a sweep.
    one_job: bool


class JobRequest(TypedDict):
    """All that the daemon takes from a client, which under the system daemon may be anyone."""

    command: list[str]
    options: Options
    params: SweepParams
    table: Annotated[SweepTable | None, Parameter(None)]
    # Shell lines in place of the command, with a job for each.
    lines: list[str] | None
    # The lines of `--env-file`, which come before the option `env`.
    file_variables: list[FileVariable]
    sandbox: SandboxRequest | None
    script: Annotated[ScriptFile | None, Parameter(None)]
    batch: Annotated[HandedBatch | None, Parameter(None)]
    # Its files are not here yet, so nothing that needs them is checked. It is only for a preview.
    unseen: Annotated[bool, Parameter(False)]
    identity: GridIdentity
    # A grid job's own word for each option and part of the sandbox, for messages.
    spelling: dict[str, str]
    warnings: list[str]
    cwd: str
    # Of the git work tree around the job's folder.
    commit: Annotated[str | None, Parameter(None, pattern=COMMIT)]
    context: Context
    default_target: str | None
    # Whether it is from `gpuce run`, and the mount namespace in which such a job starts.
    foreground: bool
    mounts: str | None
    # Random. It is the key unless the user gave one, and so makes repeating the call safe.
    nonce: str


class JobFile(TypedDict):
    """The parts of a `JobRequest` that a TOML file gives."""

    command: list[str]
    options: Options
    params: SweepParams
    # The key `params`: the rows, or the name of a file that has them.
    table: NotRequired[SweepTable | str]


class GridJob(TypedDict):
    """The parts of a `JobRequest` that a job's ClassAd gives."""

    command: list[str]
    options: Options
    sandbox: SandboxRequest
    identity: GridIdentity
    spelling: dict[str, str]
    warnings: list[str]


class RemoteJob(TypedDict):
    """A job or a sweep. An input of `sandbox` whose source is its own name is taken from `upload`."""

    command: Annotated[list[str], Parameter(list)]
    # They are named as in a job file, so `on` and `gpu-model` will do.
    options: Annotated[dict[str, Any], Parameter(dict)]
    params: Annotated[SweepParams, Parameter(dict, "A sweep: each parameter's values")]
    table: Annotated[SweepTable | None, Parameter(None, "A sweep: a job for each row")]
    commands: Annotated[list[str] | None, Parameter(None, "Shell lines in place of the command")]
    file_variables: Annotated[list[FileVariable], Parameter(list, "The lines of an --env-file")]
    sandbox: Annotated[SandboxRequest, Parameter(dict)]
    script: Annotated[ScriptText | None, Parameter(None, "A script with #SBATCH lines")]
    batch: Annotated[HandedBatch | None, Parameter(None, "For another queue that hands its jobs over")]
    upload: Annotated[str | None, Parameter(None, pattern=UPLOAD_ID)]
    vo: Annotated[str | None, Parameter(None)]
