"""The calls that gpuce's agent answers itself, on a host that is reached over SSH.

It passes every other call on to that host's daemon. The two ends may be of different releases, so keys are only
ever added.
"""

from typing import Annotated, Any, TypedDict

from gpuce.api.calls import Call
from gpuce.api.handover import HandedBatch
from gpuce.api.parameters import Parameter
from gpuce.api.requests import SandboxRequest, ScriptText, SweepParams, SweepTable
from gpuce.api.types import Accepted, Preview
from gpuce.model.context import RunInput
from gpuce.model.variables import FileVariable


class HostSetup(TypedDict):
    """What the submitter's settings say about the host."""

    # Shell lines that prepare a job's variables.
    setup: list[str]
    # For a path in the project, the folder on the host that stands in its place.
    folders: dict[str, str]
    # Where the copies of projects are kept, unless that is left to gpuce.
    workdir: str | None


class TravellingJob(TypedDict):
    """A job or a sweep with nothing of its submitter's machine in it. The agent makes a `JobRequest` of it."""

    # The name of the private copy that has its files, or None for a job that has none.
    copy: str | None
    # Where it runs, from the top of that copy. It may hold parameters.
    folder: str
    command: list[str]
    # As a job file has them. A relative path is taken from `folder`.
    options: dict[str, Any]
    params: SweepParams
    table: SweepTable | None
    lines: list[str] | None
    # Those that it names, each with its value.
    variables: list[FileVariable]
    # An input whose source is its own name is in the copy.
    sandbox: SandboxRequest | None
    script: ScriptText | None
    vo: str | None
    commit: str | None
    # It is to start only once `run` has come for it with a terminal.
    foreground: bool
    run_input: Annotated[RunInput | None, Parameter(None)]
    # Set if another queue hands it over.
    batch: HandedBatch | None
    nonce: str


SUBMIT_THERE = Call[TravellingJob, Accepted]("submit_there", "Queue a job whose files have been sent.")
PREVIEW_THERE = Call[TravellingJob, Preview](
    "preview_there", "Check a job. Without a `copy`, nothing that needs its files is checked."
)
