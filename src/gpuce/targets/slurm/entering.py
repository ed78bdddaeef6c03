"""A step beside a running job."""

from __future__ import annotations

from collections.abc import Collection

from gpuce.targets.batch import Shell
from gpuce.targets.slurm.commands import on, plain

_OPTIONS = (
    *("--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--gres=none", "--mpi=none"),
    # Otherwise Slurm holds output back until a line ends.
    "--unbuffered",
    *("--quiet", "--chdir=/", "--export=PATH,HOME,USER,LOGNAME", "--job-name=gpuce-enter"),
)


def step_in(shell: Shell, native_id: str, site_variables: Collection[str]) -> list[str] | None:
    job, _, cluster = native_id.partition(";")
    # srun needs a task's own number. Given the array's, it would enter the last task.
    listing = plain(shell)(
        "squeue", *on(cluster), "--noheader", "--all", "--array", f"--jobs={job}", "--format=%i %T %A %B"
    )
    rows = [row for row in map(str.split, listing.splitlines()) if row[:2] == [job, "RUNNING"]]
    if not rows:
        return None
    _, _, number, node = rows[0]
    # A user's own settings for srun may label or redirect its streams.
    unset = [
        word
        for name in shell.environ
        if name.startswith(("SLURM_", "SRUN_")) and name not in site_variables
        for word in ("-u", name)
    ]
    return ["env", *unset, "srun", *on(cluster), f"--jobid={number}", f"--nodelist={node}", *_OPTIONS]
