"""What to say of a command or an option that gpuce lacks. Those of Slurm and Docker lead to its own."""

from __future__ import annotations

from collections.abc import Collection

from gpuce.model.errors import suggestion

# In each table, what gpuce has is followed by the words that others have for it.
_COMMANDS = {
    "`gpuce submit`": "sbatch qsub bsub condor_submit batch add",
    "`gpuce run`": "srun salloc",
    "`gpuce ls`": "squeue qstat bjobs condor_q ps status queue list jobs",
    "`gpuce ls --all` or `gpuce usage`": "sacct history",
    "`gpuce usage`": "sreport",
    "`gpuce users`": "sshare",
    "`gpuce gpus`": "sinfo nvidia-smi smi nodes",
    "`gpuce show` or `gpuce gpus`": "info",
    "`gpuce show`": "inspect describe seff sstat",
    "`gpuce show`, `update`, `hold` or `release`": "scontrol",
    "`gpuce top`": "stats watch",
    "`gpuce logs -f`": "tail sattach",
    "`gpuce attach`": "exec shell",
    "`gpuce forward`": "tunnel port-forward",
    "`gpuce output`": "cp",
    "`gpuce cancel`": "scancel qdel bkill condor_rm kill stop",
    "`gpuce cancel`, or `gpuce purge` for jobs that have ended": "rm remove delete del",
    "`gpuce purge`": "prune clean",
    "`gpuce suspend`": "pause",
    "`gpuce resume`": "unpause",
    "`gpuce retry`": "requeue restart rerun resubmit",
    "`gpuce update`": "qalter edit rename",
    "`gpuce --version`": "version -v -V",
}
_JOB_OPTIONS = {
    "--gpus": "--gres --gpus-per-node --gpus-per-task -G --device",
    "--gpu-mem or --mem": "--mem-per-gpu",
    "--cpus": "--cpus-per-task --cpus-per-gpu --mincpus -c",
    "--mem": "--memory --mem-per-cpu -m",
    "--time": "--walltime --time-limit --timeout",
    "--name": "--job-name",
    "--cwd": "--chdir --workdir -D",
    "--cwd, or Slurm's --native=--nodelist=NODES": "-w",
    "--stdout": "-o",
    "--stderr": "--error",
    "--stderr or --env": "-e",
    "--env or --clean-env": "--export",
    "--env-file": "--export-file",
    "--image": "--container --container-image",
    "--mount": "--volume --bind --container-mounts -v",
    "--priority": "--nice",
    "--after, --after-any or --after-each": "--dependency",
    "--after, or plain `gpuce submit`, which does not wait": "-d",
    "--retries": "--restart",
    "--resume-on or --retries": "--requeue",
    "--grace": "--stop-timeout",
    "--notify": "--mail-type --mail-user",
    "--on": "--clusters --cluster -M",
    "--nodes": "-N",
    "--tasks-per-node": "--ntasks --ntasks-per-node -n",
    "--account": "-A",
    "--qos or --queue": "-q",
    "--constraint": "-C",
    "`gpuce submit --param i=0..9`, with {i} in the command": "--array -a",
    "`gpuce submit --wait`": "-W",
    "`gpuce submit --dry-run`": "--test-only",
    "`-- sh -c 'COMMAND'`": "--wrap",
    "`gpuce hold`, once it is submitted": "--hold -H",
    "plain `gpuce run`, which gives the program your terminal": "--pty --interactive --tty -i -it -ti",
    "plain `gpuce submit`, which prints only the id, and does not wait": "--detach --parsable",
}
_OTHER_OPTIONS = {
    "--user": "-u --me",
    "--state": "--states --status --filter -t",
    "--name": "--job-name -J",
    "--watch": "--iterate -i",
    "--json": "--format",
    "--since": "--starttime -S",
    "--until": "--endtime -E",
    "-n": "--tail",
}
_ONLY_SLURMS = (
    "--exclusive --exclude --nodelist --reservation --begin --deadline --licenses --comment --no-requeue "
    "--time-min --tmp --hint --distribution --gpu-bind --gpu-freq --oversubscribe --prefer --wckey"
)
_ONLY_SUBMITS = "--param --params --commands --dry-run --wait --json"


def instead_of_command(word: str, commands: Collection[str]) -> str:
    """The end of a message, or nothing."""
    if ours := _look_up(word, _COMMANDS):
        return f"; did you mean {ours}?"
    if word.startswith("-"):
        return f"; options go after the command, as in `gpuce submit {word} ...`"
    return suggestion(word, commands)


def instead_of_option(word: str, flags: Collection[str]) -> str:
    """The end of a message, or nothing. `flags` are those of the command."""
    if "--gpus" not in flags:
        if (ours := _look_up(word, _OTHER_OPTIONS)) in flags:
            return f"; did you mean {ours}?"
    elif ours := _look_up(word, _JOB_OPTIONS) or _look_up(word[:2], _JOB_OPTIONS):
        return f"; did you mean {ours}?"
    elif word in _ONLY_SLURMS.split():
        return f"; to pass it on to Slurm, write --native={word}, with any value after another ="
    elif word in _ONLY_SUBMITS.split():
        return "; only `gpuce submit` takes it"
    elif word == "--rm":
        return "; leave it out, since a job's container is always removed"
    return suggestion(word, [flag for flag in flags if flag.startswith("--")]) if word.startswith("-") else ""


def _look_up(word: str, table: dict[str, str]) -> str | None:
    return next((ours for ours, theirs in table.items() if word in theirs.split()), None)
