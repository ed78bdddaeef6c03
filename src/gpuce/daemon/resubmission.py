"""The job file that submits a job, or a sweep, again."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

from gpuce.model.errors import Refused
from gpuce.model.job import StoredJob, Submission
from gpuce.model.payloads import CALL_PREFIX
from gpuce.model.placeholders import expand, expand_folder, names_in
from gpuce.model.sandbox import Sandbox, scheme_of
from gpuce.queue.records import SubmissionRecord
from gpuce.targets.described import options_of
from gpuce.targets.orders import command_of

_TAKING_PARAMETERS = "name", "cwd", "stdout", "stderr"
_MOST_ROWS = 5000
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def job_file(job: StoredJob) -> str:
    """A sweep's job stays a sweep, of one job, so that it keeps its parameters and gets an `{id}` of its own."""
    draft = _JobFileDraft(f"job {job.id}", job.submission, has_started=job.attempts > 0)
    draft.leave_out("max_running")
    if job.submission.count > 1:
        draft.leave_out("after_each", "It waited for the job at its own place in that sweep")
    if job.line is None and job.submission.edition > 1:
        return draft.text(job.spec.command, rows=[job.params] if job.params else [])
    # A line is no list of words, and its `{id}` is text.
    for name in draft.options.keys() & _TAKING_PARAMETERS:
        draft.options[name] = (expand_folder if name == "cwd" else expand)(draft.options[name], job.params)
    if job.line is not None:
        draft.options["name"] = job.name
    return draft.text(command_of(job))


def sweep_file(record: SubmissionRecord, example: StoredJob, are_alike: bool, has_started: bool) -> str:
    """It has the options of one `example` of its jobs."""
    draft = _JobFileDraft(f"sweep:{record.submission.id}", example.submission, has_started)
    rows = [
        dict(zip(record.table, row, strict=True))
        for row in islice(zip(*record.table.values(), strict=True), _MOST_ROWS + 1)
    ]
    if record.lines is not None or len(rows) > _MOST_ROWS:
        flag = "--commands" if record.lines is not None else "a long table of --params"
        draft.refuse(
            f"its jobs are from {flag}; submit that file again, or name one job, such as {example.id}"
        )
    if not are_alike:
        draft.remarks.append(
            f"Some of its jobs have been changed. These are the options of job {example.id}."
        )
    for name in record.parameters.keys() - draft.names_used():
        draft.remarks.append(
            f"Only a variable used {{{name}}}, so give that one its value again, as K={{{name}}}."
        )
    return draft.text(example.spec.command, rows, record.parameters)


class _JobFileDraft:
    def __init__(self, subject: str, submission: Submission, has_started: bool) -> None:
        self._subject, self._spec = subject, submission.spec
        self.options = options_of(submission)
        if submission.revision in submission.places.values():
            # What differs among its places came from their own defaults.
            for revision in filter(None, submission.places.values()):
                for name in json.loads(revision)["fields"].keys() - {"cwd"}:
                    self.options.pop(name, None)
            self.options["on"] = ",".join(submission.places)
        self.remarks: list[str] = []
        if f"/{CALL_PREFIX}" in (self._spec.payload or ""):
            # That file has gone, and anyone may since have put a program there.
            self.refuse("it is a function call of gpuce.Executor; `gpuce retry` runs a failed one again")
        self._check_script()
        if self._spec.sandbox is not None:
            self._check_sandbox(self._spec.sandbox, submission.owner.remote)
        if "env" in self.options:
            self.remarks.append("The variables of `env` are copied from the shell that submits this.")
        self.leave_out("notify", "Give each URL again, since the rest of it is a secret")
        for name in ("after", "after_any", "after_each") if has_started else ():
            self.leave_out(name, "That wait is over, and those jobs may be purged")
        if self._spec.snapshot:
            self.remarks.append("It takes a new snapshot, of the project as it is then.")

    def leave_out(self, name: str, why: str | None = None) -> None:
        if (value := self.options.pop(name, None)) is not None and why:
            self.remarks.append(f"{why}: {name} = {_toml(value)}")

    def names_used(self) -> set[str]:
        texts = *self._spec.command, *(self.options.get(name, "") for name in _TAKING_PARAMETERS)
        return {name for text in texts for name in names_in(text)}

    def refuse(self, why: str) -> NoReturn:
        raise Refused(f"there is no job file for {self._subject}, since {why}")

    def text(
        self,
        command: Sequence[str],
        rows: Sequence[Mapping[str, str]] = (),
        parameters: Mapping[str, list[str]] = {},
    ) -> str:
        if (script := self._spec.script) and script.interpreter:
            self.options.setdefault("name", command[0].rpartition("/")[2])
            self.remarks.append(
                "It ran a copy of its script. This runs the file itself, as it is at the start."
            )
            command = [*script.interpreter, *command]
        try:
            lines = [f"# gpuce submit FILE.toml queues {self._subject} again."]
            lines += [f"# {remark}" for remark in self.remarks]
            lines += [
                f"{key} = {_toml(value)}" for key, value in {"command": command, **self.options}.items()
            ]
            lines += ["params = [", *(f"    {_toml(row)}," for row in rows), "]"] * bool(rows)
            lines += ["", "[param]"] * bool(parameters)
            for name, values in parameters.items():
                lines.append(f"{_key(name)} = {_toml(_as_range(values) or values)}")
        except UnicodeEncodeError as error:
            self.refuse(f"{error.object[:60]!r} is not UTF-8, which is all that TOML can hold")
        return "\n".join(lines) + "\n"

    def _check_script(self) -> None:
        if (script := self._spec.script) is None:
            return
        again = f"`gpuce submit {shlex.join(self._spec.command)[:200]}` queues it again"
        if script.variables:
            self.refuse(f"its script's #SBATCH lines are its options; {again}, and `gpuce show` lists them")
        if script.in_variable or self._spec.sandbox is not None:
            self.refuse(f"its script was copied to where it ran, which a job file cannot ask for; {again}")

    def _check_sandbox(self, sandbox: Sandbox, is_remote: bool) -> None:
        """Options can say only a part of what JDL can."""
        renamed = any(
            not f"/{source}".endswith(f"/{name}") or (scheme_of(source) and "/" in name)
            for name, source in sandbox.inputs
        )
        extras = sandbox.stdin, sandbox.proxy, sandbox.prologue, sandbox.epilogue, sandbox.evaluated
        sent = any(place for _, place in sandbox.outputs)
        if renamed or sent or any(extras) or sandbox.programs or not sandbox.keep_paths:
            self.refuse("its sandbox has what only JDL can say; submit its JDL again")
        if is_remote and sandbox.inputs:
            self.remarks.append("Its inputs were uploaded, so submit this in the folder that has them.")


def _as_range(values: list[str]) -> str | None:
    if len(values) < 4 or not re.fullmatch(r"[1-9][0-9]{0,15}|0", values[0]):
        return None
    counts_up = all(value == str(number) for number, value in enumerate(values, int(values[0])))
    return f"{values[0]}..{values[-1]}" if counts_up else None


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(name)} = {_toml(one)}" for name, one in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    value.encode()  # It raises for bytes that are not UTF-8.
    return '"' + "".join(map(_escaped, value)) + '"'


def _escaped(letter: str) -> str:
    if letter in _ESCAPES or letter.isprintable():
        return _ESCAPES.get(letter, letter)
    return f"\\u{ord(letter):04x}" if ord(letter) <= 0xFFFF else f"\\U{ord(letter):08x}"
