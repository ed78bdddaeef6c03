"""The user in a fault campaign, who does what a person would, and knows what gpuce has acknowledged.

Damage excuses one thing: a job may lack its exit code if its receipt was on a zeroed page. Its state must
still be true. Damage may also undo a cancel, which the user then repeats. As with any cancel that comes too late,
the job must then be reported as it really ended.
"""

import contextlib
import json
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks import mishaps
from gpuce.testing.driver import eventually


class User:
    # The commands that may be killed, and are then given again.
    REPEATABLE = "submit", "update", "cancel", "wait", "hold", "release", "ls"

    def __init__(self, gpuce, host, seed, job, options=(), updates=True, trace=None):
        """With the jobs' `trace`, the user also holds some, and sees whether they start."""
        self.gpuce, self.host = gpuce, host
        self.clients = []
        # The number of each job that was acknowledged, by its id.
        self.numbers = {}
        self.cancelled = set()
        # The numbers of the jobs that were held, and of those that started all the same.
        self.held, self.escaped = [], []
        self.excused = Counter()
        self.called_off = self.has_lost_a_page = False
        self._job, self._options, self._updates, self._trace = job, options, updates, trace
        self._random, self._damage_random = random.Random(seed), random.Random(-seed)
        self._destroyed_receipts = set()
        self._mending, self._repairing = threading.RLock(), threading.Lock()
        self._mender = ThreadPoolExecutor(1)
        self.mended = self._mender.submit(lambda: None)

    def work(self, batches):
        previous = []
        for numbers in batches:
            gpus = self._random.choice([1, 1, 1, 2])
            options = ["--key", numbers[0], "--gpus", gpus, "--grace", "1s"]
            sweep = "--param", f"n={numbers[0]}..{numbers[-1]}", "--", "sh", "-c", self._job
            printed = self.command(
                "submit", *self._options, *options, *sweep, self.gpuce.folder.parent, "{n}"
            )
            ids = [int(line) for line in printed.split()]
            if reused := self.numbers.keys() & ids:
                raise RuntimeError(f"the ids {reused} were given out twice")
            self.numbers.update(zip(ids, numbers, strict=True))
            if self._updates and self._random.random() < 0.5:
                self.command("update", f"sweep:{ids[0]}", "--gpus", 3 - gpus)
            if self._random.random() < 0.5:
                self.cancelled.add(victim := self._random.choice(previous + ids))
                self.command("cancel", victim)
            with self._holding(ids[-1]) if self._trace else contextlib.nullcontext():
                self.command("wait", *previous or ids[:1])
            previous = ids
        self.command("wait", "--all")

    @contextlib.contextmanager
    def _holding(self, job):
        """Damage may undo a hold, and so does the mending after it."""
        mended = self.mended if self.mended.done() else None
        self.command("hold", job)
        is_held = json.loads(self.command("show", "--json", job))["state"] == "held"
        yield
        has_started = f"start {self.numbers[job]} " in self._trace.read_text()
        if is_held and self.mended is mended:
            self.held.append(self.numbers[job])
            self.escaped += [self.numbers[job]] * has_started
        self.command("release", "--all")

    def suffer_damage(self, page):
        """In the background, so that the work and the kills go on. False if the last is still being mended."""

        def suffer():
            with self._mending:
                self._destroyed_receipts |= mishaps.damage_store(self.gpuce, self._damage_random, page)
                self.has_lost_a_page |= page
                self._mend(repair=page)

        if ready := self.mended.done():
            self.mended.result()
            self.mended = self._mender.submit(suffer)
        return ready

    def command(self, verb, *words):
        while not self.called_off:
            with self._repairing:
                self.clients.append(client := self.gpuce.start(verb, *words))
            with client:
                try:
                    stdout, stderr = client.communicate(timeout=600)
                finally:
                    self.clients.remove(client)
                    client.kill()
            status = client.returncode
            if "`gpuce repair`" in stderr:
                self._mend(repair=True)
            elif status == 0 or (verb == "wait" and status == 1 and "gpuce: job" in stderr):
                return stdout
            elif verb == "hold" and "cannot hold" in stderr:
                return stdout  # It came too late.
            elif status != -signal.SIGKILL and not (verb == "update" and "try again" in stderr):
                raise RuntimeError(f"gpuce {verb} exited with {status}: {stderr}")
        raise RuntimeError("the campaign was called off")

    def forgetting(self, listed):
        """The broken promises about which jobs there are."""
        yield from (f"id {job} was never acknowledged" for job in listed.keys() - self.numbers.keys())
        yield from (f"job {self.numbers[job]} was forgotten" for job in self.numbers.keys() - listed.keys())

    def is_told(self, job, truth):
        """Whether the job is shown with this state and exit code."""
        if job["id"] in self._destroyed_receipts and (job["state"], job["exit_code"]) == (truth[0], None):
            self.excused["exit codes on a zeroed page"] += 1
            return True
        return (job["state"], job["exit_code"]) == truth

    def _mend(self, repair):
        with self._mending:
            if repair:
                eventually(self._repair, "a repair")
            if cancelled := self.cancelled.copy():
                self.command("cancel", *cancelled)
            self.command("release", "--all")

    def _repair(self):
        """False if a shepherd has started another daemon first. Open commands would too, so they are repeated later."""
        with self._repairing:
            for client in list(self.clients):
                client.kill()
            self.gpuce("daemon", "stop", status=None)
            result = self.gpuce("repair", status=None)
        if "a daemon is using the store" in result.stderr:
            return False
        assert result.returncode == 0, result.stderr
        return True


@contextlib.contextmanager
def at_work(users, batches):
    """Shares out the batches. Gives a function that says whether any user is still busy, and raises if one failed."""

    def busy():
        futures = [*work, *(user.mended for user in users)]
        for future in futures:
            if future.done():
                future.result()
        return not all(future.done() for future in futures)

    with ThreadPoolExecutor() as threads:
        work = [threads.submit(user.work, batches[n :: len(users)]) for n, user in enumerate(users)]
        try:
            yield busy
            for future in work:
                future.result()
            for user in users:
                user.mended.result()
                user.command("wait", "--all")
        except BaseException:
            for user in users:
                user.called_off = True
                for client in list(user.clients):
                    client.kill()
            raise
