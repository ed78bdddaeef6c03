"""Which imported records are of one run, and what is kept of them."""

from __future__ import annotations

from collections.abc import Iterator

from gpuce.model.usage import UNKNOWN_USER, RunUsage

# Zones differ by whole quarters of an hour, and by 26 hours at most.
ZONE_STEP, ZONE_RANGE = 900, 26 * 3600
_OPTIONAL = "queue", "vo", "subject", "cpus", "nodes", "cpu_seconds", "host_memory_bytes"


def same_run(record: RunUsage, runs: dict[float, RunUsage]) -> Iterator[RunUsage]:
    """Those of a job's `runs`, by their ends, that `record` may describe. The likeliest comes first.

    A job of Slurm's crontab keeps its id, so runs of one length that are whole hours apart may well be distinct.
    """
    exact = runs.get(record.ended_at)
    if record.system == "slurm" and not (exact and exact.utc_offset == record.utc_offset):
        for shift in range(-ZONE_RANGE, ZONE_RANGE + 1, ZONE_STEP):
            if not shift or not (run := runs.get(record.ended_at + shift)):
                continue
            if run.utc_offset is not None and record.utc_offset is not None:
                if record.utc_offset - run.utc_offset == shift:
                    yield run
            elif not exact and run.utc_offset != record.utc_offset and _is_only_match(run, record, runs):
                yield run
    if exact:
        yield exact


def merged(earlier: RunUsage, later: RunUsage) -> RunUsage:
    """The later says when and where the run was. The rest is the richer's, with its gaps filled by the other."""
    poorer, richer = sorted((earlier, later), key=_richness)
    known = {name: getattr(poorer, name) for name in _OPTIONAL if getattr(richer, name) is None}
    return richer._replace(
        **known,
        user=poorer.user if richer.user == UNKNOWN_USER else richer.user,
        target=later.target,
        started_at=later.started_at,
        ended_at=later.ended_at,
        utc_offset=later.utc_offset,
    )


def _is_only_match(run: RunUsage, record: RunUsage, runs: dict[float, RunUsage]) -> bool:
    """If only one of two records was read in a zone, their lengths are all that can be compared."""
    length = record.ended_at - record.started_at
    alike = (one for one in runs.values() if one.ended_at - one.started_at == length)
    return next(alike, None) is run and next(alike, None) is None


def _richness(record: RunUsage) -> tuple[bool, bool, int]:
    models = [holding.model for holding in record.holdings]
    return any(models), all(models), sum(getattr(record, name) is not None for name in _OPTIONAL)
