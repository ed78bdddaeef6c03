"""The step in which a job's other nodes have their shepherds."""

from __future__ import annotations

from gpuce.targets.batch import Batch, NodeLauncher
from gpuce.targets.slurm import request

_OPTIONS = (
    '--exclude="$SLURMD_NODENAME" --nodes="$others" --ntasks="$others" --ntasks-per-node=1',
    # Without this, an `srun` or `mpirun` of the program's would wait for the step to end.
    "--overlap",
    # These overrule a site's defaults. A task fails only if it has been killed, and could not report.
    "--kill-on-bad-exit=1 --wait=0 --mpi=none --cpu-bind=none",
    "--export=ALL --job-name=gpuce",
)
# A step inherits these from its job. They would give this one only a task's GPUs, or more than its nodes have.
_NOT_BY_NODE = {"gpus", "gpus-per-task", "gpus-per-socket", "ntasks-per-gpu", "tres-per-task"}
_AS_MANY_AS_HERE = "${SLURM_GPUS_ON_NODE:+--gres=gpu:$SLURM_GPUS_ON_NODE}"


def _command(*more: str) -> str:
    return " ".join(["srun", *_OPTIONS, *more, '"$@"'])


LAUNCHER = NodeLauncher(
    command=_command(),
    reads=("SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_GPUS_ON_NODE", "SLURM_CONF", "SLURM_CONF_SERVER"),
    count_variable="SLURM_JOB_NUM_NODES",
    task_variable="SLURM_PROCID",
    address_variable="SLURM_LAUNCH_NODE_IPADDR",
    node_variables=(
        *("SLURMD_NODENAME", "SLURM_TOPOLOGY_ADDR", "SLURM_TOPOLOGY_ADDR_PATTERN", "SLURM_TASK_PID"),
        *("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE"),
        *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
    ),
    rank_variables=("SLURM_NODEID", "SLURM_PROCID"),
)


def ask_for_gpus_by_node(batch: Batch) -> None:
    if batch.spec.each_node and request.options(batch.spec, {}).keys() & _NOT_BY_NODE:
        for order in batch.orders:
            order["allocation"]["node_launcher"]["command"] = _command(_AS_MANY_AS_HERE)
