"""The program that the tests put on a card. It calls CUDA's driver itself, so it needs no toolkit.

    load.py look                            prints what CUDA shows it
    load.py KIND BYTES NAME [SECONDS]       takes that much of the first card's memory, and then works

The kinds of work are `hold` (none), `burn` (long kernels) and `launch` (empty kernels, as fast as it can).
Once it is on the card, it writes NAME.json. It ends when there is a file NAME.stop, or after SECONDS.
"""

import ctypes
import json
import os
import sys
import time
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from itertools import pairwise
from pathlib import Path

NO_DEVICE = 100
# For each kind of work, the kernels between two waits, and the nanoseconds that each takes.
WORK = {"hold": (0, 0), "burn": (4, 50_000_000), "launch": (200, 0)}
SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 %now, %length, %end;
    .reg .pred %early;
    ld.param.u64 %length, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %now, %length;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra AGAIN;
    ret;
}
"""
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments, excused=None):
    if (error := getattr(cuda, name)(*arguments)) not in (0, excused):
        sys.exit(f"{name} failed with CUDA error {error}")
    return error


def make(kind, name, *arguments):
    """For the calls that put their result in their first argument."""
    result = kind()
    call(name, byref(result), *arguments)
    return result


def cards():
    if call("cuInit", 0, excused=NO_DEVICE):
        return []
    devices = [make(c_int, "cuDeviceGet", n) for n in range(make(c_int, "cuDeviceGetCount").value)]
    return [f"GPU-{uuid.UUID(bytes=bytes(make(c_uint64 * 2, 'cuDeviceGetUuid', one)))}" for one in devices]


def driver_files():
    mapped = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    opened = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    names = "libcuda.", "libcuda_", "libnvidia-", "libnvdx", "libdxcore"
    return {
        "libraries": sorted(path for path in mapped if os.path.basename(path).startswith(names)),
        "nodes": sorted(path for path in opened if path.startswith(("/dev/nvidia", "/dev/dri/", "/dev/dxg"))),
    }


def work(kind, size, name, seconds=300):
    seen = cards()
    call("cuCtxSetCurrent", make(c_void_p, "cuDevicePrimaryCtxRetain", make(c_int, "cuDeviceGet", 0)))
    if int(size):
        make(c_uint64, "cuMemAlloc_v2", c_size_t(int(size)))
    spin = make(c_void_p, "cuModuleGetFunction", make(c_void_p, "cuModuleLoadData", SPIN), b"spin")
    kernels, nanoseconds = WORK[kind][0], c_uint64(WORK[kind][1])
    parameters = (c_void_p * 1)(ctypes.addressof(nanoseconds))

    def step():
        for _ in range(kernels):
            call("cuLaunchKernel", spin, 1, 1, 1, 32, 1, 1, 0, None, parameters, None)
        call("cuCtxSynchronize") if kernels else time.sleep(0.02)

    step()
    Path(f"{name}.new").write_text(json.dumps({"pid": os.getpid(), "cards": seen, **driver_files()}))
    os.rename(f"{name}.new", f"{name}.json")
    times = [time.monotonic()]
    while times[-1] < times[0] + float(seconds) and not os.path.exists(f"{name}.stop"):
        step()
        times.append(time.monotonic())
    slowest = max((after - before for before, after in pairwise(times)), default=0)
    return {"kernels": kernels * (len(times) - 1), "slowest_step_ms": round(1000 * slowest, 1)}


if __name__ == "__main__":
    print(json.dumps(cards() if sys.argv[1] == "look" else work(*sys.argv[1:])))
