"""Devices as `gpus` and `top` print them."""

from __future__ import annotations

from gpuce.api.types import DeviceView
from gpuce.model.units import format_size


def card_cells(device: DeviceView) -> dict[str, str | None]:
    """By the column's title. None is unknown."""
    load, heat = device["utilization"], device["temperature"]
    sizes = [size for size in (device["memory_used_bytes"], device["memory_bytes"]) if size is not None]
    memory = "/".join(format_size(size) if size else "0" for size in sizes)
    return {
        "NODE": None if device["target"] == "local" else device["node"] or None,
        "QUEUES": ",".join(device.get("queues") or ()) or None,
        "GPU": _name(device),
        "MODEL": device["model"],
        "MEMORY": None if device["memory_bytes"] is None else memory,
        "LOAD": None if load is None else f"{load:.0%}",
        "TEMP": None if heat is None else f"{heat:.0f}C",
        "STATE": device["state"],
        "REASON": device["reason"] or "",
    }


def _name(device: DeviceView) -> str | None:
    # A service of 0.1.1 does not say.
    if device.get("slice") and device["uuid"]:
        return f"{device['index']} {device['uuid'][:12]}"
    if device["kind"] == "mic":
        return f"mic{device['index']}"
    return None if device["index"] is None else str(device["index"])
