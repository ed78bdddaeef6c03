"""What a job used, in words and small charts."""

from __future__ import annotations

import sys

from gpuce.api.types import DeviceUsageView, JobView, UsageView
from gpuce.model.units import format_duration, format_size

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_CHART_WIDTH = 40
_NAMES = {"mean_utilization": "utilisation", "peak_memory_bytes": "GPU memory", "energy_joules": "energy"}


def use_rows(job: JobView) -> list[tuple[str, str | None]]:
    """For `show`."""
    usage = job["usage"]
    rows: list[tuple[str, str | None]] = [("used", _gpu_use(usage)), ("host use", _host_use(usage))]
    nodes = {gpu["uuid"]: f" of {gpu['node']}" for gpu in job["gpus"] if gpu.get("node")}
    for device in usage["devices"]:
        if device["series"]:
            rows.append((f"GPU {device['index']}{nodes.get(device['uuid'], '')}", _device_use(device)))
    if job["state"] == "running" and usage["idle_seconds"]:
        rows.append(("idle", f"for the last {format_duration(usage['idle_seconds'])}"))
    reasons: dict[str, list[str]] = {}
    for key, reason in usage["unknown"].items():
        reasons.setdefault(reason, []).append(_NAMES[key])
    rows += [("unknown", f"{', '.join(names)}: {reason}") for reason, names in reasons.items()]
    return rows + [("hint", hint) for hint in usage["hints"]]


def closing_line(job: JobView) -> str | None:
    """For the end of `run`."""
    used = _gpu_use(job["usage"])
    return used and "; ".join([f"job {job['id']} used {used}", *job["usage"]["hints"][:1]])


def chart(series: list[int | None], bars: str = _BARS) -> str:
    """Per cent over time. The lowest bar is kept for idleness, and a gap is time that was not measured."""
    size = -(-len(series) // _CHART_WIDTH)
    drawn = ""
    for start in range(0, len(series), size):
        known = [value for value in series[start : start + size] if value is not None]
        drawn += bars[-(-sum(known) * (len(bars) - 1) // (100 * len(known)))] if known else " "
    return drawn


def _gpu_use(usage: UsageView) -> str | None:
    if not usage["gpu_seconds"]:
        return None
    return _listed(f"{format_duration(usage['gpu_seconds'])} of GPU time", *_readings(usage))


def _host_use(usage: UsageView) -> str:
    seconds, memory = usage["cpu_seconds"], usage["host_memory_bytes"]
    return _listed(
        seconds is not None and f"{format_duration(seconds)} of CPU time",
        memory and f"{format_size(memory)} of memory at most",
    )


def _device_use(device: DeviceUsageView) -> str:
    bars = _BARS if (sys.stdout.encoding or "").lower().startswith("utf") else _ASCII_BARS
    return f"{chart(device['series'] or [], bars)}  " + _listed(
        f"mean {device['mean_utilization'] or 0:.0%}",
        f"peak {device['peak_utilization']:.0%}",
        device["peak_memory_bytes"] and format_size(device["peak_memory_bytes"]),
    )


def _readings(usage: UsageView) -> list[object]:
    mean, memory, joules = usage["mean_utilization"], usage["peak_memory_bytes"], usage["energy_joules"]
    return [
        mean is not None and f"{mean:.0%} busy",
        memory and f"{format_size(memory)} of GPU memory at most",
        joules and (f"{joules / 3.6e6:,.1f} kWh" if joules >= 3.6e6 else f"{joules / 3600:.3g} Wh"),
    ]


def _listed(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)
