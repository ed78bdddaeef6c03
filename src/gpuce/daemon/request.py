"""From a submission as a front end sends it to the job model: defaults, checks and a sweep's jobs."""

import os
from itertools import chain
from typing import Any

import msgspec

from gpuce.api.handover import MOST_IN_A_BATCH, HandedBatch
from gpuce.api.options import OptionName, Options, flag
from gpuce.api.requests import JobRequest
from gpuce.daemon import columns, named, scripts, specs
from gpuce.formats import shell, sweep
from gpuce.formats.options import canonical, parse_options
from gpuce.formats.table import as_table
from gpuce.model.context import HostsRequest
from gpuce.model.errors import Refused
from gpuce.model.job import HandedFrom, JobSpec, Principal
from gpuce.model.parsers import target_names
from gpuce.model.placeholders import ARRAY_INDEX, expand_folder, names_in
from gpuce.model.sandbox import Sandbox
from gpuce.settings import Settings
from gpuce.shepherd import probe
from gpuce.system import owners
from gpuce.targets.host.options import options_for_host
from gpuce.targets.target import unexpressed
from gpuce.textfile import read_env_files

# The kernel's limit on one argument or variable.
_MAX_WORD_BYTES = 128 * 1024 - 1
_LOGS: set[OptionName] = {"stdout", "stderr"}
# Each is looked up on the loop.
_MOST_OWN_WAITS = 5 * MOST_IN_A_BATCH


