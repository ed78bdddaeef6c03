"""What `why` says of a job or of a sweep, as lines that are safe to print."""

from __future__ import annotations

from gpuce.api.types import (
    Advice,
    FailureGroup,
    JobExplanation,
    JobsExplanation,
    ParameterValues,
    WaitingGroup,
)
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import printable, tally

_GROUPS_SHOWN, _LINES_OF_A_GROUP, _RANGES_NAMED = 10, 6, 12


def job_lines(job: JobExplanation) -> list[str]:
    lines = [state_in_words(job), *(f"  {detail}" for detail in job["details"])]
    lines += [f"  warning: {warning}" for warning in job["warnings"]]
    if tail := job.get("log_tail"):
        attempt = f" in attempt {job['attempts']}" if job["attempts"] > 1 else ""
        lines += [f"  its last lines{attempt}:", *_quoted(tail.split("\n"))]
    elif tail is not None:
        lines.append("  it wrote nothing")
    return list(map(printable, lines + _advice_lines(job.get("advice"))))


def group_lines(subject: str, explained: JobsExplanation) -> list[str]:
    lines = [f"{subject}: {tally(explained['counts'])}"]
    for failures in explained["failures"][:_GROUPS_SHOWN]:
        lines += ["", *_failure_lines(failures)]
    if rest := explained["failures"][_GROUPS_SHOWN:]:
        lines += ["", "and in other ways:", *(f"  {_heading(one, one['cause'])}" for one in rest)]
    for waiting in explained["waits"]:
        lines += ["", _heading(waiting), *(f"  {detail}" for detail in waiting["details"])]
    if explained["ungrouped"]:
        lines += ["", f"too many to group: {tally(explained['ungrouped'])}; name a range of ids to see those"]
    return list(map(printable, lines))


def _heading(group: WaitingGroup, cause: str | None = None) -> str:
    ids = " ".join(group["ids"][:_RANGES_NAMED]) + " ..." * (len(group["ids"]) > _RANGES_NAMED)
    reason = cause or group["reason"]
    return f"{group['count']:,} {group['state']} ({ids})" + (f": {reason}" if reason else "")


def _failure_lines(group: FailureGroup) -> list[str]:
    lines = [_heading(group)]
    if group["params"]:
        lines.append(f"  {_with(group['params'], group['count'])}")
    if group["log_tail"]:
        lines += [f"  the last lines of job {group['job']}:", *_quoted(_excerpt(group))]
    lines += [f"  {detail}" for detail in group["details"]]
    return lines + (_advice_lines(group["advice"]) or [f"  gpuce retry {' '.join(group['ids'])}"])


def _with(parameters: list[ParameterValues], count: int) -> str:
    having = " and ".join(
        f"{one['name']}={','.join(one['values'])}" + (f" or {one['more']:,} others" if one["more"] else "")
        for one in parameters
    )
    if (among := parameters[-1]["among"]) is None:
        return f"with {having}"
    return f"{'every job' if among == count else f'{count:,} of the {among:,} jobs'} with {having}"


def _excerpt(group: FailureGroup) -> list[str]:
    """The lines that lead up to the cause."""
    lines, cause = (group["log_tail"] or "").split("\n"), (group["cause"] or "").removesuffix("...")
    end = max((place for place, line in enumerate(lines, 1) if cause in line), default=len(lines))
    return lines[:end][-_LINES_OF_A_GROUP:]


def _quoted(lines: list[str]) -> list[str]:
    return [f"  | {line}" for line in lines]


def _advice_lines(advice: Advice | None) -> list[str]:
    return [f"  {line}" for line in (advice["text"], advice["command"]) if line] if advice else []
