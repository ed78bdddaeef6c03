"""Routes for jobs and their controls."""

import secrets
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gpuce.formats.jdl import parse_jdl
from gpuce.formats.text import decode
from gpuce.model.errors import Refused
from gpuce.model.remote import RemoteJob, UploadId
from gpuce.model.sandbox import scheme_of
from gpuce.model.states import State
from gpuce.web import shapes
from gpuce.web.routing import Exchange, checked, route

JobId = Annotated[int, Meta(ge=1, lt=10**18)]


class OneJob(Struct):
    id: JobId


class Filter(Struct, kw_only=True):
    # Ids, ranges such as 12-40, and sweep:12.
    id: list[str] = []
    name: str | None = None
    state: list[State] = []

    def selection(self) -> dict[str, Any]:
        return {"ids": self.id or None, "name": self.name, "states": self.state}


class Paged(Filter, kw_only=True):
    after: Annotated[int, Meta(ge=0, lt=10**18)] = 0
    limit: Annotated[int, Meta(ge=1, le=2000)] = 200


@route("GET", "/jobs", shapes.Page, Paged)
async def list_jobs(exchange: Exchange, asked: Paged) -> Any:
    """A page of jobs, in the order of their ids."""
    jobs = await exchange.call("jobs", after=asked.after, limit=asked.limit, **asked.selection())
    return {"jobs": jobs, "next": jobs[-1]["id"] if len(jobs) == asked.limit else None}


class Submitting(Struct):
    dry_run: bool = False
    # These three are for JDL. A JSON job has them in its body.
    upload: UploadId | None = None
    on: str | None = None
    queue: str | None = None


@route(
    "POST",
    "/jobs",
    shapes.Accepted | shapes.Preview,
    Submitting,
    {"application/json": RemoteJob, "text/plain": None},
    201,
)
async def submit(exchange: Exchange, asked: Submitting) -> Any:
    """Submit a job or a sweep, as JSON or as JDL. An `Idempotency-Key` header makes repeating it safe."""
    # Before the body is read, let alone parsed.
    await exchange.call("may_submit")
    warnings: list[str] = []
    if exchange.request.headers.get("content-type", "").lower().startswith("application/json"):
        job = checked(await exchange.json(), RemoteJob)
    else:
        text = decode(await exchange.body(), "the JDL")
        if text.lstrip().startswith("{"):
            raise Refused("this is not JDL; send JSON with the header Content-Type: application/json")
        job, warnings = await exchange.daemons.in_thread(lambda: _from_jdl(text))
    given = {"target": asked.on, "queue": asked.queue, "key": exchange.request.headers.get("idempotency-key")}
    options = job.options | {name: value for name, value in given.items() if value}
    job = msgspec.structs.replace(job, options=options, upload=asked.upload or job.upload)
    sent = {"job": msgspec.to_builtins(job), "dry_run": asked.dry_run, "nonce": secrets.token_hex(16)}
    answer = await exchange.call("submit_remote", **sent)
    answer["warnings"] = warnings + answer["warnings"]
    return answer if asked.dry_run else {"id": answer.pop("first"), **answer}


def _from_jdl(text: str) -> tuple[RemoteJob, list[str]]:
    parts = parse_jdl(text, "the JDL", lambda pattern: [pattern])
    sandbox = parts["sandbox"]
    # Whatever its path was at home, a local input was uploaded under its name.
    sandbox["inputs"] = [(name, source if scheme_of(source) else name) for name, source in sandbox["inputs"]]
    fields = {"command": parts["command"], "options": parts["options"], "sandbox": sandbox}
    return checked({**fields, "vo": parts.get("identity", {}).get("vo")}, RemoteJob), parts.get(
        "warnings", []
    )


@route("GET", "/queue", shapes.Queue)
async def queue(exchange: Exchange, asked: object) -> Any:
    """Up to 200 unfinished and recently ended jobs, and the number of others in each state."""
    return await exchange.call("recent")


@route("GET", "/jobs/{id}", shapes.Job, OneJob)
async def show(exchange: Exchange, asked: OneJob) -> Any:
    """A job, with its events and its use so far."""
    return await exchange.call("show", job=str(asked.id))


@route("GET", "/jobs/{id}/why", shapes.Job, OneJob)
async def why(exchange: Exchange, asked: OneJob) -> Any:
    """The same after a fresh look, with `details` of what is in its way."""
    return await exchange.call("why", job=str(asked.id))


class Action(OneJob):
    verb: shapes.Verb


@route("POST", "/jobs/{id}/controls/{verb}", shapes.Changed, Action)
async def control_job(exchange: Exchange, asked: Action) -> Any:
    """Act on one job."""
    result = await exchange.call("control", verb=asked.verb, asked_at=time.time(), ids=[str(asked.id)])
    if result["problems"]:
        raise Refused(result["problems"][0])
    return result


class Verb(Struct):
    verb: shapes.Verb


@route("POST", "/controls/{verb}", shapes.Changed, Verb, {"application/json": shapes.Selection})
async def control_jobs(exchange: Exchange, asked: Verb) -> Any:
    """Act on several jobs. Those that were named and cannot be acted on are listed as `problems`."""
    await exchange.call("control", verb=asked.verb, asked_at=0, ids=[])
    chosen = checked(await exchange.json(), shapes.Selection)
    if chosen.ids is None and chosen.name is None and not (chosen.states or chosen.all):
        raise Refused("which jobs? Give ids, name, states or all")
    selection = {"ids": chosen.ids, "name": chosen.name, "states": chosen.states}
    return await exchange.call("control", verb=asked.verb, asked_at=time.time(), **selection)


class Choosing(Filter, kw_only=True):
    unfinished: bool = False


@route("GET", "/ids", list[str], Choosing)
async def ids(exchange: Exchange, asked: Choosing) -> Any:
    """The ids of your own jobs, as ranges."""
    return await exchange.call("select", unfinished=asked.unfinished, **asked.selection())


class Waiting(Struct):
    id: list[str] = []
    timeout: Annotated[float, Meta(ge=0, le=30)] = 0
    # Whether an id that has no job is an error.
    strict: bool = True


@route("GET", "/wait", shapes.Progress, Waiting)
async def wait(exchange: Exchange, asked: Waiting) -> Any:
    """Answers when the jobs have all ended, or after `timeout` seconds."""
    return await exchange.call("wait", ids=asked.id, timeout=asked.timeout, strict=asked.strict)
