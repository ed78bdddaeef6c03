"""An allocation: room that a scheduler gives a packed sweep, in which the sweep's jobs run one after another."""

from __future__ import annotations

from msgspec import Struct, field
from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.job import JobSpec, StoredJob, Submission

# No job has this id.
ALLOCATION = 0
USUAL_SECONDS = 4 * 3600.0


class Contents(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The attempts that have ended in an allocation, summed up."""

    jobs: int = 0
    seconds: float = 0
    cpu_seconds: float | None = None
    host_memory_bytes: int | None = None
    # Over their devices, as in `HeldDevices`.
    measured_seconds: float = 0
    used_seconds: float = 0
    energy_joules: float | None = None


class Allocation(StoredJob, kw_only=True):
    """It is handed over, followed and counted against limits as an attempt is, so it has the form of a job.

    Its `id` is `ALLOCATION`, and its `serial` numbers it within its submission. Only the ledger changes it.
    """

    # The jobs that it takes, in its target's word. Those that `update` has changed are a pack of their own.
    pack: str = ""
    receipt: Receipt = field(default_factory=Receipt)
    contents: Contents = Contents()

    @property
    def known_id(self) -> int:
        """It is none of the jobs that a laptop has numbered."""
        return self.id

    @property
    def known_attempt(self) -> int:
        return self.attempts

    @classmethod
    def after(cls, serial: int, submission: Submission, seconds: float, pack: str = "") -> Allocation:
        """One that is yet to be opened, and will then have the next serial."""
        own = replace(submission, spec=room_for(submission.spec, seconds))
        name = own.spec.name or f"sweep{submission.id}"
        return cls(id=ALLOCATION, submission=own, name=name, serial=serial, pack=pack)


def room_for(spec: JobSpec, seconds: float | None) -> JobSpec:
    """What the scheduler is asked for: the size of one job, for that long."""
    ours = replace(spec, stdout=None, stderr=None, sandbox=None, snapshot=False, max_running=None)
    return replace(ours, time=seconds, pack=None, pack_time=None)


def wanted_seconds(spec: JobSpec) -> float:
    """Each allocation's time limit, unless its queue or the site allows less."""
    return spec.pack_time or max(USUAL_SECONDS, 2 * (spec.time or 0))
