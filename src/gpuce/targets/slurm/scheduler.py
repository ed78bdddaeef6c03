"""Slurm, as the batch runner sees it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gpuce.model.traits import Traits
from gpuce.targets.batch import (
    Assignment,
    Batch,
    CommandFailed,
    Handover,
    JobSpec,
    Node,
    Origin,
    Refused,
    Scheduler,
    Shell,
    Status,
    Unreadable,
)
from gpuce.targets.slurm import deadline, eachnode, entering, judging, listings, nodes, request, site
from gpuce.targets.slurm.commands import UNREACHED, config, on, plain
from gpuce.targets.slurm.exported import write_exported
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.stopping import TASK_STOPPER

_T = TypeVar("_T")

_SITE_SECONDS = 60
# In a batch's folder, if it was sent to clusters by name.
_CLUSTERS = "clusters"
# Options of srun that modules and users export. They say nothing of the job around a submitter.
_PREFERENCES = (
    *("SLURM_MPI_TYPE", "SLURM_HINT", "SLURM_EXACT", "SLURM_OVERLAP", "SLURM_KILL_BAD_EXIT"),
    *("SLURM_EXPORT_ENV", "SLURM_LABELIO", "SLURM_UNBUFFEREDIO", "SLURM_TIME_FORMAT"),
    *("SLURM_PMIX_DIRECT_", "SLURM_PMIX_TIMEOUT"),
)


class Slurm(Scheduler):
    Settings = SlurmSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "share", "mics", "cpus", "mem", "time", "nodes", "tasks_per_node"}
        | {"each_node", "priority", "queue", "account", "qos", "constraint", "native"}
    )
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})
    programs = ("sbatch", "squeue", "scancel", "scontrol")
    job_variables = ("SLURM_", "SLURMD_", "SRUN_CPUS_PER_TASK")
    site_variables = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    max_array = 1000
    throttles_arrays = True
    matches_nodes = True
    transient = f"Batch job submission failed: {UNREACHED}"
    full = r"(Max|Grp)SubmitJob"
    without_gpus = 'set `gres` to the site\'s name for them, or to "" if it gives whole nodes'
    answers_root = True
    lists_many_users = True
    assignment = Assignment(share_variable="SLURM_SHARDS_ON_NODE", node_variable="SLURMD_NODENAME")
    node_launcher = eachnode.LAUNCHER
    task_stopper = TASK_STOPPER
    starts_bare = True
    sets_time_limits = True
    enters_jobs = True
    # The number of an array's last task is also that of the whole array.
    limit_command = (
        "squeue --noheader --all --format='%l %M' "
        '--jobs="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"'
    )

    def __init__(self, settings: SlurmSettings) -> None:
        super().__init__(settings)
        self.counts_gpus = bool(settings.gres)
        # What each cluster last told each user, and when.
        self._sites: dict[tuple[object, ...], tuple[float, site.SlurmSite]] = {}

    def inventory(self, shell: Shell) -> list[Node] | None:
        return nodes.inventory(shell, self.settings)

    def traits(self, shell: Shell) -> Traits:
        return nodes.traits(shell)

    def users_variables(self, environ: Mapping[str, str]) -> list[str]:
        in_a_job = "SLURM_JOB_ID" in environ or "SLURM_JOBID" in environ
        return [name for name in environ if name.startswith(_PREFERENCES if in_a_job else self.job_variables)]

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        if spec.priority > 0:
            raise Refused("Slurm lets users only lower a priority; give the other jobs a negative one")
        if spec.share and spec.gpus != 1:
            raise Refused("Slurm gives a job shards of one card, so --share needs --gpus 1")
        if shell is None:
            return dict(judging.unchecked(spec, self.settings, self.target))
        return self._judged(shell, spec, lambda judge: dict(judge.words()))

    def longest_time(self, shell: Shell, spec: JobSpec) -> float | None:
        return self._judged(shell, spec, judging.Judge.longest_time)

    def _judged(self, shell: Shell, spec: JobSpec, ask: Callable[[judging.Judge], _T]) -> _T:
        clusters = request.options(spec, shell.environ).get("clusters", "")
        key = shell.user.uid, clusters, *map(shell.environ.get, self.site_variables)
        self._sites = {
            key: one for key, one in list(self._sites.items()) if time.monotonic() < one[0] + _SITE_SECONDS
        }
        if known := self._sites.get(key):
            # A refusal must not rest on an old list.
            with suppress(Refused):
                return ask(judging.Judge(shell, known[1], spec, self.settings, self.target))
        fresh = site.read(shell, clusters, self.settings)
        self._sites[key] = time.monotonic(), fresh
        return ask(judging.Judge(shell, fresh, spec, self.settings, self.target))

    def render(self, batch: Batch) -> Handover:
        return request.render(batch, self.settings)

    def prepare(self, shell: Shell, batch: Batch) -> None:
        write_exported(shell, batch)
        deadline.tell_shepherds(batch, shell.environ)
        eachnode.ask_for_gpus_by_node(batch)
        if clusters := batch.words.get("clusters"):
            Path(batch.folder, _CLUSTERS).write_text(clusters)

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        return super().submit(request.for_sbatch(shell, batch.spec), batch, handover)

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not (match := re.search(r"^(\d+)(?:;(\S+))?\s*$", reply, re.M)):
            raise Unreadable(f"sbatch printed no job id: {reply.strip()!r}")
        return listings.task_ids(match[1], size, match[2] or "")

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        if not shell.about:
            file = Path(shell.cwd, _CLUSTERS)
            return listings.find(shell, name, size, file.read_text() if file.is_file() else "")
        # The system daemon does not go by the owner's files. Only a site with accounting has other clusters.
        found = listings.find(shell, name, size, "")
        with suppress(CommandFailed):
            found = found or listings.find(shell, name, size, "all")
        return found

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        return listings.find_ended(shell, name, size, config(shell, "").get("ClusterName", ""))

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return listings.status(shell, ids, self.settings.gres)

    def expected_start(self, shell: Shell, native_id: str) -> float | None:
        return listings.expected_start(shell, native_id)

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        return listings.history(shell, ids, self.settings.gres)

    def origins(self, shell: Shell, statuses: Mapping[str, Status]) -> dict[str, Origin]:
        """The label of a job that squeue lists has its script's path."""
        return listings.origins(shell, [job for job, status in statuses.items() if status.state == "ended"])

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        for cluster, jobs in listings.by_cluster(ids).items():
            if verb == "cancel":
                plain(shell)("scancel", *on(cluster), "--quiet", *jobs)
            else:
                plain(shell)("scontrol", *on(cluster), "uhold" if verb == "hold" else verb, ",".join(jobs))

    def entry(self, shell: Shell, native_id: str) -> list[str] | None:
        return entering.step_in(shell, native_id, self.site_variables)

    def set_time_limit(self, shell: Shell, ids: Sequence[str], seconds: float) -> None:
        limit = f"TimeLimit={request.clock(seconds)}"
        for cluster, jobs in listings.by_cluster(ids).items():
            try:
                plain(shell)("scontrol", *on(cluster), "update", f"JobId={','.join(jobs)}", limit)
            except CommandFailed as error:
                if "permission denied" not in str(error).lower():
                    raise
                raise Refused("only Slurm's operators can raise the time limit of a running job") from None
