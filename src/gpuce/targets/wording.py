"""A request in words, for every target's messages."""

from gpuce.model.job import JobSpec
from gpuce.model.units import counted, format_size


def wanted(spec: JobSpec) -> str:
    """Such as `2 a100 GPUs with 24G each`."""
    kind = " ".join(word for word in (spec.gpu_vendor, spec.gpu_model, "GPU") if word)
    memory = f" with {format_size(spec.gpu_mem)}{' each' if spec.gpus > 1 else ''}" if spec.gpu_mem else ""
    parts = [counted(spec.gpus, kind) + memory] if spec.gpus or not spec.mics else []
    return " and ".join(parts + ([counted(spec.mics, "Xeon Phi card")] if spec.mics else []))
