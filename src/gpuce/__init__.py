"""Run jobs on GPUs that are really idle. The names in `__all__` are the Python API."""

from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Client", "Executor", "Gpu", "GpuceError", "Job", "JobFailed", "JobFuture",
    "JobOptions", "Logs", "Refused", "Usage",
]  # fmt: skip


if TYPE_CHECKING:
    from gpuce.client import Client, Gpu, GpuceError, Job, JobOptions, Logs, Refused, Usage
    from gpuce.client.executor import Executor, JobFailed, JobFuture
else:

    def __getattr__(name):
        # Loaded on demand: the quick commands and the shepherd import this package too.
        if name not in __all__:
            raise AttributeError(f"module 'gpuce' has no attribute {name!r}")
        if name == "JobOptions":  # Hydra's launcher needs it whenever Hydra starts.
            from gpuce.api.options import JobOptions

            return JobOptions
        from gpuce import client

        if name in client.__all__:
            return getattr(client, name)
        from gpuce.client import executor

        return getattr(executor, name)
