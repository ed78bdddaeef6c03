"""Computes a * x + y on each OpenCL device that the job has, and checks the result. Needs pyopencl.

Nothing here knows of gpuce, of a vendor or of a batch system: a job's devices are simply all that it sees.
"""

import sys

import numpy as np
import pyopencl as cl

KERNEL = """
__kernel void saxpy(float a, __global const float *x, __global float *y) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}
"""
SIZE = 1 << 20


def devices():
    """The GPUs and accelerators, or the CPU devices if there are no others."""
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        return []
    return [device for device in found if not device.type & cl.device_type.CPU] or found


def saxpy(device, a, x, y):
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(context, flags, hostbuf=values) for values in (x, y)]
    cl.Program(context, KERNEL).build().saxpy(queue, x.shape, None, np.float32(a), *buffers)
    result = np.empty_like(y)
    cl.enqueue_copy(queue, result, buffers[1])
    return result


def main():
    found = devices()
    if not found:
        sys.exit("no OpenCL device is visible")
    x = np.arange(SIZE, dtype=np.float32)
    y = np.ones_like(x)
    for number, device in enumerate(found):
        if not np.allclose(saxpy(device, 2, x, y), 2 * x + y):
            sys.exit(f"device {number} ({device.name}): wrong result")
        print(f"device {number} ({device.name}): {SIZE} values are correct")


if __name__ == "__main__":
    main()
