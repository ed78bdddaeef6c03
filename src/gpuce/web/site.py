"""Routes about the site and the service: devices, usage, GLUE, metrics, health and the OpenAPI document."""

from collections import Counter as Tally
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from starlette.responses import Response

from gpuce.grid.glue.description import describe
from gpuce.grid.glue.ldif import render
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.states import State
from gpuce.settings.site import SiteSettings
from gpuce.targets.target import DeviceStatus
from gpuce.web import shapes
from gpuce.web.openapi import document
from gpuce.web.routing import Exchange, Operation, route

_LASTING = CollectorRegistry()
_REQUESTS = Counter("gpuce_http_requests", "Requests answered", ["operation", "status"], registry=_LASTING)


def count_request(operation: Operation, status: int) -> None:
    _REQUESTS.labels(operation.handler.__name__, status).inc()


@route("GET", "/health", dict[str, str], open_to_all=True)
async def health(exchange: Exchange, asked: object) -> Any:
    """Whether the daemon answers. It needs no token."""
    try:
        await exchange.daemons.call("", "whoami")
    except Refused:
        pass  # It is there to say so.
    except GpuceError:
        raise GpuceError("the daemon does not answer") from None
    return {"status": "ok"}


@route("GET", "/me", shapes.Identity)
async def me(exchange: Exchange, asked: object) -> Any:
    """Whom the token stands for, and the site's targets."""
    return await exchange.call("whoami")


@route("GET", "/openapi.json", dict[str, Any])
async def openapi(exchange: Exchange, asked: object) -> Any:
    """This document."""
    await exchange.call("whoami")
    return document()


class Target(Struct):
    on: str | None = None


@route("GET", "/devices", list[DeviceStatus], Target)
async def devices(exchange: Exchange, asked: Target) -> Any:
    """Each device of a target, its state, and who or what is in the way."""
    return await exchange.call("gpus", target=asked.on, environ={})


class Period(Struct):
    # Of user, vo, model, target, and month or day.
    by: list[str] = []
    since: str | None = None
    until: str | None = None
    month: str | None = None
    timezone: str | None = None


@route("GET", "/usage", shapes.Usage, Period)
async def usage(exchange: Exchange, asked: Period) -> Any:
    """GPU-hours held, used and wasted, as `gpuce usage` reports them."""
    period = {"since": asked.since, "until": asked.until, "month": asked.month, "timezone": asked.timezone}
    return await exchange.call("usage_report", by=list(dict.fromkeys(asked.by)) or ["user"], **period)


class Published(Struct):
    on: list[str] = []
    # In place of the name in the settings.
    site: str | None = None
    format: Literal["json", "ldif"] = "json"
    schema: Literal["2.0", "2.1"] = "2.0"


@route("GET", "/glue", {"application/json": dict[str, list[dict[str, Any]]], "text/plain": None}, Published)
async def glue(exchange: Exchange, asked: Published) -> Any:
    """The site in GLUE 2, as `gpuce glue` prints it. `schema` is for LDIF."""
    site = msgspec.convert(await exchange.call("site_facts"), SiteSettings)
    site = msgspec.structs.replace(site, name=site.named(asked.site))
    call = partial(exchange.daemons.call_now, exchange.token)
    description = await exchange.daemons.in_thread(partial(describe, call, site, {}, asked.on))
    if asked.format == "json":
        return description
    return Response(render(description, asked.schema), media_type="text/plain")


@route("GET", "/metrics", {"text/plain": None})
async def metrics(exchange: Exchange, asked: object) -> Response:
    """Jobs and this machine's devices by state, and requests, for Prometheus."""
    now = CollectorRegistry()
    counts = (await exchange.call("status"))["jobs"]
    jobs = Gauge("gpuce_jobs", "Stored jobs", ["state"], registry=now)
    for state in State:
        jobs.labels(state).set(counts.get(state, 0))
    cards = Gauge("gpuce_devices", "This machine's devices", ["state"], registry=now)
    with suppress(GpuceError):  # A head node has none.
        for name, count in Tally(
            one["state"] for one in await exchange.call("gpus", target="local", environ={})
        ).items():
            cards.labels(name).set(count)
    return Response(generate_latest(now) + generate_latest(_LASTING), media_type="text/plain; version=0.0.4")