class Request:
    """A checked submission for one target, with no ids yet. Nothing here depends on that target's answer."""

    def __init__(self, params: JobRequest, settings: Settings, target: str) -> None:
        self.context = params["context"].copy()
        self.lines = params["lines"]
        self.batch = params["batch"]
        self.handed = self.batch["jobs"] if self.batch else []
        # Its files are sent to a host, or have not been sent here yet.
        self.travels, self.unseen = settings.is_host(target), params["unseen"]
        self.typed_parameters = params["params"]
        self.typed = typed = parse_options(canonical(params["options"], "job"))
        forced = settings.forced()
        defaults = settings.defaults_for(target)
        self.context.pop("script", None)
        self.context.pop("for_host", None)
        self.script = script = _script_of(params, typed | forced, target, settings)
        given = script.beneath(typed, defaults, self.context) if script else typed
        self.parameters = sweep.parse_parameters(self.typed_parameters)
        if script:
            self.parameters = script.parameters | self.parameters
        self.table = {} if params["table"] is None else as_table(params["table"])
        self.is_sweep = bool(self.parameters or self.table) or self.lines is not None
        self.count = sweep.count_of(self.parameters, self.table)
        self.count *= 1 if self.lines is None else len(self.lines)
        if self.batch:
            self._take_jobs_from(self.batch)
        sweep.check_size(self.count)
        self.warnings = params["warnings"] + sweep.range_warnings(self.typed_parameters)
        self.warnings += script.warnings if script and not self.travels else []
        self.mounts = params["mounts"]
        self.current_folder, self.commit = params["cwd"], params["commit"]
        # Whether its checks may look at this machine's programs, and so tell the submitter about them.
        self.may_see_machine = not (self.travels or self.unseen)
        # A grid job says whose it is, and has its own words for the options.
        self._claims: dict[str, Any] = {name: value for name, value in params["identity"].items() if value}
        by_script = script.job.spelling if script and script.job else {}
        self.directives = {name: word for name, word in by_script.items() if name not in typed}
        self.spelling = params["spelling"] | self.directives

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
        if self.batch and not params["sandbox"]:
            for name in _LOGS:
                values.pop(name, None)  # They are copied to where its submitter wants them.
        if self.travels or self.batch:
            values.pop("snapshot", None)  # It runs in a copy anyway.
        if "snapshot" not in given and (params["sandbox"] or probe.VARIABLE in self.context["named"]):
            values.pop("snapshot", None)  # It has no use for the project.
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
        if "pack" not in values and "pack_time" not in given:
            values.pop("pack_time", None)
        if not (self.is_sweep or self.batch):
            for name in specs.FOR_PACKING:
                values.pop(name, None)  # One job is best in an allocation of its own.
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
        if self.travels:
            self.context["for_host"] = _for_host(params, script, values, typed | forced, defaults)
        self.spec = JobSpec(
            command=tuple(params["command"]), foreground=params["foreground"], sandbox=sandbox, **values
        )
        if script:
            folder = os.path.abspath(os.path.join(params["cwd"], {**defaults, **typed}.get("cwd", "")))
            self.spec = script.complete(self.spec, self.context, folder)
        if (self.parameters or self.table) and not self.batch:
            self._match_placeholders(params["cwd"])
        self.first_params = next(sweep.combinations(self.parameters, self.table))
        # What a repeat with the same key must match. Defaults may have changed since, so they are left out.
        self.identity = {
            "command": params["command"],
            # A payload is often in a temporary file, whose name differs each time.
            "options": {**typed, "payload": True} if "payload" in typed else typed,
            "target": ",".join(targets_of(params, settings)),
            "cwd": self.spec.cwd,
            "parameters": self.parameters,
            "lines": self.lines,
        }
        if params["sandbox"] is not None:
            files = {name: value for name, value in params["sandbox"].items() if name != "keep_paths"}
            self.identity |= {"sandbox": files, "claims": self._claims}
        if script and self.spec.script:
            self.identity |= {"script": script.text}
        if self.table:
            self.identity |= {"table": self.table}
        if self.batch:
            # Its key is unique, and its submitter's settings for this host may have changed since.
            self.identity = {"options": {}}
        self._check()

    def _take_jobs_from(self, batch: HandedBatch) -> None:
        jobs = batch["jobs"]
        if not 0 < len(jobs) <= MOST_IN_A_BATCH or len({job["line"] is None for job in jobs}) > 1:
            raise Refused(
                f"a batch has 1 to {MOST_IN_A_BATCH:,} jobs, and a line for all of them or for none"
            )
        numbers = batch["submission"], *(job[key] for job in jobs for key in ("id", "attempts"))
        if not all(0 <= number < 10**18 for number in numbers):
            raise Refused("a batch's ids and counts of attempts are whole numbers of up to 18 digits")
        if sum(len(job["after"]) for job in jobs) > _MOST_OWN_WAITS:
            raise Refused(f"the jobs of a batch may wait for up to {_MOST_OWN_WAITS:,} others of their own")
        self.parameters, self.count = {}, len(jobs)
        self.table = as_table([job["params"] for job in jobs]) if jobs[0]["params"] else {}
        self.lines = [job["line"] for job in jobs if job["line"] is not None] or None
        self.is_sweep = bool(batch["sweep"] or self.table or self.lines or self.count > 1)

    @property
    def origin(self) -> HandedFrom | None:
        return self.batch and HandedFrom(
            submission=self.batch["submission"],
            ids=tuple(job["id"] for job in self.batch["jobs"]),
            attempts=tuple(job["attempts"] for job in self.batch["jobs"]),
            joined_logs=self.batch["joined_logs"],
        )

    @property
    def values(self) -> dict[str, list[str]]:
        """All that each parameter and each column can be."""
        return self.table | self.parameters

    @property
    def waits_for_others(self) -> bool:
        return bool(self.after or self.after_any or self.after_each) or any(
            job["after"] for job in self.handed
        )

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

    @property
    def first_folder(self) -> str:
        return expand_folder(self.spec.cwd, self.first_params)

    def word_for(self, option: str) -> str:
        """The script's directive, if that has set it."""
        return self.directives.get(option, option)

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
        return [self.spelling.get(name) or flag(name) for name in asked]

    def _match_placeholders(self, current_folder: str) -> None:
        """Each parameter must be used. The table's columns take the spellings by which they are."""
        spec = self.spec
        texts = chain(
            spec.command, self.lines or (), self.context["named"].values(), [spec.name or "", spec.cwd]
        )
        used = {name for text in texts for name in names_in(text)}
        outputs = chain(*spec.sandbox.outputs) if spec.sandbox and self.table else ()
        for path in filter(None, [spec.stdout, spec.stderr, *outputs]):
            used |= names_in(path) - {"id"}
        used |= {ARRAY_INDEX} if "array" in self.spelling else set()
        if self.table:
            self.table = columns.as_spelt(self.table, used, self.parameters)
            self.warnings += columns.check(self.table, used, self.parameters)
        for name in self.parameters.keys() - used:
            raise Refused(
                f"param: {name} is not used; write {{{name}}} in an argument, the name or a variable"
            )
        for name in names_in(spec.cwd) & self.values.keys():
            if name in names_in(current_folder):
                raise Refused(f"the current folder's path holds {{{name}}}; give that parameter another name")
            if spec.sandbox is not None:
                raise Refused(
                    "a job with --input or --output runs in its sandbox, so --cwd takes no parameters"
                )

    def _check(self) -> None:
        spec = self.spec
        if self.lines is not None and (spec.command or not self.lines):
            raise Refused(
                "give either a command or --commands" if spec.command else "the commands file has no commands"
            )
        if self.lines is None and not (spec.command[0] if spec.command else spec.image):
            raise Refused(
                "there is no command; put it after the options, as in `gpuce submit -g 2 python train.py`"
            )
        texts = [*spec.command, *(self.lines or ()), *self.context["named"].values()]
        words = chain(spec.command, self.lines or (), map("=".join, self.context["named"].items()))
        if any("\0" in word or len(word.encode(errors="replace")) > _MAX_WORD_BYTES for word in words):
            raise Refused("an argument or variable holds a NUL or is longer than Linux's limit of 128 KiB")
        if self.values:
            texts += [spec.stdout or "", spec.stderr or "", *self.table]
        if not all(line.strip() for line in self.lines or ()):
            raise Refused("a command is blank")
        if any(map(shell.is_continued, self.lines or ())):
            raise Refused("a command ends in \\, and nothing follows; give all its lines as one command")
        try:
            for text in *texts, spec.name or "", *self._claims.values(), *chain(*self.values.values()):
                os.fsencode(text)
        except UnicodeEncodeError as error:
            raise Refused(f"{error.object[:60]!r} is not text that a program can be given") from None
        if spec.foreground and "array" in self.spelling:
            raise Refused(f"`run` runs one job, and not {self.spelling['array']}; use `gpuce submit --wait`")
        if spec.foreground and self.is_sweep:
            raise Refused("`run` runs one job; use `gpuce submit --wait` for a sweep")
        specs.check(spec, self.word_for("signal"))


def targets_of(params: JobRequest, settings: Settings) -> list[str]:
    """One, or those of `--on a,b`."""
    typed = canonical(params["options"], "job")
    chosen = parse_options({"target": typed["target"]} if "target" in typed else {}) | settings.forced()
    return target_names(chosen.get("target") or params["default_target"] or settings.default_target)


def _for_host(
    params: JobRequest,
    script: scripts.SubmittedScript | None,
    values: Options,
    typed: Options,
    defaults: Options,
) -> HostsRequest:
    """Nothing that follows from a script's directives is passed on, or it would override them there."""
    if script and script.job:
        values = {name: value for name, value in defaults.items() if name not in script.job.options} | typed
    file = params["script"]
    return {
        "options": options_for_host(values, {}),
        "script": file and {"name": file["name"], "text": file["text"], "role": file["role"]},
    }


def _script_of(
    params: JobRequest, typed: Options, target: str, settings: Settings
) -> scripts.SubmittedScript | None:
    file = params["script"]
    return scripts.SubmittedScript(file, params, typed, target, settings) if file else None


def _split(words: tuple[str, ...]) -> list[str]:
    """`--after "$(gpuce submit ...)"` gives several ids in one word."""
    return [part for word in words for part in word.replace(",", " ").split()]
