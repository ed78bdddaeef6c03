"""`snakemake --executor gpuce`. Snakemake finds this package by its name, and looks for the names in `__all__`."""

from dataclasses import dataclass, field

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_gpuce.executor import RuleExecutor as Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    # They may be secrets, and anyone on a node can read a command line.
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    on: str | None = field(
        default=None,
        metadata={
            "help": "The target to run on, such as slurm (default: $GPUCE_TARGET, or gpuce's own default).",
            "metavar": "TARGET",
            "type": str,
        },
    )
