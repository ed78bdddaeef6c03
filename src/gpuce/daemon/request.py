"""From a submission as a front end sends it to the job model: defaults, checks and a sweep's jobs."""

import os
from itertools import chain
from math import prod
from typing import Any

import msgspec

from gpuce.api.options import OptionName, Options, flag
from gpuce.api.requests import JobRequest
from gpuce.daemon import named, scripts, specs
from gpuce.formats import shell, sweep
from gpuce.formats.options import canonical, parse_options
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec, Principal
from gpuce.model.placeholders import ARRAY_INDEX, expand, names_in, names_in_log
from gpuce.model.sandbox import Sandbox
from gpuce.settings import Settings
from gpuce.shepherd import probe
from gpuce.system import owners
from gpuce.targets.target import unexpressed
from gpuce.textfile import read_env_files

# The kernel's limit on one argument or variable.
_MAX_WORD_BYTES = 128 * 1024 - 1
_LOGS: set[OptionName] = {"stdout", "stderr"}


class Request:
    """A checked submission that has no ids yet. Nothing here depends on its target's answer."""

    def __init__(self, params: JobRequest, settings: Settings) -> None:
        self.context = params["context"]
        self.lines = params["lines"]
        self.typed_parameters = params["params"]
        typed = parse_options(canonical(params["options"], "job"))
        forced = settings.forced()
        target = {**typed, **forced}.get("target") or params["default_target"] or settings.default_target
        defaults = settings.defaults_for(target)
        self.context.pop("script", None)
        self.script = script = _script_of(params, typed | forced, target, settings)
        given = script.beneath(typed, defaults, self.context) if script else typed
        self.parameters = sweep.parse_parameters(self.typed_parameters)
        if script:
            self.parameters = script.parameters | self.parameters
        self.table: sweep.Table = {}
        self.first_params = next(sweep.combinations(self.parameters))
        self.is_sweep = bool(self.parameters) or self.lines is not None
        self.count = prod(map(len, self.parameters.values())) * (1 if self.lines is None else len(self.lines))
        sweep.check_size(self.count)
        self.warnings = params["warnings"] + sweep.range_warnings(self.typed_parameters)
        self.warnings += script.warnings if script else []
        self.mounts = params["mounts"]
        # Whether its checks may look at this machine's programs, and so tell the submitter about them.
        self.may_see_machine = True
        # A grid job says whose it is, and has its own words for the options.
        self._claims: dict[str, Any] = {name: value for name, value in params["identity"].items() if value}
        by_script = script.job.spelling if script and script.job else {}
        self._directives = {name: word for name, word in by_script.items() if name not in typed}
        self._spelling = params["spelling"] | self._directives

        values: Options = {**defaults, **given, **forced, "target": target}
        unused = {name for name, value in given.items() if forced.get(name, value) != value}
        if script and script.job:
            unused |= (script.job.overridden & forced.keys()) - typed.keys()
        self.warnings += [
            f"the site sets {flag(name)} for every job, so yours was not used"
            for name in sorted(unused)
            if name != "env"
        ]
        for name in values:
            if name in ("input", "output"):
                raise Refused(f"{name} is for the client, which turns it into a sandbox")
        default_files = read_env_files(list(values.pop("env_file", ())), owners.open_to_read)
        from_files = params["file_variables"]
        values.pop("env", None)
        named.store(
            [
                *default_files,
                *named.typed(defaults.get("env", ())),
                *from_files,
                *named.typed(given.get("env", ())),
                *named.typed(forced.get("env", ())),
            ],
            self.context,
        )
        if probe.VARIABLE in self.context["named"]:
            # A probe leaves nothing behind, so it has no use for the user's usual log files.
            for name in _LOGS - given.keys() - forced.keys():
                values.pop(name, None)
        if from_files:
            typed["env"] = (*map(named.as_typed, from_files), *typed.get("env", ()))
        values.pop("no_directives", None)
        self.key: str | None = values.pop("key", None)
        self.after: list[str] = _split(values.pop("after", ()))
        self.after_any: list[str] = _split(values.pop("after_any", ()))
        self.after_each = [_split((word,)) for word in values.pop("after_each", ())]
        if values.get("mics") and "gpus" not in given | forced:
            values["gpus"] = 0
        if values.get("gpus") == 0:
            for name in specs.DESCRIBE_GPUS - given.keys():
                values.pop(name, None)
        for name, each in settings.per_gpu_for(target).items():
            if name not in values:
                values[name] = each * values.get("gpus", 1) or None
        if (tasks := values.get("tasks_per_node") or 1) > 1:
            values["cpus"] = specs.cpus_for(tasks, values.get("cpus"), is_typed="cpus" in typed)
        if script and script.job and script.job.mem_per_cpu:
            values["mem"] = script.job.mem_per_cpu * (values.get("cpus") or 1)
        if "image" not in values:
            for name in specs.NEED_IMAGE - given.keys():
                values.pop(name, None)
        values["cwd"] = os.path.abspath(os.path.join(params["cwd"], values.get("cwd", "")))
        sandbox = None
        if params["sandbox"] is not None:
            sandbox = msgspec.convert({"keep_paths": True, **params["sandbox"]}, Sandbox).seen_from(
                values["cwd"]
            )
        # A script's None has kept a default out.
        values = {name: value for name, value in values.items() if value is not None}
        self.spec = JobSpec(
            command=tuple(params["command"]), foreground=params["foreground"], sandbox=sandbox, **values
        )
        if script:
            folder = os.path.abspath(os.path.join(params["cwd"], {**defaults, **typed}.get("cwd", "")))
            self.spec = script.complete(self.spec, self.context, folder)
        # What a repeat with the same key must match. Defaults may have changed since, so they are left out.
        self.identity = {
            "command": params["command"],
            "options": typed,
            "target": self.spec.target,
            "cwd": self.spec.cwd,
            "parameters": self.parameters,
            "lines": self.lines,
        }
        if params["sandbox"] is not None:
            files = {name: value for name, value in params["sandbox"].items() if name != "keep_paths"}
            self.identity |= {"sandbox": files, "claims": self._claims}
        if script and self.spec.script:
            self.identity |= {"script": script.text}
        self._check()

    @property
    def waits_for_others(self) -> bool:
        return bool(self.after or self.after_any or self.after_each)

    def owner(self, caller: Principal) -> Principal:
        """A job's word for its subject and VO is taken, unless the caller's have been proven."""
        if caller.subject is None:
            return msgspec.structs.replace(caller, **self._claims)
        for name, claimed in self._claims.items():
            if claimed != getattr(caller, name):
                raise Refused(f"the job names the {name} {claimed}, which is not yours; leave that out")
        return caller

    def belong_to(self, vo: str | None) -> None:
        self._claims = {**self._claims, "vo": vo}

    def check_folders(self) -> None:
        """May block, as on a network file system."""
        if not os.path.isdir(self.spec.cwd):
            raise Refused(f"{self._named('cwd')}: there is no folder {self.spec.cwd}")
        for name in "stdout", "stderr":
            path = getattr(self.spec, name)
            # A sandbox's own folder is made when the job starts.
            if path is not None and (self.spec.sandbox is None or os.path.isabs(path)):
                path = os.path.join(self.spec.cwd, path)
                # Folders that are named after the job are made for it.
                folder = os.path.dirname(
                    expand(path, dict.fromkeys(["id", "name", *self.parameters], "\0")).split("\0")[0]
                )
                # So are those that a script names, as Slurm does.
                if not os.path.isdir(folder) and name not in self._directives:
                    raise Refused(f"{name}: there is no folder {folder}; create it first")
                if os.path.isdir(path):
                    file = f"{self._id_mark(name)}.out"
                    raise Refused(
                        f"{self._named(name)}: {path} is a folder; name a file, such as {file} in it"
                    )

    def _named(self, option: str) -> str:
        return self._directives.get(option, option)

    def _id_mark(self, log: str) -> str:
        return "%j" if log in self._directives else "{id}"

    def log_warnings(self) -> list[str]:
        """For each log that several jobs of the sweep will write to."""
        varying = {name for name, values in self.parameters.items() if len(values) > 1}
        several_lines = len(self.lines or ()) > 1
        warnings = []
        for stream in ("stdout", "stderr") if self.spec.stderr != self.spec.stdout else ("stdout",):
            path = getattr(self.spec, stream)
            if path is None or path.startswith("/dev/") or (self.spec.sandbox and not os.path.isabs(path)):
                continue
            used = names_in_log(path)
            if "name" in used:
                used |= names_in(self.spec.name or "".join(self.spec.command[:1])) - {"id"}
            if "id" not in used and (several_lines or varying - used):
                mark = self._id_mark(stream)
                warnings.append(
                    f"{stream}: several jobs will write to {path}; put {mark} in it for a file each"
                )
        return warnings

    def fit(self, expressed: frozenset[str]) -> list[str]:
        """Returns what it asks for beyond those fields, in its submitter's words. An unused sandbox is let go."""
        asked = []
        if self.spec.sandbox is not None and "sandbox" not in expressed:
            asked = [
                name
                for name in msgspec.to_builtins(self.spec.sandbox)
                if name not in ("programs", "proxy", "keep_paths")
            ]
            asked += [
                name for name in ("stdout", "stderr") if not os.path.isabs(getattr(self.spec, name) or "/")
            ]
            self.spec = msgspec.structs.replace(self.spec, sandbox=None)
        if self.spec.tasks_per_node == 1 and "tasks_per_node" not in expressed:
            self.spec = msgspec.structs.replace(self.spec, tasks_per_node=None)
        self.spec = scripts.carried_if_unseen(self.spec, self.context, "sandbox" in expressed)
        asked += unexpressed(self.spec, expressed)
        return [self._spelling.get(name) or flag(name) for name in asked]

    def _check(self) -> None:
        spec = self.spec
        if self.lines is not None and (spec.command or not self.lines):
            raise Refused(
                "give either a command or --commands" if spec.command else "the commands file has no commands"
            )
        if self.lines is None and not (spec.command[0] if spec.command else spec.image):
            raise Refused("there is no command; put it after --, as in `gpuce submit -- python train.py`")
        texts = [*spec.command, *(self.lines or ()), *self.context["named"].values()]
        words = chain(spec.command, self.lines or (), map("=".join, self.context["named"].items()))
        if any("\0" in word or len(word.encode(errors="replace")) > _MAX_WORD_BYTES for word in words):
            raise Refused("an argument or variable holds a NUL or is longer than Linux's limit of 128 KiB")
        if self.parameters:
            texts += [spec.name or "", spec.stdout or "", spec.stderr or ""]
            by_script = {ARRAY_INDEX} if "array" in self._spelling else set()
            for name in self.parameters.keys() - by_script.union(*map(names_in, texts)):
                raise Refused(
                    f"param: {name} is not used; write {{{name}}} in an argument, the name or a variable"
                )
        if not all(line.strip() for line in self.lines or ()):
            raise Refused("a command is blank")
        if any(map(shell.is_continued, self.lines or ())):
            raise Refused("a command ends in \\, and nothing follows; give all its lines as one command")
        try:
            for text in *texts, spec.name or "", *self._claims.values(), *chain(*self.parameters.values()):
                os.fsencode(text)
        except UnicodeEncodeError as error:
            raise Refused(f"{error.object[:60]!r} is not text that a program can be given") from None
        if spec.foreground and "array" in self._spelling:
            raise Refused(f"`run` runs one job, and not {self._spelling['array']}; use `gpuce submit --wait`")
        if spec.foreground and self.is_sweep:
            raise Refused("`run` runs one job; use `gpuce submit --wait` for a sweep")
        specs.check(spec, self._named("signal"))


def _script_of(
    params: JobRequest, typed: Options, target: str, settings: Settings
) -> scripts.SubmittedScript | None:
    file = params["script"]
    return scripts.SubmittedScript(file, params, typed, target, settings) if file else None


def _split(words: tuple[str, ...]) -> list[str]:
    """`--after "$(gpuce submit ...)"` gives several ids in one word."""
    return [part for word in words for part in word.replace(",", " ").split()]
