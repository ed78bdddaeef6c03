"""The keys of a host's `[targets.NAME]` table."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from gpuce.api.agent import HostSetup
from gpuce.api.handover import MOST_IN_A_BATCH
from gpuce.settings.values import Duration


class HostSettings(Struct, frozen=True, kw_only=True):
    # ssh://DESTINATION, or the https:// address of a site's service.
    server: str
    # The target to use there, unless it is that queue's default.
    on: str | None = None
    setup: tuple[str, ...] = ()
    folders: dict[str, str] = {}
    workdir: str | None = None
    # Patterns for files that travel although they look like secrets.
    send: tuple[str, ...] = ()
    # For a site's service: the file that has its token, in place of the one that `gpuce host login` keeps.
    token_file: str | None = None
    # After this much silence it is out of reach.
    timeout: Duration = Duration(20)
    max_queued: Annotated[int, Meta(ge=1, le=MOST_IN_A_BATCH)] = 5000

    def __post_init__(self) -> None:
        if not 0 < self.timeout <= 3600:
            raise ValueError("timeout must be more than 0s, and at most 1h")

    @property
    def for_agent(self) -> HostSetup:
        return {"setup": list(self.setup), "folders": self.folders, "workdir": self.workdir}
