"""Run jobs on GPUs that are really idle. The names in `__all__` are the Python API."""

from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["Client", "Gpu", "GpuceError", "Job", "JobOptions", "Logs", "Refused", "Usage"]


if TYPE_CHECKING:
    from gpuce.client import Client, Gpu, GpuceError, Job, JobOptions, Logs, Refused, Usage
else:

    def __getattr__(name):
        # Loaded on demand: the quick commands and the shepherd import this package too.
        if name not in __all__:
            raise AttributeError(f"module 'gpuce' has no attribute {name!r}")
        from gpuce import client

        return getattr(client, name)
