"""What the stand-ins share: a queue in a file, and a process that runs each job. There is no server."""

import contextlib
import fcntl
import json
import os
import signal
import sys
import time

ROOT = os.path.abspath(__file__ + "/../../../..")
NODE = {"gpus": 2, "cpus": 8, "features": ["k80"]}


class Rejected(Exception):
    def __init__(self, message, status):
        self.message, self.status = message, status


class Job:
    """A job, or one task of an array. `held` is the GPU indices that it has on each of its nodes."""

    task, throttle, state, gpus, cpus, nodes, features, seconds = 0, None, "waiting", 0, 1, 1, (), None
    held = pid = exit = cause = submitted_at = started_at = ended_at = None
    uid = 0

    def __init__(self, **fields):
        vars(self).update(fields)


class Cluster:
    """A subclass has a method for each of its `programs`, which returns the exit status or None."""

    programs = ()

    def __init__(self, folder):
        self.folder = str(folder)

    # For tests.

    def install(self, **site):
        """Returns the variables under which its commands are found."""
        os.makedirs(f"{self.folder}/bin")
        kind = type(self)
        for program in (*self.programs, "run-job"):
            with open(f"{self.folder}/bin/{program}", "w") as file:
                file.write(
                    f"#!{os.path.realpath(sys.executable)} -IS\nimport sys\nsys.path.append({ROOT!r})\n"
                    f"from {kind.__module__} import {kind.__name__}\n{kind.__name__}({self.folder!r}).main()\n"
                )
            os.chmod(file.name, 0o755)
        with open(f"{self.folder}/state", "w") as file:
            json.dump({"site": {"nodes": {"node01": NODE}, "history": True, **site}, "jobs": []}, file)
        return {"PATH": f"{self.folder}/bin:/usr/bin:/bin"}

    @contextlib.contextmanager
    def opened(self):
        """`site` and `jobs` may be read and changed. Afterwards, whatever fits is started."""
        with open(os.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with open(f"{self.folder}/state") as file:
                state = json.load(file)
            self.site, self.jobs = state["site"], [Job(**fields) for fields in state["jobs"]]
            yield self
            self._schedule()
            with open(f"{self.folder}/draft", "w") as file:
                json.dump({"site": self.site, "jobs": [vars(job) for job in self.jobs]}, file)
            os.chmod(file.name, 0o644)
            os.rename(file.name, f"{self.folder}/state")

    def share(self):
        """Lets every user run its commands. A job is then started only by a command of its owner's."""
        with self.opened():
            self.site["shared"] = True
        os.chmod(self.folder, 0o777)
        os.chmod(f"{self.folder}/lock", 0o666)

    def busy(self):
        with self.opened():
            return [job for job in self.jobs if job.state in ("running", "suspended")]

    # For subclasses.

    def variables(self, job):
        """What the scheduler adds to a job's environment."""
        return {}

    def admit(self, count):
        """Applies the site's `refusal` of every job, its `limit` on unfinished ones, and its `greeting`."""
        if "refusal" in self.site:
            raise Rejected(self.refusal.format(self.site["refusal"]), 1)
        if count + sum(job.state != "ended" for job in self.jobs) > self.site.get("limit", float("inf")):
            raise self.over_limit()
        if "greeting" in self.site:
            print(self.site["greeting"])

    def enqueue(self, script, tasks=(0,), **fields):
        self.admit(len(tasks))
        number = 1 + max((job.number for job in self.jobs), default=0)
        with open(f"{self.folder}/script.{number}", "w") as file:
            file.write(script)
        fields["submitted_at"] = time.time()
        self.jobs += [
            Job(number=number, task=task, cwd=os.getcwd(), uid=os.getuid(), **fields) for task in tasks
        ]
        return number

    def free(self, node, ever=False):
        """A node's free GPU indices and its number of free CPUs, now or when it is empty."""
        holders = (
            [] if ever else [job for job in self.jobs if job.state != "ended" and node in (job.held or ())]
        )
        taken = [index for job in holders for index in job.held[node]]
        shape = self.site["nodes"][node]
        return [n for n in range(shape["gpus"]) if n not in taken], shape["cpus"] - sum(
            j.cpus for j in holders
        )

    def place(self, job, ever=False):
        fitting = [
            (node, gpus[: job.gpus])
            for node, shape in self.site["nodes"].items()
            for gpus, cpus in [self.free(node, ever)]
            if len(gpus) >= job.gpus and cpus >= job.cpus and set(job.features) <= set(shape["features"])
        ]
        return dict(fitting[: job.nodes]) if len(fitting) >= job.nodes else None

    def send(self, job, *numbers):
        for number in numbers if job.pid else ():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, number)

    def end(self, job, cause):
        job.cause = cause
        self.send(job, signal.SIGTERM, signal.SIGCONT)
        if not job.held:
            job.state = "ended"

    def main(self):
        program, *words = sys.argv
        program = os.path.basename(program)
        if program == "run-job":
            return self._run(int(words[0]))
        try:
            with self.opened():
                if self.site.get("shared"):
                    self.site.setdefault("asked", []).append([os.getuid(), program, *words])
                status = getattr(self, program)(words)
        except Rejected as error:
            print(error.message, file=sys.stderr)
            status = error.status
        sys.exit(status)

    def _schedule(self):
        for position, job in enumerate(self.jobs):
            if job.state != "waiting" or (self.site.get("shared") and job.uid != os.getuid()):
                continue
            siblings = sum(other.number == job.number and other.state == "running" for other in self.jobs)
            if job.task > self.site.get("runs_tasks", job.task):
                continue
            if siblings < (job.throttle or siblings + 1) and (held := self.place(job)):
                import subprocess

                job.state, job.held = "running", held
                quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
                command = [f"{self.folder}/bin/run-job", str(position)]
                subprocess.Popen(command, env={}, cwd="/", start_new_session=True, **quiet)

    def _run(self, position):
        import subprocess

        with self.opened():
            job = self.jobs[position]
            if job.cause:
                job.state = "ended"
                return
            environ = {"PATH": "/usr/bin:/bin", "HOME": self.folder, **self.variables(job)}
            with open(f"{self.folder}/script.{job.number}") as file:
                interpreter = file.readline().removeprefix("#!").split()
            process = subprocess.Popen(
                [*interpreter, file.name], env=environ, cwd=self.folder, start_new_session=True
            )
            job.pid, job.started_at = process.pid, time.time()
        try:
            process.wait(job.seconds)
        except subprocess.TimeoutExpired:
            with self.opened():
                self.end(self.jobs[position], "time")
            process.wait()
        with self.opened():
            job = self.jobs[position]
            self.send(job, signal.SIGKILL)
            job.state, job.exit, job.pid = "ended", process.returncode, None
            job.ended_at = time.time()


def options(words, valued, flags, rejected):
    """Each option's values, and the words after the options. Any other option raises `rejected`."""
    found, words = {}, list(words)
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option not in flags.split() and not (option in valued.split() and words):
            raise rejected
        found.setdefault(option, []).append(words.pop(0) if option in valued.split() else True)
    return found, words


def directives(script, prefix):
    """The words of a script's directives, which end at its first command."""
    import shlex

    words = []
    for line in script.splitlines():
        if line.strip() and not line.startswith("#"):
            break
        words += shlex.split(line.removeprefix(prefix)) if line.startswith(prefix) else []
    return words
