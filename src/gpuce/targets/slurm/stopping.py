"""Has Slurm signal the steps of a job's own `srun` commands."""

# A step is known by its srun's host and pid. So gpuce's own are left out, and no two nodes signal the same one.
_COMMAND = r"""
host=$(uname -n)
scontrol --oneliner show step "$SLURM_JOB_ID" |
sed -n "s/^StepId=\([^ ]*\) .* SrunHost:Pid=${host%%.*}\(\.[^:]*\)*:\([0-9]*\).*/\1 \3/p" | {
    steps=
    while read -r step pid; do
        case " $* " in *" $pid "*) steps="$steps $step"; echo "$pid" ;; esac
    done
    [ -z "$steps" ] || scancel --signal=TERM $steps
}
"""

TASK_STOPPER = "srun", _COMMAND
