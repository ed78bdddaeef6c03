"""The keys of a host's `[targets.NAME]` table."""

from __future__ import annotations

import os
from collections.abc import Mapping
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
    # For a site's service: the file that has its token, in place of BEARER_TOKEN and the usual places.
    token_file: str | None = None
    # After this much silence it is out of reach.
    timeout: Duration = Duration(20)
    max_queued: Annotated[int, Meta(ge=1, le=MOST_IN_A_BATCH)] = 5000

    def with_token(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables to log in with."""
        if self.token_file is None:
            return dict(environ)
        return {**environ, "BEARER_TOKEN": "", "BEARER_TOKEN_FILE": os.path.expanduser(self.token_file)}

    @property
    def for_agent(self) -> HostSetup:
        return {"setup": list(self.setup), "folders": self.folders, "workdir": self.workdir}
