"""The step in which a job's other nodes have their shepherds."""

from __future__ import annotations

from gpuce.targets.batch import NodeLauncher

_OPTIONS = (
    '--exclude="$SLURMD_NODENAME" --nodes="$others" --ntasks="$others" --ntasks-per-node=1',
    # Without this, an `srun` or `mpirun` of the program's would wait for the step to end.
    "--overlap",
    # These overrule a site's defaults. A task fails only if it has been killed, and could not report.
    "--kill-on-bad-exit=1 --wait=0 --mpi=none --cpu-bind=none",
    "--export=ALL --job-name=gpuce",
)

LAUNCHER = NodeLauncher(
    command=" ".join(["srun", *_OPTIONS, '"$@"']),
    reads=("SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_CONF", "SLURM_CONF_SERVER"),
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
