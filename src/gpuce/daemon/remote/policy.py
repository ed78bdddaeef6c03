"""A remote job as a submission. It runs in a sandbox, names no path of this machine, and inherits nothing."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import msgspec

from gpuce.api.calls import RemoteSubmission
from gpuce.api.options import OPTIONS, OptionName, Options, flag
from gpuce.api.requests import JobRequest
from gpuce.daemon.request import Request
from gpuce.formats.options import canonical
from gpuce.model.errors import Forbidden, Refused
from gpuce.model.parsers import text, word
from gpuce.model.payloads import PAYLOAD
from gpuce.model.placeholders import names_in
from gpuce.model.sandbox import Sandbox, inner_path, scheme_of
from gpuce.settings import Settings
from gpuce.settings.remote import ServeSettings, offered_targets


def allowed_target(named: str | None, site: Settings) -> str:
    """One, or several with commas between."""
    offered = offered_targets(site)
    for name in (name for name in named.split(",") if name not in offered) if named else ():
        raise Forbidden(f"this site does not offer the target {name[:60]!r}; it has {', '.join(offered)}")
    return named or offered[0]


def request_for(
    job: RemoteSubmission, uploads: str, environ: Mapping[str, str], site: Settings
) -> JobRequest:
    """`uploads` is the folder of the files that came with it, and `environ` is for the site's own tools."""
    options, settings = canonical(job["options"], "options"), site.serve
    for name in options:
        check_option(name, flag(name), settings)
    try:
        options["target"] = allowed_target(word(options["target"]) if "target" in options else None, site)
        copied = [variable for variable in options.get("env", ()) if "=" not in text(variable)]
        for name in copied + [
            variable["name"] for variable in job["file_variables"] if not variable["pieces"]
        ]:
            raise ValueError(f"the variable {name} needs a value, as NAME=VALUE")
        if options.get("payload", PAYLOAD) != PAYLOAD:
            raise ValueError(f"payload: upload it as {PAYLOAD}, and give that name")
        _confine_streams(options)
        sandbox = _confined(msgspec.convert(job["sandbox"], Sandbox), settings)
    except (ValueError, msgspec.ValidationError) as error:
        raise Refused(str(error)) from None
    return {
        "command": job["command"],
        "options": {**options, "clean_env": True, "cwd": uploads},
        "params": job["params"],
        "table": job["table"],
        "lines": job["commands"],
        "file_variables": job["file_variables"],
        "sandbox": msgspec.to_builtins(sandbox),
        "script": {**job["script"], "variables": {}, "one_job": False} if job["script"] else None,
        "batch": job["batch"],
        "unseen": False,
        "identity": {"subject": None, "vo": job["vo"]},
        "spelling": {"project": "a project, which needs a sandbox"} if sandbox.project else {},
        "warnings": [],
        "cwd": uploads,
        "commit": job["commit"],
        "context": {"environ": dict(environ), "umask": 0o077, "remote": True},
        "default_target": None,
        "foreground": False,
        "mounts": None,
        "nonce": job["nonce"],
    }


def check_request(request: Request, settings: ServeSettings) -> None:
    """A script may ask for no more than could have been typed, and a sweep's values may lead no log astray."""
    _check_filled_in(request.typed, request.values)
    if request.script is None or (job := request.script.job) is None:
        return
    for name, value in job.options.items():
        if value is not None:
            check_option(name, job.spelling.get(name) or f"the script's {flag(name)}", settings)
    for variable, value in job.options.get("env", ()):
        if value is None:
            raise Refused(f"{job.spelling['env']}: the variable {variable} needs a value, as NAME=VALUE")
    streams: Options = {
        name: getattr(request.spec, name) for name in job.options if name in ("stdout", "stderr")
    }
    try:
        _confine_streams(streams)
        _check_filled_in(streams, request.values)
    except (ValueError, Refused) as error:
        raise Refused(f"the script's --output or --error: {error}") from None
    request.spec = msgspec.structs.replace(request.spec, **streams)


def check_option(name: OptionName, spelt: str, settings: ServeSettings) -> None:
    if OPTIONS[name].remote == "never":
        raise Refused(f"{spelt} is only for jobs from this machine; a remote job has only its sandbox")
    if OPTIONS[name].remote == "if_allowed" and name not in settings.allow_options:
        raise Forbidden(f"this site does not let remote jobs use {spelt}")


def _confine_streams(options: Options) -> None:
    for stream in (name for name in options if name in ("stdout", "stderr")):
        options[stream] = inner_path(options[stream])


def _check_filled_in(options: Options, parameters: Mapping[str, list[str]]) -> None:
    for stream in (name for name in options if name in ("stdout", "stderr")):
        values = [value for name in names_in(options[stream]) for value in parameters.get(name, ())]
        if "name" in names_in(options[stream]) or any(
            "/" in value or not value.strip(".") for value in values
        ):
            raise Refused(f"{stream} could lead out of the job's folder; use {{id}}, or plain parameters")


def _confined(sandbox: Sandbox, settings: ServeSettings) -> Sandbox:
    for name, source in sandbox.inputs:
        if scheme_of(source):
            _check_transfer(source, settings)
        elif source != name:
            raise ValueError(
                f"the input {source} is not an upload; upload it, and give its name as the source"
            )
    for pattern, destination in sandbox.outputs:
        inner_path(pattern)
        if destination is not None:
            _check_transfer(destination, settings)
    names = {name for name, _ in sandbox.inputs}
    for name in {*sandbox.programs, *filter(None, [sandbox.proxy])} - names:
        raise ValueError(f"{name} is not among the inputs")
    if sandbox.project not in (None, "."):
        inner_path(sandbox.project)
    if sandbox.stdin not in (None, "/dev/null"):
        inner_path(sandbox.stdin)
    return msgspec.structs.replace(sandbox, no_redirects=True)


def _check_transfer(uri: str, settings: ServeSettings) -> None:
    parts = urlsplit(uri)
    origin = f"{parts.scheme}://{parts.netloc}".lower()
    # Parsers disagree about what the host is once these appear.
    plain = parts.hostname and uri.lower().startswith(origin) and not set(parts.netloc) & set("@\\{}% ")
    if (
        not plain
        or parts.scheme == "file"
        or not any(fnmatchcase(origin, one.lower().rstrip("/")) for one in settings.allow_transfers)
    ):
        allowed = ", ".join(settings.allow_transfers) or "none; upload inputs, and fetch outputs afterwards"
        # This goes into the audit log, and the rest of the URI may hold a password or a signature.
        place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"[:200]
        place += " and a user's name" * ("@" in parts.netloc)
        raise Forbidden(
            f"this site does not let remote jobs transfer files with {place} (it allows {allowed})"
        )
