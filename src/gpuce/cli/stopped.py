"""For the commands that work on a store by themselves."""

from __future__ import annotations

import time
from contextlib import ExitStack

from gpuce.daemon.lock import lock_queue
from gpuce.home import Home
from gpuce.model.errors import Refused

# A daemon that cannot open the store has its lock until it has failed, and shepherds keep starting such daemons.
_LOCK_SECONDS = 3.0


def without_daemon(home: Home) -> ExitStack:
    """No daemon can start until the result is closed."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while (lock := lock_queue(home)) is None:
        if time.monotonic() > deadline:
            # systemd would start a site's daemon again.
            or_else = ", or `systemctl stop gpuce` if systemd runs it" * home.system
            raise Refused(
                f"a daemon is using the store; first run `gpuce daemon stop`{or_else}. "
                "A command that is still open, such as `gpuce wait` or `gpuce top`, starts one again"
            )
        time.sleep(0.05)
    return lock
