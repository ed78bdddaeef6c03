"""The parameters and results of the calls about leases, bans and the audit log."""

from typing import Annotated, Literal, TypedDict

from gpuce.api.parameters import Parameter

MOST_ENTRIES = 10_000


class LeaseView(TypedDict):
    """An account that issuers map to. One that is `uncleared` has no lease, but still has someone's jobs."""

    account: str
    state: Literal["leased", "free", "shared", "uncleared", "missing"]
    subject: str | None
    vo: str | None
    leased_at: str | None


class EndLeaseParams(TypedDict):
    account: str


class UnbanParams(TypedDict):
    # A user's name or uid, or a subject.
    who: str


class BanParams(UnbanParams):
    reason: str


class BanView(TypedDict):
    """It has a user or a subject."""

    user: str | None
    subject: str | None
    reason: str
    banned_by: str
    banned_at: str


class AuditParams(TypedDict):
    user: Annotated[str | None, Parameter(None)]
    subject: Annotated[str | None, Parameter(None)]
    token: Annotated[str | None, Parameter(None)]
    refused: Annotated[bool, Parameter(False)]
    since: Annotated[float | None, Parameter(None)]
    until: Annotated[float | None, Parameter(None)]
    limit: Annotated[int, Parameter(100, least=1, most=MOST_ENTRIES)]


class AuditEntry(TypedDict):
    at: str
    # Both are null if the caller's token did not hold.
    user: str | None
    subject: str | None
    # The id of one of gpuce's tokens, or the `jti` of an issuer's.
    token: str | None
    # Where a token came from, in the word of the process that passed it on.
    address: str | None
    # The process that was connected to the daemon, in the kernel's word.
    peer_user: str
    peer_pid: int
    action: str
    details: dict[str, str]
    refused: str | None
