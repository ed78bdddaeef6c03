"""A grid job's folder: its inputs, variables and prologue before the program, and its epilogue and outputs after.

Beside the job's logs, `work/` is where it runs, and `output/` holds what `gpuce output` fetches.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from posixpath import normpath
from typing import TYPE_CHECKING, Literal

from gpuce.model.patterns import files_in, matches
from gpuce.model.placeholders import expand
from gpuce.shepherd import transfers
from gpuce.shepherd.environment import job_facts
from gpuce.shepherd.steps import Failure, Step

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

WORK, OUTPUT = "work", "output"
# In the submission's folder: the copies that were made when it was submitted.
INPUTS = "inputs"


class Staging(Step):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._sandbox = attempt.order["spec"]["sandbox"]
        self._folder = attempt.cwd
        self._placeholders = {**attempt.order["params"], "id": job_facts(attempt.order)["GPUCE_JOB_ID"]}
        # The program's variables, before any later step has changed them. None until the inputs are there.
        self._environ: dict[str, str] | None = None

    def begin(self) -> None:
        attempt = self.attempt
        os.makedirs(self._folder, exist_ok=True)
        shutil.rmtree(self._beside(OUTPUT), ignore_errors=True)
        for name in attempt.order["spec"].get("stdout", "/"), attempt.order["spec"].get("stderr", "/"):
            if not os.path.isabs(name):
                self._within(expand(name, self._placeholders))
        attempt.variables.update(dict.fromkeys(["CREAM_JOBID", "GRID_JOBID"], self._placeholders["id"]))
        if "proxy" in self._sandbox:
            attempt.variables["X509_USER_PROXY"] = f"{self._folder}/{self._sandbox['proxy']}"
        self._bring_inputs()
        self._evaluate_variables()
        self._environ = attempt.environment()
        self._run("prologue")
        if path := self._sandbox.get("stdin"):
            if path.startswith("$"):
                (path,) = self._ask_shell(f"printf '%s\\0' \"{path}\"", "StdInput")
            attempt.streams[0] = attempt.open(os.path.join(self._folder, path), os.O_RDONLY)

    def end(self) -> None:
        if self._environ is not None:
            try:
                if not self.attempt.receipt.get("cause"):
                    self._run("epilogue")
            except Failure as failure:
                # What was made is delivered all the same, and this stays the cause.
                self.attempt.receipt["cause"], self.attempt.receipt["message"] = failure.cause, str(failure)
            self._deliver_outputs()

    def _bring_inputs(self) -> None:
        stored = f"{os.path.dirname(self.attempt.order['context'])}/{INPUTS}"
        moves = {
            name: (source if _is_uri(source) else f"{stored}/{name}", f"{self._folder}/{name}")
            for name, source in self._sandbox.get("inputs", ())
        }
        for folder in {os.path.dirname(destination) for _, destination in moves.values()}:
            os.makedirs(folder, exist_ok=True)
        # Local files go first, since the proxy that the others need is among them.
        moves = dict(sorted(moves.items(), key=lambda move: _is_uri(move[1][0])))
        for name, why in self._copy(moves, keep_going=False).items():
            raise self._failure("transfer", f"cannot fetch the input {name}: {why}")
        for name in self._sandbox.get("programs", ()):
            os.chmod(f"{self._folder}/{name}", os.stat(f"{self._folder}/{name}").st_mode | 0o500)

    def _evaluate_variables(self) -> None:
        if not (names := self._sandbox.get("evaluated")):
            return
        lines = []
        for name in names:
            value = self.attempt.named.pop(name)
            # A value with no quoting of its own stays whole, whatever spaces it holds.
            lines.append(f"{name}={value}" if re.search(r"""['"\\]""", value) else f'{name}="{value}"')
            lines.append(f"export {name}; printf '%s\\0' \"${name}\"")
        self.attempt.named.update(zip(names, self._ask_shell("\n".join(lines), "Environment")))

    def _ask_shell(self, script: str, attribute: str) -> list[str]:
        """What the script prints. It may hold secrets, so it is not put on a command line."""
        with tempfile.TemporaryFile() as question, tempfile.TemporaryFile() as answer:
            question.write(os.fsencode(f"{{\n{script}\n}} </dev/null\n"))
            question.seek(0)
            if self.attempt.execute(["/bin/sh", "-e"], stdin=question, stdout=answer):
                raise self._failure(
                    "not_started", f"the shell could not evaluate {attribute}; see the job's log"
                )
            answer.seek(0)
            return os.fsdecode(answer.read()).split("\0")[:-1]

    def _run(self, role: Literal["prologue", "epilogue"]) -> None:
        if command := [expand(word, self.attempt.order["params"]) for word in self._sandbox.get(role, ())]:
            status = self.attempt.execute(
                command,
                cwd=self._folder,
                env=self._environ,
                stdin=subprocess.DEVNULL,
                # Standard output is the program's alone.
                stdout=self.attempt.streams[2],
            )
            if status:
                ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
                raise self._failure(role, f"its {role} {ending}")

    def _deliver_outputs(self) -> None:
        kept = self._beside(OUTPUT)
        os.makedirs(kept, exist_ok=True)
        found: dict[str, str] = {}
        moves, problems = {}, {}
        cancelled = self.attempt.supervisor.cause == "cancelled"
        for pattern, destination in self._sandbox.get("outputs", ()):
            keep_paths = bool(self._sandbox.get("keep_paths")) and not destination
            try:
                names = self._outputs(expand(pattern, self._placeholders), keep_paths)
            except OSError as error:
                problems[pattern] = str(error)
                continue
            if destination and not destination.endswith("/") and len(names) > 1:
                problems[pattern] = (
                    f"{pattern} is {len(names)} files, and its destination is one; send it to a folder, "
                    "as OutputSandboxBaseDestURI does. `gpuce output` fetches them"
                )
                destination = None
            for path, name in names.items():
                try:
                    real = self._within(path)
                    if found.setdefault(name, path) != path:
                        raise Failure("transfer", f"{found[name]} has the same name")
                    keep_output(real, f"{kept}/{name}")
                    if destination:
                        place = expand(destination, self._placeholders)
                        moves[path] = real, _file_at(place, name)
                        if not cancelled:
                            _make_subfolders(place, name)
                except (Failure, OSError) as error:
                    problems[path] = str(error)
        if not cancelled:
            problems.update(self._copy(moves, keep_going=True))
        elif moves:
            self.attempt.warn(
                "its outputs were not sent, since it was cancelled; `gpuce output` fetches them"
            )
        if problems:
            (path, why), *others = problems.items()
            more = f"; nor {', '.join(path for path, _ in others[:10])}" if others else ""
            raise Failure("transfer", f"cannot deliver the output {path}: {why}{more}")

    def _outputs(self, pattern: str, keep_paths: bool) -> dict[str, str]:
        """The name under which each file is kept, by its path."""
        names = {}
        for path in matches(self._folder, pattern):
            # A parameter's value may have put anything in the pattern.
            name = (
                normpath(path)
                if keep_paths and normpath(path).split("/")[0] not in ("", "..")
                else os.path.basename(path)
            )
            if not os.path.isdir(f"{self._folder}/{path}"):
                names[path] = name
            elif keep_paths or path == pattern:
                names.update(
                    {normpath(f"{path}/{one}"): normpath(f"{name}/{one}") for one in self._files_in(path)}
                )
        if not names:
            self.attempt.warn(f"the job made no output file {pattern}")
        return names

    def _files_in(self, folder: str) -> list[str]:
        """Tools leave links and sockets among their results, and those must not fail the job."""
        kept: list[str] = []
        passed: list[str] = []
        if not self._is_inside(folder):
            passed.append(".")
        else:
            for path in files_in(f"{self._folder}/{folder}", follow_links=False):
                plain = os.path.isfile(f"{self._folder}/{folder}/{path}")
                (kept if plain and self._is_inside(f"{folder}/{path}") else passed).append(path)
        if passed:
            first = normpath(f"{folder}/{passed[0]}") + (f" and {len(passed) - 1} more" if passed[1:] else "")
            self.attempt.warn(f"only plain files in the job's folder are kept as outputs, so not {first}")
        return kept

    def _within(self, path: str) -> str:
        if not self._is_inside(path):
            raise Failure("transfer", f"{path} leads out of the job's folder")
        return os.path.realpath(os.path.join(self._folder, path))

    def _is_inside(self, path: str) -> bool:
        # The job may have put a link in the place of its folder too.
        parent, name = os.path.split(self._folder)
        real = os.path.realpath(os.path.join(self._folder, path))
        return f"{real}/".startswith(f"{os.path.realpath(parent)}/{name}/")

    def _copy(self, moves: dict[str, tuple[str, str]], keep_going: bool) -> dict[str, str]:
        attempt = self.attempt
        # A transfer command needs its submitter's settings, and the job's proxy.
        environ = dict(attempt.context["environ"])
        if proxy := attempt.variables.get("X509_USER_PROXY"):
            environ["X509_USER_PROXY"] = proxy
        settings: transfers.TransferRules = {
            **attempt.order["settings"]["transfer"],
            "redirects": "no_redirects" not in self._sandbox,
        }
        return transfers.copy_all(moves, settings, environ, attempt.supervisor, keep_going)

    def _failure(self, cause: str, message: str) -> Failure:
        """If the job was stopped meanwhile, that is the true cause."""
        supervisor = self.attempt.supervisor
        return Failure(supervisor.cause or cause, supervisor.message or message)

    def _beside(self, name: str) -> str:
        return f"{os.path.dirname(self._folder)}/{name}"


def _is_uri(place: str) -> bool:
    return not place.startswith("/")


def _file_at(destination: str, name: str) -> str:
    if not destination.endswith("/"):
        return destination
    from urllib.parse import quote

    return destination + (quote(os.fsencode(name)) if _is_uri(destination) else name)


def _make_subfolders(destination: str, name: str) -> None:
    """The destination itself is never made, since its absence may mean that a disk is not mounted."""
    if "/" in name and not _is_uri(destination) and os.path.isdir(destination):
        os.makedirs(os.path.dirname(_file_at(destination, name)), exist_ok=True)


def keep_output(path: str, kept: str) -> None:
    if not os.path.isfile(path):
        raise Failure("transfer", "it is not a plain file")
    os.makedirs(os.path.dirname(kept), exist_ok=True)
    if os.path.lexists(kept):
        os.unlink(kept)
    try:
        os.link(path, kept)
    except OSError:
        shutil.copy(path, kept)  # Not every file system has hard links.
