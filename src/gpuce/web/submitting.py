"""The route that takes a job, as JSON or as JDL."""

import secrets

from msgspec import Struct

from gpuce.api import calls
from gpuce.api.calls import RemoteSubmission
from gpuce.api.requests import RemoteJob
from gpuce.api.types import Accepted, Preview
from gpuce.connections.validation import checked_params
from gpuce.formats.jdl import parse_jdl
from gpuce.formats.text import decode
from gpuce.model.errors import Refused
from gpuce.model.sandbox import scheme_of
from gpuce.web.routing import JSON, Exchange, UploadId, route


class SubmitQuery(Struct):
    dry_run: bool = False
    # These three are for JDL. A JSON job has them in its body.
    upload: UploadId | None = None
    on: str | None = None
    queue: str | None = None


@route("POST", "/jobs", Accepted | Preview, SubmitQuery, {JSON: RemoteJob, "text/plain": None}, 201)
async def submit(exchange: Exchange, asked: SubmitQuery) -> Accepted | Preview:
    """Submit a job or a sweep, as JSON or as JDL. An `Idempotency-Key` header makes repeating it safe.

    A `Gpuce-Commit` header is recorded as its git commit.
    """
    # Before the body is read, let alone parsed.
    await exchange.call(calls.MAY_SUBMIT, {})
    warnings: list[str] = []
    if exchange.request.headers.get("content-type", "").lower().startswith(JSON):
        job = checked_params(RemoteJob, await exchange.json())
    else:
        text = decode(await exchange.body(), "the JDL")
        if text.lstrip().startswith("{"):
            raise Refused("this is not JDL; send JSON with the header Content-Type: application/json")
        job, warnings = await exchange.pool.in_thread(lambda: _from_jdl(text))
    given = {"target": asked.on, "queue": asked.queue, "key": exchange.request.headers.get("idempotency-key")}
    submission: RemoteSubmission = {
        **job,
        "options": job["options"] | {name: value for name, value in given.items() if value},
        "upload": asked.upload or job["upload"],
        "nonce": secrets.token_hex(16),
        "commit": exchange.request.headers.get("gpuce-commit"),
    }
    answer: Accepted | Preview
    if asked.dry_run:
        answer = await exchange.call(calls.PREVIEW_REMOTE, submission)
    else:
        answer = await exchange.call(calls.SUBMIT_REMOTE, submission)
    answer["warnings"] = warnings + answer["warnings"]
    return answer


def _from_jdl(text: str) -> tuple[RemoteJob, list[str]]:
    parts = parse_jdl(text, "the JDL")
    # Whatever its path was at home, a local input was uploaded under its name.
    inputs = [(name, source if scheme_of(source) else name) for name, source in parts["sandbox"]["inputs"]]
    job: RemoteJob = {
        "command": parts["command"],
        "options": {str(name): value for name, value in parts["options"].items()},
        "params": {},
        "table": None,
        "commands": None,
        "file_variables": [],
        "sandbox": {**parts["sandbox"], "inputs": inputs},
        "script": None,
        "batch": None,
        "upload": None,
        "vo": parts["identity"]["vo"],
    }
    return job, parts["warnings"]
