"""A scheduler's builders and parsers, with no process started."""

import subprocess

from gpuce.targets.batch import Batch, JobSpec, Shell
from gpuce.targets.batch.inventory import models_for
from gpuce.targets.batch.shell import failure


def answering(replies, *about):
    """A shell whose commands answer by how they start: with an output, or (output, complaint, status)."""

    class Answering(Shell):
        def run(self, command, ok=(0,), stdin=None, text=None):
            reply = next(reply for start, reply in replies.items() if " ".join(command).startswith(start))
            stdout, stderr, status = (reply, "", 0) if isinstance(reply, str) else reply
            result = subprocess.CompletedProcess(command, status, stdout, stderr)
            if ok is not None and status not in ok:
                raise failure(result)
            return result

    return Answering({"PATH": ""}, 1, about=about)


def handover(scheduler, shell=None, size=1, **request):
    spec, settings = JobSpec(**request), scheduler.settings
    nodes = shell and scheduler.inventory(shell)
    models = models_for(spec, nodes, settings, scheduler.matches_gpu_memory, "the site")
    words = scheduler.resolve(shell, spec, models)
    shape = {"name": "job.tag", "tag": "tag", "folder": "/", "orders": [{}] * size, "variables": [{}] * size}
    return scheduler.render(Batch(spec=spec, words=words, settings=settings, **shape))


def directives(scheduler, shell=None, **request):
    lines = handover(scheduler, shell, **request).text.splitlines()
    return [line.partition(" ")[2] for line in lines[1:] if line.startswith("#")]


def brief(statuses):
    return {native_id: status.cause or status.state for native_id, status in statuses.items()}
