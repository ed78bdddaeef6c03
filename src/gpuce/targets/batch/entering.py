"""The command that reaches the door of a batch job."""

from __future__ import annotations

import shlex

from gpuce.api.types import Entrance
from gpuce.model.job import StoredJob
from gpuce.system import door
from gpuce.targets.batch import launch
from gpuce.targets.batch.attempts import ScheduledAttempt
from gpuce.targets.batch.cluster import Cluster


async def entrance_of(cluster: Cluster, job: StoredJob, name: str) -> Entrance | None:
    if (native_id := job.native_id) is None:
        return None
    settings = cluster.settings
    folder = cluster.batch_folder(ScheduledAttempt(job, cluster.site))
    # It finds the node's Python just as the job's own script did.
    script = launch.script((), door.ENTER + name, "$1", settings.python, settings.setup)
    interpreter = shlex.split(script.partition("\n")[0].removeprefix("#!"))

    def ask() -> Entrance | None:
        scheduler, shell = cluster.session_of(job.submission)
        if (words := scheduler.entry(shell, native_id)) is None:
            return None
        command = [*words, *interpreter, "-c", script, "gpuce", folder]
        return {"name": name, "command": command, "environ": dict(shell.environ)}

    return await cluster.ask_for(job, ask)
