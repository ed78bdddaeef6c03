"""One receipt for all of a job's nodes. Pure."""

from __future__ import annotations

from collections.abc import Sequence

from gpuce.model.attempt import DeviceUse, Receipt, SpecJson
from gpuce.shepherd.nodes.wire import NodeNews

# With more, the devices' series would make a receipt too long to be read.
_MOST_SERIES = 256
_MOST_WARNINGS = 10


def use_of_all(own: Receipt, others: Sequence[NodeNews], spec: SpecJson) -> Receipt:
    """The first node's devices come first. Host memory is the most on any node, as `--mem` is for each."""
    receipts = [own, *(other.get("receipt", {}) for other in others)]
    names = [own.get("node"), *(other.get("name") for other in others)]
    # The scheduler holds a node's devices for the job, even if that node has not got as far as naming them.
    unnamed = [DeviceUse(kind="gpu")] * spec.get("gpus", 1) + [DeviceUse(kind="mic")] * spec.get("mics", 0)
    devices: list[DeviceUse] = [
        {**device, "node": name}
        for name, receipt in zip(names, receipts)
        for device in receipt.get("devices", unnamed)
    ]
    for device in devices[_MOST_SERIES:]:
        device.pop("series", None)
    return {
        "devices": devices,
        "cpu_seconds": round(sum(receipt.get("cpu_seconds") or 0 for receipt in receipts), 6),
        "host_memory_bytes": max(receipt.get("host_memory_bytes") or 0 for receipt in receipts) or None,
    }


def warnings_of(others: Sequence[NodeNews]) -> list[str]:
    """Each once, however many nodes have it."""
    found: dict[str, str] = {}
    for other in others:
        for warning in other.get("receipt", {}).get("warnings", ()):
            found.setdefault(warning, _on(other.get("name"), warning))
    return list(found.values())[:_MOST_WARNINGS]


def answers_of(others: Sequence[NodeNews]) -> Receipt:
    """Of several results, that of the lowest rank counts."""
    answers: Receipt = {}
    for receipt in (other.get("receipt", {}) for other in reversed(others)):
        if "result" in receipt:
            answers["result"] = receipt["result"]
        if receipt.get("done"):
            answers["done"] = True
        if receipt.get("warned"):
            answers["warned"] = True
    return answers


def ending_of(failed: NodeNews) -> Receipt:
    """The job's, from the node that failed first."""
    name, receipt = failed.get("name"), failed.get("receipt", {})
    if "ended" not in failed:
        receipt = {"cause": "shepherd_failure", "message": f"it failed on {name}, which then gave no answer"}
    return {
        "cause": receipt.get("cause"),
        "message": (message := receipt.get("message")) and _on(name, message),
        "exit_code": receipt.get("exit_code"),
        "signal": receipt.get("signal"),
        "failed_on": name,
    }


def _on(node: str | None, text: str) -> str:
    return text if f"on {node}" in text else f"on {node}, {text}"
