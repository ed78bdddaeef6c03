"""The words for a row of a listing, on a terminal. Users' text in them is not yet `printable`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from gpuce.api.listing import ListingRow, SweepView
from gpuce.api.types import JobView
from gpuce.cli.output import tally
from gpuce.model.ordering import as_text, flattened
from gpuce.model.states import FINAL
from gpuce.model.units import format_duration


def row_view(row: ListingRow) -> JobView | SweepView:
    """Both have a name, a user, a target and a request."""
    view = row["job"] or row["sweep"]
    assert view is not None
    return view


def row_id(row: ListingRow) -> str:
    """As commands take it."""
    return f"sweep:{row['id']}" if row["sweep"] else str(row["id"])


def row_state(row: ListingRow) -> str:
    view = row_view(row)
    return view["state"] + " (stale)" * view.get("stale", False)


def row_gpus(row: ListingRow) -> int:
    """Always a count, on all nodes together. For a sweep, those of its running jobs, or else of one job."""
    if (sweep := row["sweep"]) and sweep["gpus_running"]:
        return sweep["gpus_running"]
    request = row_view(row)["request"]
    return max(request["gpus"] * request["nodes"], len(row["job"]["gpus"]) if row["job"] else 0)


def row_time(row: ListingRow) -> str | None:
    return None if row["seconds"] is None else format_duration(row["seconds"])


def row_note(row: ListingRow, with_values: bool = True) -> str:
    """`with_values` is for a job's parameters and results."""
    if row["sweep"]:
        return sweep_note(row["sweep"])
    job = row["job"]
    assert job is not None
    attempts = f"{job['attempts']} attempts" if job["attempts"] > 1 else ""
    values = pairs(job["params"]), pairs(flattened(job["result"]))
    parts = *(values if with_values else ()), job["reason"], _cards(job), attempts
    return "; ".join(filter(None, (*parts, "has warnings" if job["warnings"] else "")))


def sweep_note(sweep: SweepView) -> str:
    return "; ".join(filter(None, (sweep_summaries(sweep)[0], standstill(sweep))))


def sweep_summaries(sweep: SweepView) -> list[str]:
    """From `8 running, 67 waiting, 5 failed, 120 succeeded; about 35m left` to `125/200, 5 failed; ~35m left`."""
    whole = tally(sweep["counts"])
    progress = ", ".join(filter(None, (ended_share(sweep), tally(mishaps(sweep)))))
    short = progress if len(sweep["counts"]) > 1 else whole
    forms = (whole, time_left(sweep)), (short, time_left(sweep)), (short, time_left(sweep, terse=True))
    return ["; ".join(filter(None, form)) for form in forms]


def standstill(sweep: SweepView) -> str | None:
    """Why none of its jobs runs."""
    return None if "running" in sweep["counts"] else sweep["reason"]


def ended_share(sweep: SweepView) -> str:
    return f"{sum(sweep['counts'].get(state, 0) for state in FINAL):,}/{sweep['count']:,}"


def mishaps(sweep: SweepView) -> dict[str, int]:
    return {state: sweep["counts"].get(state, 0) for state in ("failed", "lost", "held", "cancelled")}


def time_left(sweep: SweepView, terse: bool = False) -> str:
    if (left := sweep["seconds_left"]) is None:
        return ""
    # Seconds would be a false precision.
    rounded = round(left / 60) * 60 if left > 120 else max(round(left), 1)
    words, sign = ("at most ", "<") if sweep["left_at_most"] else ("about ", "~")
    return f"{sign if terse else words}{format_duration(rounded)} left"


def place_of(view: JobView | SweepView) -> str:
    """For a sweep that was dealt out, such as `box1,box2`."""
    if len(several := cast(SweepView, view).get("targets", ())) > 1:
        return ",".join(several)
    return f"local@{host}" if view["target"] == "local" and (host := view.get("host")) else view["target"]


def pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={brief(value)}" for name, value in values.items())


def brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else as_text(value)


def _cards(job: JobView) -> str:
    request = job["request"]
    if request["nodes"] > 1:
        return f"{request['gpus']} on each of {request['nodes']} nodes" if request["gpus"] else ""
    indices = [str(gpu["index"]) for gpu in job["gpus"] if gpu["index"] is not None]
    if not indices or job["ended_at"]:
        return ""
    node = f" of {job['node']}" if job["node"] and job["target"] != "local" else ""
    return f"on GPU {','.join(indices)}{node}"
