"""Running out of memory, in the words of the libraries that jobs use. Pure."""

from __future__ import annotations

import re
from typing import NamedTuple

ON_A_GPU = re.compile(
    "|".join(
        [
            # PyTorch's allocator, and the runtime's own words as PyTorch, CuPy, Numba and others pass them on.
            r"\b(?:CUDA|HIP|XPU) out of memory",
            r"\b(?i:CUDA|HIP)\b.{0,30}: out of memory",
            r"\b(?:cudaErrorMemoryAllocation|hipErrorOutOfMemory)\b",
            r"(?:Error|Exception)\b.{0,200}\bCUDA_ERROR_OUT_OF_MEMORY",
            # TensorFlow names the allocator, which may be the host's.
            r"OOM when allocating tensor(?!.*device:CPU)",
            r"ResourceExhaustedError.{0,300}failed to allocate memory",
            # XLA, under JAX or TensorFlow.
            r"(?:RESOURCE_EXHAUSTED|Resource exhausted): +(?:Out of memory|Failed to allocate request)",
            r"Out of memory while trying to allocate [\d.]+ ?(?:[KMGT]iB|bytes)",
            # CuPy.
            r"Out of memory allocating [\d,]+ bytes \(allocated so far",
            r"\b(?:CU|HIP)(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|\bCUFFT_ALLOC_FAILED",
            r"\bCUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        ]
    )
)
ON_THE_HOST = re.compile(
    r"\b(?:_Array)?MemoryError\b|DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc"
    r"|OOM when allocating tensor|\[Errno 12\] Cannot allocate memory"
)

_SIZE = r"(\d[\d,]{0,24}(?:\.\d{1,9})?) ?([KMGT]iB|bytes|B)\b"
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
# What a process has on a card beside its allocator's memory: its context, kernels and NCCL's buffers.
_CONTEXT_BYTES = 2 << 30
# A desktop or the driver may have this much without being to blame.
_TRIFLE_BYTES = 1 << 30


class GpuShortage(NamedTuple):
    """In bytes. What the message does not say is 0."""

    # The allocation that failed, and what the process had already.
    asked: int = 0
    own: int = 0
    capacity: int = 0
    # What other processes had, if without them the allocation would have succeeded.
    taken_by_others: int = 0
    # A limit that the program had set itself.
    own_limit: int = 0

    @property
    def needed(self) -> int:
        """At the least."""
        return self.own + self.asked


def gpu_shortage(message: str) -> GpuShortage:
    def sizes(pattern: str) -> list[int]:
        found = re.findall(pattern.format(_SIZE), message)
        return [round(float(number.replace(",", "")) * _UNITS.get(unit, 1)) for number, unit in found]

    def size(*patterns: str) -> int:
        return next((one for pattern in patterns for one in sizes(pattern)), 0)

    asked = size("to allocate {}", "allocating {}", "request for {}", "Requested +: {}")
    # PyTorch 2.1 spells it "capacty".
    capacity = size("total capaci?ty of {}", "{} total capacity")
    free = size("{} (?:is )?free")
    allocated = size("{} is allocated by PyTorch", "{} already allocated", "allocated so far: {}")
    reserved = size("{} reserved in total") or allocated + size("{} is reserved by PyTorch", "{} cached")
    # In a container PyTorch does not know its own pid, and lists itself as it does the others.
    listed = [one for one in sizes(r"Process \d+ has {}") if one >= reserved]
    measured = size("this process has {}") or min(listed, default=0)
    others = capacity - free - (measured or reserved + _CONTEXT_BYTES)
    is_itemised = measured or re.search("allocated by PyTorch|already allocated", message)
    own, limit = measured or reserved, size("{} allowed", "limit set to: {}")
    return GpuShortage(
        asked,
        own,
        capacity,
        taken_by_others=others if is_itemised and others > _TRIFLE_BYTES and asked <= free + others else 0,
        own_limit=limit if reserved + asked > limit and (not capacity or asked <= free) else 0,
    )
