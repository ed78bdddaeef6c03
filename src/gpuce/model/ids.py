"""Sets of job ids as inclusive ranges, so that a large sweep stays small in a message."""

from __future__ import annotations

from collections.abc import Iterable


def to_ranges(ids: Iterable[int]) -> list[str]:
    """1, 2, 3, 7 gives `1-3` and `7`."""
    runs: list[list[int]] = []
    for job_id in sorted(set(ids)):
        if runs and runs[-1][1] == job_id - 1:
            runs[-1][1] = job_id
        else:
            runs.append([job_id, job_id])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]
