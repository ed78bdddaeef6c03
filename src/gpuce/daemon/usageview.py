"""The `usage` of a job's JSON: its receipts summed up, with what its owner might learn from them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

from gpuce.api.types import DeviceUsageView, UsageView
from gpuce.model.attempt import DeviceUse, Receipt
from gpuce.model.job import JobSpec, StoredJob
from gpuce.model.units import counted, format_duration, format_size
from gpuce.model.usage import IDLE, READINGS
from gpuce.store.usage import holdings_of

_Number = TypeVar("_Number", int, float)
_NO_METER = "no reading of it was saved"
# Less than this is too little to go on.
_HINT_SECONDS = 2
_LOW_UTILIZATION = 0.3


def usage_view(job: StoredJob, receipts: Sequence[Receipt]) -> UsageView:
    """The totals are over all attempts. The devices, idle time and hints are the latest attempt's."""
    started = [receipt for receipt in receipts if receipt.get("started_at") is not None]
    every = [device for receipt in started for device in receipt.get("devices", [])]
    last: Receipt = started[-1] if started else {}
    latest, running = last.get("devices", []), last.get("ended_at") is None
    idle = [device.get("idle_seconds") for device in latest]
    view: UsageView = {
        "gpu_seconds": _total(
            _seconds(receipt) * sum(held.devices for held in holdings_of(job, receipt)) for receipt in started
        ),
        "mean_utilization": _mean(every),
        "peak_memory_bytes": _peak(device.get("peak_memory_bytes") for device in every),
        "energy_joules": _total(device.get("energy_joules") for device in every),
        "cpu_seconds": _total(receipt.get("cpu_seconds") for receipt in receipts),
        "peak_utilization": _peak(device.get("peak_utilization") for device in every),
        "host_memory_bytes": _peak(receipt.get("host_memory_bytes") for receipt in started),
        "idle_seconds": min(seconds or 0 for seconds in idle) if idle and None not in idle else None,
        "devices": [_device_view(device, _seconds(last)) for device in latest],
        "hints": hints(job.spec, latest, running),
        "unknown": {},
    }
    unread = view["devices"][0]["unknown"] if latest else {}
    wanted = started and (job.spec.gpus or job.spec.mics)
    view["unknown"] = {
        key: unread.get(key, _NO_METER) for key in READINGS if wanted and view.get(key) is None
    }
    return view


def hints(spec: JobSpec, devices: Sequence[DeviceUse], running: bool) -> list[str]:
    """Only what the readings of every device bear out."""
    if not devices or any(device.get("measured_seconds", 0) < _HINT_SECONDS for device in devices):
        return []
    found = []
    so_far = " so far" * running
    used = [device for device in devices if (device.get("peak_utilization") or 0) > IDLE]
    if len(used) < len(devices):
        found.append(f"asked for {counted(len(devices), 'GPU')} and used {len(used) or 'none'}{so_far}")
    mean, shared = _mean(used), "share" in devices[0]
    if mean is not None and mean < _LOW_UTILIZATION and not shared:
        its = "its GPU was" if len(used) == 1 else "its GPUs were"
        found.append(
            f"{its} busy only {mean:.0%} of the time{so_far}; is it waiting for data or for the CPU?"
        )
    memories = [device.get("peak_memory_bytes") for device in devices]
    if used and spec.gpu_mem and None not in memories and (peak := _peak(memories)):
        asked = f"asked for {format_size(spec.gpu_mem)} of GPU memory and used {format_size(peak)}{so_far}"
        if peak < spec.gpu_mem / 3 or (shared and peak > spec.gpu_mem):
            found.append(asked)
    idle = min(device.get("idle_seconds") or 0 for device in devices)
    if used and not running and idle >= max(600, devices[0]["measured_seconds"] / 4):
        found.append(f"it did nothing on a GPU for its last {format_duration(idle)}")
    return found


def _device_view(device: DeviceUse, seconds: float) -> DeviceUsageView:
    unknown = device.get("unknown", {key: _NO_METER for key in READINGS if device.get(key) is None})
    return {
        "seconds": round(seconds, 6),
        "index": device.get("index"),
        "uuid": device.get("uuid"),
        "share": device.get("share"),
        "measured_seconds": device.get("measured_seconds"),
        "mean_utilization": device.get("mean_utilization"),
        "peak_utilization": device.get("peak_utilization"),
        "peak_memory_bytes": device.get("peak_memory_bytes"),
        "energy_joules": device.get("energy_joules"),
        "idle_seconds": device.get("idle_seconds"),
        "series": device.get("series"),
        "series_seconds": device.get("series_seconds"),
        "unknown": unknown,
    }


def _seconds(receipt: Receipt) -> float:
    if receipt.get("ended_at") is None and (started_at := receipt.get("started_at")) is not None:
        return max(time.time() - started_at, 0)
    return receipt.get("seconds") or 0


def _mean(devices: Sequence[DeviceUse]) -> float | None:
    measured = sum(device.get("measured_seconds", 0) for device in devices)
    used = sum(
        device.get("measured_seconds", 0) * (device.get("mean_utilization") or 0) for device in devices
    )
    return round(used / measured, 4) if measured else None


def _peak(values: Iterable[_Number | None]) -> _Number | None:
    return max((value for value in values if value is not None), default=None)


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 6) if known else None
