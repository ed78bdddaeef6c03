"""The advice to use `--pack`, for a sweep whose jobs have proved short."""

from __future__ import annotations

from statistics import median

from gpuce.model.job import Submission
from gpuce.model.states import State
from gpuce.model.units import format_duration
from gpuce.store.store import Store
from gpuce.targets.jobfiles import nodes_see

_FEWEST_JOBS, _SAMPLE = 20, 8
# A scheduler takes seconds to start each job, and many sites ask for none that is shorter than a few minutes.
_SHORT_SECONDS = 120


def packing_hint(store: Store, submission: Submission) -> str | None:
    spec = submission.spec
    if submission.count < _FEWEST_JOBS or spec.pack or spec.each_node or not nodes_see(submission):
        return None
    # The first are a fair sample, since none is missing for being slow.
    first = store.jobs.near_end(State.SUCCEEDED, submission.ids[:_FEWEST_JOBS], _SAMPLE, backwards=False)
    if len(first) < _SAMPLE:
        return None
    usual = median((store.history.last_receipt(job) or {}).get("seconds") or 0 for job in first)
    if usual >= _SHORT_SECONDS:
        return None
    return (
        f"the jobs of sweep:{submission.id} take about {format_duration(max(round(usual), 1))} each; "
        f"with --pack N, such a sweep runs in N jobs of {spec.target}, and sooner"
    )
