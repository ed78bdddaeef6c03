"""The types of the calls that correct the accounts, and that say what the site offers to the grid."""

from typing import Literal, TypedDict

from gpuce.model.traits import Traits


class RunFilter(TypedDict):
    """What is None or empty chooses all. The period is of the runs' ends."""

    # As the batch system names them.
    ids: list[str]
    user: str | None
    vo: str | None
    target: str | None
    since: float
    until: float
    only: Literal["faulty", "corrected"] | None


class CorrectionParams(TypedDict):
    runs: RunFilter
    action: Literal["list", "set", "withdraw", "restore", "verify_subject"]
    # For `set`, as they were typed.
    values: dict[str, str]
    reason: str
    # Whether more than one run may be changed.
    several: bool


class RunView(TypedDict):
    """A figure that is no finite number is given as text."""

    system: str
    id: str
    target: str
    user: str
    vo: str | None
    subject: str | None
    subject_verified: bool
    queue: str | None
    # In seconds since 1970.
    started_at: float | str | None
    ended_at: float | str | None
    gpus: float | str | None
    models: list[str]
    cpus: float | str | None
    nodes: float | str | None
    cpu_seconds: float | str | None
    host_memory_bytes: float | str | None


class CorrectionView(TypedDict):
    at: float
    by: str
    reason: str
    withdrawn: bool
    run: RunView


class AccountedRun(TypedDict):
    run: RunView
    withdrawn: bool
    # Why its figures cannot be true.
    fault: str | None
    original: RunView
    # The earliest first.
    corrections: list[CorrectionView]


class CorrectionResult(TypedDict):
    found: int
    changed: int
    # The first of those found, as they now stand.
    runs: list[AccountedRun]


class ShareLimits(TypedDict):
    """What the site's settings give a VO's jobs on one target. None is no limit of the site's."""

    vo: str | None
    default_seconds: float | None
    most_seconds: float | None
    most_gpus: int | None
    most_memory_bytes: int | None
    default_memory_bytes: int | None


class RecentWaits(TypedDict):
    queue: str | None
    jobs: int
    total_seconds: float
    longest_seconds: float


class TargetOffer(TypedDict):
    name: str
    # One for each VO, or else one for no VO.
    shares: list[ShareLimits]
    waits: list[RecentWaits]
    traits: Traits


class SiteOffer(TypedDict):
    # None if no issuer's audience is an address.
    url: str | None
    vos: list[str]
    targets: list[TargetOffer]
