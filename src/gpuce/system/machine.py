"""What this machine can tell of itself as a target."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from gpuce import __version__
from gpuce.model.traits import NodeTraits, Traits


def machine_traits() -> Traits:
    return {
        "version": __version__,
        "queues": {"": {"default_seconds": None, "most_seconds": None}},
        "nodes": {os.uname().nodename: _node()},
        "limits_cpu_time": False,
        "limits_virtual_memory": False,
        "scales_time": False,
    }


def _node() -> NodeTraits:
    node: NodeTraits = {}
    with suppress(OSError):
        packages = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/physical_package_id")
        if sockets := len({path.read_text() for path in packages}):
            node["sockets"] = sockets
    with suppress(OSError):
        sizes = re.findall(r"^(?:Mem|Swap)Total:\s*(\d+) kB", Path("/proc/meminfo").read_text(), re.M)
        node["virtual_memory_bytes"] = sum(map(int, sizes)) << 10
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        node["os_id"] = release["ID"]
        if "VERSION_ID" in release:
            node["os_version"] = release["VERSION_ID"]
    return node
