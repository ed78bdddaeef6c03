"""A client of the BLAH protocol, which checks the framing as strictly as HTCondor does."""

import itertools
import re

from gpuce.formats.classad import parse_ad
from gpuce.formats.expressions import Record
from gpuce.testing.driver import eventually


def escape(word):
    return re.sub(r"[\\ \r\n]", r"\\\g<0>", str(word))


def fields(line):
    assert line.endswith(b"\r\n") and not re.search(rb"[\r\n\0]", line[:-2]), line
    words = re.findall(r"((?:\\.|[^\\ ])*)(?: |\r\n)", line.decode())
    return [re.sub(r"\\(.)", r"\1", word) for word in words]


class BlahClient:
    def __init__(self, process):
        self.process = process
        self._ids = itertools.count(1)
        self.banner = self.read()

    def read(self):
        return fields(self.process.stdout.buffer.readline())

    def send(self, line):
        self.process.stdin.write(line + "\r\n")
        self.process.stdin.flush()

    def say(self, line):
        self.send(line)
        return self.read()

    def results(self):
        _, count = self.say("RESULTS")
        return [self.read() for _ in range(int(count))]

    def ask(self, command, *arguments):
        """The result's fields, after its id."""
        request = str(next(self._ids))
        assert self.say(" ".join([command, request, *map(escape, arguments)])) == ["S"]
        ((echoed, *result),) = eventually(self.results)
        assert echoed == request
        return result

    def do(self, command, *arguments):
        code, message, *rest = self.ask(command, *arguments)
        assert (code, message) == ("0", "No error")
        return rest

    def submit(self, attributes, target="local"):
        (job,) = self.do("BLAH_JOB_SUBMIT", f'[GridType = "{target}"; {attributes}]')
        return job

    def status(self, job):
        status, text = self.do("BLAH_JOB_STATUS", job)
        ad = Record(parse_ad(text))
        assert ad.get("JobStatus") == int(status)
        return {name: ad.get(name) for name in ad.names}

    def reach(self, job, status):
        def probe():
            ad = self.status(job)
            assert ad["JobStatus"] in (status, 1, 2, 5), f"it ended otherwise: {ad}"
            return ad if ad["JobStatus"] == status else None

        return eventually(probe, f"{job} to have the status {status}")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        # The end of its input ends the server.
        _, complaints = self.process.communicate()
        assert not complaints
