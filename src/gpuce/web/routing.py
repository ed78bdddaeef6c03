"""A route's one description, from which both its checks and its part of the OpenAPI document follow."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from gpuce.api.calls import WHOAMI, Call, Given, Params, Result
from gpuce.api.requests import UPLOAD_ID
from gpuce.connections.local import SocketConnection
from gpuce.connections.validation import checked_struct
from gpuce.model.errors import Refused, TooLarge, suggestion
from gpuce.model.units import format_size
from gpuce.web.daemons import ConnectionPool

PREFIX = "/api/v1"
JSON = "application/json"
_MAX_DEPTH = 10
_CHECK_SECONDS = 1
UploadId = Annotated[str, Meta(pattern=UPLOAD_ID)]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class NoParameters(Struct):
    pass


@dataclass(frozen=True)
class Operation:
    name: str
    description: str | None
    method: str
    path: str
    handler: Callable[[Exchange, Any], Awaitable[Any]]
    # Its path and query parameters, as the fields of one struct.
    parameters: type[Struct]
    # For each media type, the body's type or None for bytes.
    takes: dict[str, Any]
    gives: dict[str, Any]
    status: int = 200
    open_to_all: bool = False
    needs_body: bool = True


OPERATIONS: list[Operation] = []


def route(
    method: str,
    path: str,
    gives: Any,
    parameters: type[Struct] = NoParameters,
    takes: dict[str, Any] | None = None,
    status: int = 200,
    open_to_all: bool = False,
    prefix: str = PREFIX,
) -> Callable[[Handler], Handler]:
    """For a route that is more than one call. The handler's docstring describes it.

    `gives` is the type of its JSON, or a table like `takes`.
    """

    def register(handler: Handler) -> Handler:
        media = gives if isinstance(gives, dict) else {JSON: gives}
        OPERATIONS.append(
            Operation(
                handler.__name__,
                handler.__doc__,
                method,
                prefix + path,
                handler,
                parameters,
                takes or {},
                media,
                status,
                open_to_all,
            )
        )
        return handler

    return register


@dataclass
class Exchange:
    """One request, as a handler sees it."""

    request: Request
    token: str
    address: str
    pool: ConnectionPool
    max_body: int
    max_delay: float
    _checked_at: float = field(default_factory=time.monotonic)

    async def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        return await self.pool.in_thread(lambda: self.connection().call(call, params))

    def connection(self) -> SocketConnection:
        """For a thread of the pool."""
        return self.pool.connection(self.token, self.address)

    async def check_again(self) -> None:
        """For a long transfer, which must not outlast a ban or its token."""
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            await self.call(WHOAMI, {})
            self._checked_at = time.monotonic()

    async def body(self) -> bytes:
        too_large = TooLarge(f"a request's body may be {format_size(self.max_body)} at most")
        if int(self.request.headers.get("content-length", 0)) > self.max_body:
            raise too_large
        body = bytearray()
        async with asyncio.timeout(self.max_delay):
            async for piece in self.request.stream():
                body += piece
                if len(body) > self.max_body:
                    raise too_large
        return bytes(body)

    async def json(self, if_empty: object = None) -> Any:
        if not (body := await self.body()) and if_empty is not None:
            return if_empty
        try:
            document = json.loads(body)
            # JSON can spell half a character, which no name or argument can hold.
            os.fsencode(json.dumps(document, ensure_ascii=False))
        except (ValueError, RecursionError) as error:
            raise Refused(f"the body is not JSON: {error}") from None
        level = [document]
        for _ in range(_MAX_DEPTH):
            level = [inner for value in level for inner in _within(value)]
        if level:
            raise Refused(f"the body may be nested {_MAX_DEPTH} deep at most")
        return document


def _within(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def parse_parameters(request: Request, kind: type[Struct]) -> Struct:
    fields = {one.encode_name: one for one in msgspec.structs.fields(kind)}
    given: dict[str, object] = {}
    for name in request.query_params:
        if name not in fields:
            raise Refused(f"unknown parameter {name[:60]!r}{suggestion(name[:60], fields)}")
        values = request.query_params.getlist(name)
        given[name] = values if _takes_list(fields[name].type) else values[-1]
    return checked_struct(kind, given | request.path_params, from_text=True)


def _takes_list(kind: object) -> bool:
    return get_origin(kind) is list or any(map(_takes_list, get_args(kind)))


def json_response(document: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # ASCII, which can carry the escapes that stand for bytes that are not UTF-8.
    return Response(json.dumps(document, separators=(",", ":")), status, headers, "application/json")
