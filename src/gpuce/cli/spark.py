"""`gpuce-spark-discovery`, a resource discovery script for Apache Spark."""

from __future__ import annotations

import argparse
import json
import os
import sys

from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.model.device import FREE
from gpuce.model.errors import GpuceError


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="gpuce-spark-discovery",
        description="Print this machine's idle GPUs as Spark's JSON. Inside a gpuce job, print that job's.",
    )
    parser.add_argument("--numbers", action="store_true", help="address them by number rather than by UUID")
    parser.add_argument(
        "--gpu-vendor", choices=["nvidia", "amd", "intel", "opencl"], help="outside a job, only this vendor's"
    )
    parsed = parser.parse_args()
    try:
        inside = "GPUCE_GPU_COUNT" in os.environ
        addresses = _of_job(parsed.numbers) if inside else _idle(parsed.numbers, parsed.gpu_vendor)
    except (GpuceError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    print(json.dumps({"name": "gpu", "addresses": addresses}))
    return 0


def _of_job(numbers: bool) -> list[str]:
    count, uuids = os.environ["GPUCE_GPU_COUNT"], os.environ.get("GPUCE_GPU_UUIDS")
    if not count.isdecimal():
        raise GpuceError(f"GPUCE_GPU_COUNT is {count!r}, which is no number; leave it for gpuce to set")
    # On a batch node whose devices cannot be read, a job knows only how many it has.
    return uuids.split(",") if uuids and not numbers else [str(number) for number in range(int(count))]


def _idle(numbers: bool, vendor: str | None) -> list[str]:
    connection = SocketConnection()
    devices = connection.call(
        calls.GPUS, {"target": "local", "environ": connection.environ, "required": True}
    )
    gpus = [device for device in devices if device["kind"] == "gpu" and vendor in (None, device["vendor"])]
    idle = [device for device in gpus if device["state"] == FREE and device["held_back"] != "model"]
    addresses = [str(device["index" if numbers else "uuid"]) for device in idle]
    if len(set(addresses)) < len(addresses):
        raise GpuceError("several devices have the same number; add --gpu-vendor, or leave out --numbers")
    return addresses
