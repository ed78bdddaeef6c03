"""What passes between two queues when one runs jobs for the other.

Jobs are handed over in batches, and each batch is a submission there. The two ends may be of different releases,
so keys are only ever added.
"""

from typing import Annotated, Any, TypedDict

from gpuce.api.parameters import Parameter
from gpuce.api.types import StateName

MOST_IN_A_BATCH = 10_000
MOST_ASKED_ABOUT = 200
# The `reason_code` of a job that was given back, and so has never started there.
GIVEN_BACK = "moved"


class QueueName(TypedDict):
    """Which queue has answered. One login name may lead to several."""

    # The random name of its state folder. Queues that share one answer for one another.
    folder: str
    node: str


class HandedJob(TypedDict):
    # Its id in its submitter's queue, and the attempts that it has had before. The program sees these numbers.
    id: int
    attempts: int
    params: dict[str, str]
    line: str | None
    # The jobs that it alone needs to succeed, by their ids in the queue that takes it.
    after: list[int]


class HandedBatch(TypedDict):
    """Some jobs of one submission. They take the place of a request's own sweep."""

    # The state folder that it is meant for. No other takes it.
    folder: str
    submission: int
    sweep: bool
    # Both streams go to one log.
    joined_logs: bool
    jobs: list[HandedJob]


class OneBatch(TypedDict):
    key: Annotated[str, Parameter(description="The key under which it was submitted")]


class BatchOutcome(TypedDict):
    queue: QueueName
    # Of its first job. If it is null, the queue does not have the batch, and will never take it.
    id: int | None
    # It did have it once.
    purged: bool


class JobPosition(TypedDict):
    """How much is known of a job: all of so many `attempts`, and its logs up to these offsets."""

    id: int
    attempts: int
    # Null is where the next attempt begins.
    stdout: int | None
    stderr: int | None


class FollowParams(TypedDict):
    keys: Annotated[list[str], Parameter(description="The key of each batch")]
    jobs: Annotated[list[JobPosition], Parameter(list, "Those of their jobs of which news is wanted")]
    cursor: Annotated[str | None, Parameter(None, "That of the last answer")]
    timeout: Annotated[float, Parameter(0, "How long to wait for a change", least=0, most=30)]


class BatchStates(TypedDict):
    # Of its first job.
    id: int
    # For each state, the start and stop of each range of ids. A job that has been purged is in none.
    states: dict[StateName, list[tuple[int, int]]]


class LogPiece(TypedDict):
    # In Base64.
    data: str
    # The offset that follows it.
    end: int


class AttemptNews(TypedDict):
    """Of the first attempt that its submitter does not wholly know."""

    # A receipt, or the progress so far.
    receipt: dict[str, Any]
    stdout: LogPiece
    stderr: LogPiece
    # Its logs have more than this answer has room for.
    more: bool
    # It has ended, and this is the last of its logs. With `again`, it was not the job's last.
    over: bool
    again: bool


class JobNews(TypedDict):
    id: int
    state: StateName
    reason: str | None
    reason_code: str | None
    stale: bool
    # Null until it has started or ended.
    attempt: AttemptNews | None


class QueueNews(TypedDict):
    queue: QueueName
    # How many more waiting jobs it allows the caller, if there is a limit.
    room: int | None
    # By key. A batch that the queue does not have is left out.
    batches: dict[str, BatchStates]
    # The keys that another login node has taken, whose queue does not show their batches at present.
    out_of_sight: list[str]
    jobs: list[JobNews]
    cursor: str
