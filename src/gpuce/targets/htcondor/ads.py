"""What the ClassAds of HTCondor's jobs and slots mean. Pure."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gpuce.targets.batch import Card, Node, Status, Unreadable
from gpuce.targets.batch.shell import unexpected

# ClassAd names ignore case, so the keys are in lower case.
Ad = dict[str, Any]

JOB_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,NumJobStarts,RemoteHost,LastRemoteHost,JobCurrentStartDate,"
    "LastRejMatchReason,HoldReason,HoldReasonCode,RemoveReason,ExitCode,ExitSignal,CompletionDate,"
    "EnteredCurrentStatus,RequestGPUs,GPUsProvisioned,AssignedGPUs,CpusProvisioned,JobBatchName,Iwd,"
    "NumShadowStarts,ShouldTransferFiles"
)
SLOT_ATTRIBUTES = "Name,Machine,State,TotalSlotCpus,TotalSlotMemory"

_IDLE, _RUNNING, _REMOVED, _COMPLETED, _HELD, _TRANSFERRING, _SUSPENDED = range(1, 8)
# Hold codes of a job that will never start as it is: a file or folder is amiss, or no process could be made.
_CANNOT_START = {6, 7, 8, 9, 10, 13, 14, 32}
_CAUSE_OF_HOLD = {34: "oom", 46: "timeout", 47: "timeout"}
_OUT_OF_SERVICE = {"Owner": "its machine takes no jobs at present", "Drained": "its machine is being drained"}


def parse(listing: str) -> list[Ad]:
    """From `-json`, which prints nothing at all for no ads."""
    with suppress(ValueError, AttributeError):
        if isinstance(listed := json.loads(listing.strip() or "[]"), list):
            return [{name.lower(): value for name, value in ad.items()} for ad in listed]
    raise unexpected("HTCondor", listing)


def statuses(listing: str) -> dict[str, Status]:
    """The history has the latest first, and that one counts if an id has been used again."""
    try:
        listed = reversed(parse(listing))
        return {f"{ad['clusterid']}.{ad['procid']}": _with_use(_status(ad), ad) for ad in listed}
    except KeyError as missing:
        raise Unreadable(f"HTCondor listed a job without its {missing}") from None


def _status(ad: Ad) -> Status:
    # With no shared folder, a job that was sent to a slot counts as started.
    sent = ad.get("shouldtransferfiles") != "NO" and ad.get("numshadowstarts")
    state, started = ad["jobstatus"], ad.get("numjobstarts") or sent
    node = (_text(ad, "remotehost") or _text(ad, "lastremotehost")).rpartition("@")[2] or None
    # A job that was removed or held keeps its slot until its processes are gone.
    leaving = state in (_REMOVED, _HELD) and "remotehost" in ad
    if state in (_RUNNING, _TRANSFERRING) or leaving:
        return Status("running", node=node)
    if state == _SUSPENDED:
        return Status("suspended", node=node)
    if state == _COMPLETED:
        return Status(
            "ended", "completed", node=node, exit_code=_whole(ad, "exitcode"), signal=_whole(ad, "exitsignal")
        )
    if state == _REMOVED:
        reason = _text(ad, "removereason") or "removed"
        return Status("ended", reason, "timeout" if "PeriodicRemove" in reason else "cancelled", node)
    if state == _HELD:
        reason, code = _text(ad, "holdreason") or "held", _whole(ad, "holdreasoncode") or 0
        if code in _CANNOT_START:
            return Status("ended", reason, "not_started", node, parked=True)
        if started:
            # A site's own policy has no code for memory.
            cause = _CAUSE_OF_HOLD.get(code, "oom" if re.search("memory", reason, re.I) else "preempted")
            return Status("ended", f"held while it ran: {reason}", cause, node, parked=True)
        return Status("held", reason)
    if state == _IDLE and started:
        return Status("ended", "evicted from its slot", "preempted", node, parked=True)
    if state == _IDLE:
        return Status("waiting", _text(ad, "lastrejmatchreason").strip() or None)
    return Status("unknown")


def _with_use(status: Status, ad: Ad) -> Status:
    """A slot may have more GPUs than were asked for, and the job's owner can edit what was."""
    ran = status.node is not None and status.state not in ("waiting", "held")
    counts = [_whole(ad, "requestgpus")]
    if ran:
        counts += [_whole(ad, "gpusprovisioned"), len(_names(ad.get("assignedgpus"))) or None]
    ended_at = _whole(ad, "completiondate") or _whole(ad, "enteredcurrentstatus")
    return replace(
        status,
        started_at=_whole(ad, "jobcurrentstartdate") if ran else None,
        ended_at=ended_at if ran and status.state == "ended" else None,
        gpus=max((count for count in counts if count is not None), default=None),
        cpus=_whole(ad, "cpusprovisioned"),
        label=f"{_text(ad, 'jobbatchname')} {_text(ad, 'iwd')}".strip(),
    )


def _whole(ad: Ad, name: str) -> int | None:
    """An attribute may be an expression, or anything else that the job's owner has put there."""
    value = ad.get(name)
    return int(value) if isinstance(value, int | float) and 0 <= value < 1 << 32 else None


def _text(ad: Ad, name: str) -> str:
    return value if isinstance(value := ad.get(name), str) else ""


def node(slot: Ad) -> Node:
    """A job must fit in one slot, so a machine that is divided into fixed slots is several nodes."""
    try:
        return Node(
            name=slot["machine"],
            cards=[_card(slot, name) for name in _names(slot.get("assignedgpus"))],
            cpus=int(slot["totalslotcpus"]),
            memory_bytes=int(slot["totalslotmemory"]) << 20,
            down=_OUT_OF_SERVICE.get(slot["state"]),
        )
    except KeyError as missing:
        raise Unreadable(f"HTCondor listed a slot without its {missing}") from None


def _card(slot: Ad, name: str) -> Card:
    attribute = "gpus_" + re.sub(r"\W", "_", name.lower())
    facts = {key.lower(): value for key, value in slot.get(attribute, {}).items()}
    if slot.get("partitionableslot"):
        free = f"/expr({attribute})/" in [str(entry).lower() for entry in slot.get("availablegpus", ())]
    else:
        free = slot["state"] not in ("Matched", "Claimed", "Preempting")
    detected = _names(slot.get("detectedgpus"))
    megabytes, uuid = facts.get("globalmemorymb"), facts.get("deviceuuid")
    return Card(
        model=facts.get("devicename"),
        memory_bytes=megabytes and int(megabytes) << 20,
        state="free" if free else "allocated",
        reason=None if free else "held by an HTCondor job",
        index=detected.index(name) if name in detected else None,
        uuid=uuid and (uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"),
    )


def _names(listed: object) -> list[str]:
    return listed.replace(",", " ").split() if isinstance(listed, str) else []
