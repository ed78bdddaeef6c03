"""What the commands share: their common flags, their log lines, their questions, and their connections."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import wraps

from gpuce import __version__
from gpuce.api import calls
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_service
from gpuce.grid.cream import names
from gpuce.grid.cream.names import JobId
from gpuce.grid.cream.status import one_line
from gpuce.model.errors import GpuceError, Refused
from gpuce.system.interpreter import prefer_own_packages


class Program:
    def __init__(self, name: str, does: str | None) -> None:
        self.parser = argparse.ArgumentParser(name, description=does)
        self.add = self.parser.add_argument
        self.failed = False
        self._flags = argparse.Namespace(debug=False, nomsg=False, logfile=None)
        self._servers: dict[str, Connection] = {}

    def parse(self, timeout_flag: str | None = "-t") -> argparse.Namespace:
        add = self.parser.add_argument_group("common options").add_argument
        add("-v", "--version", action="version", version=f"%(prog)s (gpuce) {__version__}")
        add("-d", "--debug", action="store_true", help="say what is being done")
        add("-n", "--nomsg", action="store_true", help="print only results and errors")
        add("-N", "--noint", action="store_true", help="ask no questions, and take the answer for yes")
        add("-l", "--logfile", metavar="FILE", help="append the messages to this file too")
        timeout = filter(None, [timeout_flag, "--timeout"])
        add(*timeout, type=int, default=300, metavar="SECONDS", help="how long to wait for an answer")
        add("-c", "--conf", metavar="FILE", help="has no effect")
        add("-p", "--proxyfile", metavar="FILE", help="has no effect: a bearer token says who you are")
        add("-A", "--donot-verify-ac-sign", action="store_true", help="has no effect")
        self._flags = flags = self.parser.parse_intermixed_args()
        if not 0 < flags.timeout < 10**6:
            raise Refused("--timeout takes a positive number of seconds, below a million")
        for name in "conf", "proxyfile":
            if getattr(flags, name):
                self.log("WARN", f"--{name} has no effect; BEARER_TOKEN says who you are")
        return flags

    def add_jobs(self, allow_all: bool = True) -> None:
        self.add("ids", nargs="*", metavar="JOBID")
        self.add("-i", "--input", metavar="FILE", help="a file of job ids")
        self.parser.set_defaults(all=False, endpoint=None)
        if allow_all:
            self.add("-a", "--all", action="store_true", help="all your jobs at the endpoint")
            self.add("-e", "--endpoint", metavar="HOST[:PORT]", help="with --all")

    def jobs(self, unfinished: bool = False) -> list[JobId]:
        """Those that the flags of `add_jobs` choose. `unfinished` narrows only `--all`."""
        flags = self._flags
        if [bool(flags.ids), bool(flags.input), flags.all].count(True) != 1:
            raise Refused(f"give job ids, or --input, or --all, and only one; see {self.parser.prog} --help")
        if not flags.all:
            ids = names.read_ids(flags.input) if flags.input else map(names.parse_job_id, flags.ids)
            return list(dict.fromkeys(ids))
        if not flags.endpoint:
            raise Refused("--all needs --endpoint HOST[:PORT]")
        return self.jobs_at(names.parse_endpoint(flags.endpoint), unfinished)

    def jobs_at(self, endpoint: str, unfinished: bool = False) -> list[JobId]:
        ranges = self.server(endpoint).call(calls.SELECT, {**calls.job_filter(), "unfinished": unfinished})
        bounds = [word.split("-") for word in ranges]
        return [JobId(endpoint, n) for ends in bounds for n in range(int(ends[0]), int(ends[-1]) + 1)]

    def server(self, endpoint: str) -> Connection:
        if endpoint not in self._servers:
            self._servers[endpoint] = open_service(endpoint, os.environ, timeout=self._flags.timeout)
            self.log("DEBUG", f"Service address=[{self._servers[endpoint].url}]")
        return self._servers[endpoint]

    @contextmanager
    def going_on(self, subject: object) -> Iterator[None]:
        """A failure with one job or file is reported, and does not keep the others from their turn."""
        try:
            yield
        except GpuceError as error:
            self.log("ERROR", f"[{subject}] {error}")

    def confirm(self, question: str) -> None:
        if not self._flags.noint:
            print(f"{question} [y/n]: ", end="", flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise Refused("nothing was done; answer y, or give --noint")

    def log(self, level: str, message: str) -> None:
        """Scripts read INFO from standard output. The rest stays apart from their results."""
        now = datetime.now().isoformat(" ", "milliseconds").replace(".", ",")
        line, flags = f"{now} {level} - {one_line(message)}", self._flags
        failure = level in ("ERROR", "FATAL")
        self.failed |= failure
        if level == "DEBUG" and not flags.debug:
            return
        if failure or not flags.nomsg:
            print(line, file=sys.stdout if level == "INFO" else sys.stderr, flush=True)
        if flags.logfile:
            try:
                with open(flags.logfile, "a") as file:
                    print(line, file=file)
            except OSError as error:
                path, flags.logfile = flags.logfile, None
                self.log("WARN", f"cannot write {path}: {error.strerror}")


def command(name: str) -> Callable[[Callable[[Program], None]], Callable[[], int]]:
    """Makes an entry point, which returns the exit status. The function's docstring is its help."""

    def decorate(function: Callable[[Program], None]) -> Callable[[], int]:
        @wraps(function)
        def main() -> int:
            prefer_own_packages()
            program = Program(f"glite-ce-{name}", function.__doc__)
            try:
                function(program)
                sys.stdout.flush()
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                return 141
            except (GpuceError, OSError) as error:
                program.log("FATAL", str(error))
            except KeyboardInterrupt:
                return 130
            return int(program.failed)

        return main

    return decorate
