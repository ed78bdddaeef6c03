"""What the system daemon can vouch for. A job's owner can write its files, and pose as its shepherd.

The start, the devices and the time that they were held are the daemon's own. Only of an attempt that ended while no
daemon ran does the receipt say when, and then between the last daemon's last look and this one's first.
"""

from __future__ import annotations

import os
import time
from math import inf

from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.life import Ended, NeverStarted
from gpuce.model.receipts import checked
from gpuce.model.states import out_of_memory
from gpuce.system.cgroups import CgroupCounters
from gpuce.targets.local.orphans import BOOT, LocalAttempt
from gpuce.targets.target import QueueLink

_NOTE_SECONDS, _SETTLING_SECONDS = 10, 60
# A shepherd takes its attempt within this long. After that, a missing mark is one that the owner has removed.
_TAKING_SECONDS = 3
# The most that a shepherd and its meter use themselves: to start, and as a part of a core.
_OWN_CPU_SECONDS, _OWN_CPU_SHARE = 1.0, 0.05


class Witness:
    def __init__(self, queue: QueueLink) -> None:
        self._queue = queue
        boot, _, at = (queue.recall("watched_until") or "").partition(" ")
        self._last_daemons_look = boot, float(at or 0)
        self._noted_at, self._started_at = -inf, time.monotonic()
        # The jobs whose attempts may have ended before this daemon started.
        self.unwatched: set[int] = set()

    def note_the_time(self) -> None:
        """For while attempts are open."""
        now = time.monotonic()
        settling = self.unwatched and now < self._started_at + _SETTLING_SECONDS
        if now > self._noted_at + _NOTE_SECONDS and not settling:
            self._noted_at = now
            self._queue.remember("watched_until", f"{BOOT} {now}")

    def vouch(
        self, attempt: LocalAttempt, ending: Ended | NeverStarted, used: CgroupCounters, had_processes: bool
    ) -> Ended | NeverStarted:
        least, most = self._held_between(attempt)
        self.unwatched.discard(attempt.job.id)
        claimed: Receipt = {
            "cause": "lost",
            "message": "its files were removed, so its exit status is unknown",
        }
        if isinstance(ending, Ended):
            claimed = checked(ending.receipt) or {"cause": "lost", "message": "its receipt is damaged"}
        elif least < _TAKING_SECONDS and not had_processes:
            return ending
        if had_processes and claimed.get("cause") == "lost":
            least = most
        seconds = min(max(claimed.get("seconds") or 0, least), most)
        start, spec = self._queue.receipt(attempt.job), attempt.job.spec
        readings = {use.get("uuid"): use for use in claimed.get("devices", ())}
        receipt: Receipt = {
            **claimed,
            "node": start.get("node"),
            "started_at": attempt.opened_at,
            "ended_at": time.time() if least == most else attempt.opened_at + seconds,
            "seconds": seconds,
            "cpus": os.cpu_count(),
            "devices": [_with(own, readings.get(own.get("uuid"), {})) for own in start.get("devices", ())],
        }
        if (counted := used.cpu_seconds) is not None:
            # The cgroup counts the shepherd and its meter too, and not Docker's containers.
            cpu_seconds = max(
                claimed.get("cpu_seconds") or 0, counted - _OWN_CPU_SECONDS - _OWN_CPU_SHARE * seconds
            )
            receipt["cpu_seconds"] = round(cpu_seconds if spec.image else min(cpu_seconds, counted), 6)
        limit = attempt.handle.get("memory")
        if used.oom_kills and (limit or claimed.get("exit_code") != 0):
            receipt["cause"], receipt["message"] = "oom", out_of_memory(limit)
        return Ended(receipt)

    def _held_between(self, attempt: LocalAttempt) -> tuple[float, float]:
        """The least and the most seconds for which it can have had its devices."""
        handle, by_the_date = attempt.handle, max(time.time() - attempt.opened_at, 0)
        began = handle.get("began")
        most = time.monotonic() - began if began and handle["boot"] == BOOT else by_the_date
        if attempt.job.id not in self.unwatched:
            return most, most
        boot, looked_at = self._last_daemons_look
        return (min(max(looked_at - began, 0), most) if began and boot == handle["boot"] else 0), most


def _with(own: DeviceUse, readings: DeviceUse) -> DeviceUse:
    use: DeviceUse = {
        **readings,
        "index": own.get("index"),
        "uuid": own.get("uuid"),
        "model": own.get("model"),
    }
    # What 0.1.1 stored at the start has no more than those.
    if own.get("vendor"):
        use["vendor"], use["kind"] = own["vendor"], own["kind"]
        use.pop("share", None)
        if "share" in own:
            use["share"] = own["share"]
    return use
