"""Why a batch script did not start its shepherd, from what little comes back. Pure."""

from __future__ import annotations

from gpuce.shepherd import exits
from gpuce.targets.batch.launch import NO_PYTHON, STATE_FOLDER
from gpuce.targets.batch.scheduler import Status

_NAME_A_PYTHON = "name one in the target's setting `python`, or load its module in `setup`"


def complaint(log: str | None, status: Status | None, folder: str, system: bool) -> str:
    """Empty if nothing is known. `log` is None if the script has none, and `folder` is what nodes must share."""
    code = status.exit_code if status else None
    node = (status and status.node) or "the node"
    place = f"{STATE_FOLDER} {folder}"
    setting = "shared_folder under [system]" if system else "GPUCE_HOME"
    move = f"set {setting} to a folder that nodes can write to"
    if code == exits.UNWRITABLE:
        return f"{node} sees {place} but cannot write there ({log or 'it is read-only'}); {move}"
    if code == exits.UNWRITABLE_AND_NO_PYTHON:
        return f"{node} sees {place} but cannot write there, and has {NO_PYTHON}; {move}"
    if log and NO_PYTHON in log:
        return f"{log}; {_NAME_A_PYTHON}"
    if code == exits.UNSEEN:
        return f"{node} does not see {place}; {move}"
    if code == exits.NO_PYTHON:
        return f"{node} has {NO_PYTHON}; {_NAME_A_PYTHON}"
    if log or status is None:
        return log or ""
    # The scheduler opens the log before the script begins, so there may be no exit status of ours.
    blamed = status.cause == "not_started" and folder in (status.reason or "")
    failed = log is None and status.cause is None and bool(code or status.signal)
    if blamed or failed:
        return f"{node} could not write its log in {place}, which must be read-only, full or missing there; {move}"
    return ""
