"""Routes about the site and the service: GLUE, health and the OpenAPI document."""

import dataclasses
from typing import Any, Literal

import msgspec
from msgspec import Struct
from starlette.responses import Response

from gpuce.api import calls
from gpuce.grid.glue.description import describe
from gpuce.grid.glue.ldif import render
from gpuce.model.errors import GpuceError, Refused
from gpuce.settings.site import SiteSettings
from gpuce.web.openapi import document
from gpuce.web.routing import Exchange, route


@route("GET", "/health", dict[str, str], open_to_all=True)
async def health(exchange: Exchange, asked: object) -> dict[str, str]:
    """Whether the daemon answers. It needs no token."""
    try:
        await dataclasses.replace(exchange, token="").call(calls.WHOAMI, {})
    except Refused:
        pass  # It is there to say so.
    except GpuceError:
        raise GpuceError("the daemon does not answer") from None
    return {"status": "ok"}


@route("GET", "/openapi.json", dict[str, Any])
async def openapi(exchange: Exchange, asked: object) -> Any:
    """This document."""
    await exchange.call(calls.WHOAMI, {})
    return document()


class GlueQuery(Struct):
    on: list[str] = []
    # In place of the name in the settings.
    site: str | None = None
    format: Literal["json", "ldif"] = "json"
    schema: Literal["2.0", "2.1"] = "2.0"


@route("GET", "/glue", {"application/json": dict[str, list[dict[str, Any]]], "text/plain": None}, GlueQuery)
async def glue(exchange: Exchange, asked: GlueQuery) -> Any:
    """The site in GLUE 2, as `gpuce glue` prints it. `schema` is for LDIF."""
    site = msgspec.convert(await exchange.call(calls.SITE_FACTS, {}), SiteSettings)
    site = msgspec.structs.replace(site, name=site.named(asked.site))
    description = await exchange.pool.in_thread(lambda: describe(exchange.connection(), site, {}, asked.on))
    if asked.format == "json":
        return description
    return Response(render(description, asked.schema), media_type="text/plain")
