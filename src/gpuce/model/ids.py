"""Sets of job ids as ranges, so that a large sweep stays small in memory and in a message."""

from __future__ import annotations

from collections.abc import Iterable


class IdRanges:
    """It stays small while ids come mostly in order."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        self._runs: list[list[int]] = []
        self.update(ids)

    def update(self, ids: Iterable[int]) -> None:
        runs = self._runs
        for job_id in ids:
            if runs and runs[-1][1] == job_id:
                runs[-1][1] += 1
            else:
                runs.append([job_id, job_id + 1])

    @property
    def is_scattered(self) -> bool:
        """Whether it has so many ranges that putting them in order takes a while."""
        return len(self._runs) > 1000

    def ranges(self) -> list[range]:
        return merged(range(*run) for run in self._runs)

    def words(self) -> list[str]:
        return [str(ids[0]) if len(ids) == 1 else f"{ids[0]}-{ids[-1]}" for ids in self.ranges()]

    def __len__(self) -> int:
        return sum(map(len, self.ranges()))


def merged(ranges: Iterable[range]) -> list[range]:
    """In order, and with none that is empty, overlaps another or touches it."""
    result: list[range] = []
    for ids in sorted(filter(None, ranges), key=lambda ids: ids.start):
        if result and ids.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, ids.stop))
        else:
            result.append(ids)
    return result


def to_ranges(ids: Iterable[int]) -> list[str]:
    """1, 2, 3, 7 gives `1-3` and `7`."""
    return IdRanges(ids).words()
