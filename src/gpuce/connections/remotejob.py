"""From a submission to what a service takes, which is nothing of the submitter's machine but its files."""

from __future__ import annotations

import hashlib
import os

from gpuce.api.options import Options
from gpuce.api.requests import JobRequest, RemoteJob, SandboxRequest, ScriptText
from gpuce.model.errors import Refused
from gpuce.model.payloads import PAYLOAD
from gpuce.model.sandbox import scheme_of
from gpuce.system.inputs import check_input
from gpuce.system.localtext import from_daemon
from gpuce.system.variables import copied, with_value


def remote_job(request: JobRequest, upload: str) -> RemoteJob:
    options: Options = {"key": request["nonce"], **request["options"]}
    if request["default_target"]:
        options.setdefault("target", request["default_target"])
    if "cwd" in options:
        raise Refused("a remote job runs in a sandbox, so leave out --cwd; --input sends files there")
    if "payload" in options:
        options["payload"] = PAYLOAD
    environ = request["context"]["environ"]
    options["env"] = [with_value(one, environ) for one in options.get("env", ())]
    sandbox: SandboxRequest = request["sandbox"] or {"inputs": []}
    local = local_inputs(request)
    inputs = [(name, name if name in local else source) for name, source in sandbox["inputs"]]
    return {
        "command": request["command"],
        "options": {str(name): value for name, value in options.items()},
        "params": request["params"],
        "table": request["table"],
        "commands": request["lines"],
        "file_variables": [
            {**one, "pieces": one["pieces"] or [copied(one["name"], environ)]}
            for one in request["file_variables"]
        ],
        "sandbox": {**sandbox, "inputs": inputs},
        "script": _script(request),
        "batch": request["batch"],
        "upload": upload if local else None,
        "vo": request["identity"]["vo"],
    }


def upload_id(request: JobRequest) -> str:
    """A repeat must be the same job in every respect, and so must name the same upload."""
    key = str(request["options"].get("key", request["nonce"])).strip()
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]


def local_inputs(request: JobRequest) -> dict[str, str]:
    """The path for each name. All are checked before any is sent."""
    paths = {
        name: from_daemon(os.path.join(request["cwd"], source))
        for name, source in (request["sandbox"]["inputs"] if request["sandbox"] else ())
        if not scheme_of(source)
    }
    if payload := request["options"].get("payload"):
        paths[PAYLOAD] = from_daemon(str(payload))
    for path in paths.values():
        check_input(path)
    return paths


def _script(request: JobRequest) -> ScriptText | None:
    """Unless it was found on this machine only, where the job will not look for it."""
    script = request["script"]
    if script is None or (
        script["role"] != "copy" and (not request["sandbox"] or os.path.isabs(script["name"]))
    ):
        return None
    return {"name": script["name"], "text": script["text"], "role": script["role"]}
