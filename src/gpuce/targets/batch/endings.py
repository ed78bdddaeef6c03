"""How an attempt ended, from what its shepherd and its scheduler each say. Pure."""

from __future__ import annotations

from msgspec import Struct

from gpuce.model.attempt import Receipt
from gpuce.targets.batch.scheduler import Status

_CAUSES = {
    "timeout": "{} ended it at its time limit",
    "oom": "{} ended it for using too much memory",
    "preempted": "{} preempted it",
    "node_failure": "{} reports that its node failed",
    "cancelled": "cancelled in {}, outside gpuce",
    "not_started": "{} could not start it",
}
REQUEUED = Status("ended", "it was put back in the queue", "preempted")


class Evidence(Struct, kw_only=True):
    # None if the scheduler has no word of the job, in its listing or its accounting.
    status: Status | None = None
    # The shepherd's receipt or, without `ended_at`, its progress.
    receipt: Receipt = {}
    # The receipt was there before the scheduler was asked.
    receipt_came_first: bool = False
    # No shepherd has taken the attempt. None where that cannot be seen.
    untaken: bool | None = None
    # Why the batch script did not start a shepherd, as far as its log and its exit status tell.
    log: str = ""
    # Its files could not be read.
    unread: bool = False


def ending(
    evidence: Evidence, target: str, gpus: int | None, cancelling: bool, patience_spent: bool
) -> Receipt | None:
    """The attempt's receipt, or None while it may still be running or more word may come.

    `gpus` is the count to record where no shepherd runs, and otherwise None.
    """
    status, receipt = evidence.status, evidence.receipt
    finished = receipt.get("ended_at") is not None
    if gpus is not None and finished:
        return receipt  # A daemon wrote it, and then had the scheduler forget the job.
    if status is not None and status.state != "ended":
        if finished and evidence.receipt_came_first and status.state in ("waiting", "held"):
            return because(receipt, REQUEUED, target)
        return None
    if gpus is not None and status is not None:
        receipt = {**receipt, **_made_from(status, receipt, gpus)}
        finished = status.exit_code is not None or status.signal is not None
    if status is not None and status.cause == "not_started" and evidence.untaken and evidence.log:
        return {"cause": "not_started", "message": f"{evidence.log} ({target} says: {status.reason})"}
    if status is not None and status.cancelled_by_site and evidence.untaken and not cancelling:
        said = f"{status.node} did not start it, as when a prolog fails"
        return because(receipt, Status("ended", said, "node_failure"), target)
    if status is not None and status.cause is not None:
        # The shepherd's own reason came first, unless it merely passed on the scheduler's signal.
        return (
            receipt if receipt.get("cause") not in (None, "terminated") else because(receipt, status, target)
        )
    if finished:
        killed = receipt.get("cause") == "terminated" or receipt.get("signal") == 9
        # Accounting may lag behind the listing, and only it knows why.
        return None if killed and status is None and not (cancelling or patience_spent) else receipt
    if cancelling and (status is not None or not receipt or patience_spent):
        return {**receipt, "cause": "cancelled"}
    if evidence.untaken and evidence.log:
        return {"cause": "not_started", "message": f"its shepherd did not start on the node: {evidence.log}"}
    if not patience_spent:
        return None
    if evidence.untaken and status is None:
        return {"cause": "cancelled", "message": f"it left {target} before it started, removed outside gpuce"}
    if evidence.untaken:
        message = (
            f"{target} ended it before its shepherd ran; `gpuce doctor --on {target} --probe` may tell why"
        )
        return {"cause": "not_started", "message": message}
    said = f"{target} no longer knows it" if status is None else f"it ended in {target} ({status.reason})"
    return {**receipt, "cause": "lost", "message": f"{said}, and it left no receipt"}


def because(receipt: Receipt, status: Status, target: str) -> Receipt:
    message = _CAUSES.get(status.cause or "", "{} ended it").format(target)
    return {
        **receipt,
        "cause": status.cause,
        "message": message + (f" ({status.reason})" if status.reason else ""),
    }


def _made_from(status: Status, known: Receipt, gpus: int) -> Receipt:
    started_at = status.started_at or known.get("started_at")
    made: Receipt = {"exit_code": status.exit_code, "signal": status.signal, "ended_at": status.ended_at}
    if started_at is not None:
        made |= {"started_at": started_at, "node": status.node or known.get("node"), "devices": [{}] * gpus}
        if status.ended_at is not None:
            made["seconds"] = max(status.ended_at - started_at, 0)
    return made | (status.answer or {})
