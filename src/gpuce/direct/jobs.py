"""From a submission to what a host's agent takes."""

from __future__ import annotations

from gpuce.api.agent import TravellingJob
from gpuce.api.requests import JobRequest, ScriptText
from gpuce.connections.remotejob import remote_job

# They tell a program what its terminal can do.
_OF_A_TERMINAL = "TERM", "COLORTERM"


def travelling_job(request: JobRequest, copy: str | None, folder: str, on: str | None) -> TravellingJob:
    """`on` is the target there, unless the job names one."""
    options = dict(request["options"])
    # The copy stands for both.
    options.pop("cwd", None)
    options.pop("snapshot", None)
    if request["foreground"]:
        known = [name for name in _OF_A_TERMINAL if name in request["context"]["environ"]]
        options["env"] = [*known, *options.get("env", ())]
    job = remote_job({**request, "options": options, "default_target": request["default_target"] or on}, "")
    return {
        "copy": copy,
        "folder": folder,
        "command": job["command"],
        "options": job["options"],
        "params": job["params"],
        "table": job["table"],
        "lines": job["commands"],
        "variables": job["file_variables"],
        "sandbox": job["sandbox"] if request["sandbox"] else None,
        "script": job["script"] or _script_in_project(request),
        "vo": job["vo"],
        "commit": request["commit"],
        "foreground": request["foreground"],
        "run_input": request["context"].get("run_input"),
        "batch": None,
        "nonce": request["nonce"],
    }


def _script_in_project(request: JobRequest) -> ScriptText | None:
    """One that is named by a relative path travels with the project, and so its directives hold there too."""
    script = request["script"]
    if (
        script is None
        or script["name"].startswith("/")
        or (script["role"] == "program" and "/" not in script["name"])
    ):
        return None
    return {"name": script["name"], "text": script["text"], "role": script["role"]}
