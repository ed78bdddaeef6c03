"""Which jobs failed alike, and which of a sweep's parameters go with that. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from gpuce.api.types import ParameterValues
from gpuce.daemon.access import Caller
from gpuce.daemon.failures.logfiles import Testimony
from gpuce.daemon.failures.shortage import GpuShortage
from gpuce.model.job import StoredJob
from gpuce.model.payloads import labels_among
from gpuce.model.states import State

# The ids of all the jobs, failed or not, that have each value of each parameter.
Census = dict[str, dict[str, list[int]]]

# With any other reason, what the program said last is only where it happened to be.
BY_ITSELF = "exit_code", "signal"
_MOST_VALUES, _MOST_PARAMETERS = 8, 5
_WORD = re.compile(r"[^\W\d_]+")
_VARYING = re.compile(
    r"0x[0-9a-f]+|\btmp\w{8}\b|\b(?=[a-f]*\d)[0-9a-f]{4,}\b|\d+(?:\.\d+)?(?:e[-+]?\d+)?(?: ?[KMGT]i?B\b)?"
    r"|\b(?:nan|inf)\b",
    re.I,
)


class FailedJob(NamedTuple):
    """As the caller may see it, and as it stood when it was read: it may be retried meanwhile."""

    job: StoredJob
    id: int
    state: State
    reason_code: str | None
    reason: str | None
    params: Mapping[str, str]
    testimony: Testimony | None

    @classmethod
    def seen_by(cls, caller: Caller, job: StoredJob, testimony: Testimony | None) -> FailedJob:
        reason, params = (job.reason, labels_among(job.params)) if caller.may_see(job) else (None, {})
        return cls(job, job.id, job.state, job.reason_code, reason, params, testimony)

    @property
    def cause(self) -> str | None:
        return self.testimony.words.cause if self.testimony and self.reason_code in BY_ITSELF else None

    def need(self) -> tuple[float, ...]:
        """What would be enough for the job with the most will be for all of its group."""
        shortage = (self.testimony and self.testimony.words.gpu_shortage) or GpuShortage()
        return shortage.capacity, shortage.needed, self.job.spec.time or 0, self.job.spec.mem or 0


def grouped(failures: Sequence[FailedJob]) -> list[list[FailedJob]]:
    """The largest group first."""
    # Every job's values are left out of every line, since one job's value may be an ordinary word in all of them.
    varying = [values for values in _values(failures).values() if len(values) > 1]
    ignored = {word for values in varying for value in values for word in _WORD.findall(value[:200])}
    groups: dict[Hashable, list[FailedJob]] = defaultdict(list)
    for failure in failures:
        groups[_likeness(failure, ignored)].append(failure)
    return sorted(groups.values(), key=len, reverse=True)


def _likeness(failure: FailedJob, ignored: Collection[str]) -> Hashable:
    words = failure.testimony and failure.testimony.words
    if failure.reason_code not in BY_ITSELF:
        return failure.state, failure.reason_code, pattern_of(failure.reason or "", ignored)
    if words and (shortage := words.gpu_shortage):
        return bool(shortage.taken_by_others), bool(shortage.own_limit)
    return failure.reason, pattern_of(failure.cause or "", ignored)


def pattern_of(line: str, ignored: Collection[str] = ()) -> str:
    """What is left without numbers, ids, addresses and those words. A list of them counts as one."""
    line = _WORD.sub(lambda word: "#" if word[0] in ignored else word[0], _VARYING.sub("#", line))
    # The line may have been cut short, in a place that depends on what has now been left out.
    return re.sub(r"[\W_]*#[\W_]*", "#", line)[:120]


def telling_parameters(jobs: Sequence[FailedJob], census: Census | None) -> list[ParameterValues]:
    """The few whose values best pick these jobs out, each narrowing down what those before it have left.

    Without a census, they are those that have few values here.
    """
    values = _values(jobs)
    if census is None:
        few = sorted(
            (name for name in values if len(values[name]) <= _MOST_VALUES), key=lambda name: len(values[name])
        )
        return [_shown(name, values[name], None) for name in few[:_MOST_PARAMETERS]]
    having = {name: {job for value in own for job in census[name][value]} for name, own in values.items()}
    left = {job for name in values for ids in census[name].values() for job in ids}
    found: list[ParameterValues] = []
    while having and len(found) < _MOST_PARAMETERS:
        name = min(having, key=lambda name: (len(having[name] & left), len(values[name])))
        if (narrowed := having.pop(name) & left) == left:
            break
        left = narrowed
        found.append(_shown(name, values[name], len(left)))
    return found


def _shown(name: str, values: Collection[str], among: int | None) -> ParameterValues:
    shown = [value[:100] for value in islice(values, _MOST_VALUES)]
    return {"name": name, "values": shown, "more": len(values) - len(shown), "among": among}


def _values(jobs: Iterable[FailedJob]) -> dict[str, dict[str, None]]:
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for job in jobs:
        for name, value in job.params.items():
            values[name][value] = None
    return values
