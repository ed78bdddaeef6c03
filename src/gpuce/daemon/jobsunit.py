"""`gpuce daemon jobs`, the process of the systemd unit that jobs run in.

Restarting the daemon's own unit therefore ends no job. This one is stopped when the machine shuts down, before
the network and the mounts go, and gives each job its grace.
"""

from __future__ import annotations

import os
import signal
import time

from gpuce.model.errors import Refused
from gpuce.system import cgroups, tree
from gpuce.system.notify import notify_ready


def main() -> None:
    if os.geteuid() != 0 or "INVOCATION_ID" not in os.environ:
        raise Refused(f"this is for the unit {cgroups.JOBS_UNIT}, which `gpuce site init` writes")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    folder = cgroups.hold_unit()
    notify_ready()
    signal.sigwait([signal.SIGTERM])
    told: set[int] = set()
    # A shepherd stops its job as after a cancel, writes the receipt and leaves. systemd kills whatever is left.
    while shepherds := set(cgroups.living_shepherds(folder) if folder else ()):
        tree.send(shepherds - told, signal.SIGTERM)
        tree.send(shepherds, signal.SIGCONT)
        told |= shepherds
        time.sleep(0.1)
