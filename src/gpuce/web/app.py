"""The application: who gets in, how often, and how a failure is answered."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gpuce.api.calls import WHOAMI
from gpuce.api.types import ServeLimits
from gpuce.model.errors import Forbidden, GpuceError, NotFound, NotRunnable, Refused, TooLarge, Unauthorized
from gpuce.model.tokens import digest
from gpuce.web import calls, metrics, page, sandboxes, site, submitting  # noqa: F401 (importing them registers their routes)
from gpuce.web.daemons import ConnectionPool
from gpuce.web.rates import Rates
from gpuce.web.routing import OPERATIONS, Exchange, Operation, json_response, parse_parameters

_STATUS = {Unauthorized: 401, Forbidden: 403, NotFound: 404, TooLarge: 413, Refused: 400, GpuceError: 503}
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}


class App:
    """A token is taken only from the Authorization header. With no cookies, no other site can act for a user."""

    def __init__(self, limits: ServeLimits, only_from: str | None) -> None:
        self._limits = limits
        self._proxy = only_from
        self._pool = ConnectionPool(limits["max_connections"])
        self._by_token = Rates(limits["max_rate"], 2 * limits["max_rate"])
        self._failures = Rates(20, 400)
        by_path: dict[str, dict[str, Operation]] = {}
        for operation in OPERATIONS:
            # A sandbox's file may be in a folder, so its name takes the rest of the path.
            by_path.setdefault(operation.path.replace("{name}", "{name:path}"), {})[operation.method] = (
                operation
            )
        routes = [
            Route(path, partial(self._serve, methods), methods=list(methods))
            for path, methods in by_path.items()
        ]
        self._starlette = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        self._starlette.router.redirect_slashes = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A stream whose token is revoked or whose job is purged is broken off, so its reader knows it is not whole.
        with suppress(GpuceError):
            await self._starlette(scope, receive, send)

    async def _serve(self, methods: dict[str, Operation], request: Request) -> Response:
        operation = methods.get(request.method) or methods["GET"]
        try:
            response = await self._answer(operation, request)
        except GpuceError as error:
            status = next(status for kind, status in _STATUS.items() if isinstance(error, kind))
            if status == 401 and not self._failures.spend(self._address(request)):
                status = 429
            headers = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}}.get(status)
            if isinstance(error, NotRunnable):
                headers = {"Gpuce-Error": type(error).__name__}
            response = json_response({"error": str(error)}, status, headers)
        except (ClientDisconnect, TimeoutError):
            message = "the request was cut off, or took too long to send"
            response = json_response({"error": message}, 408, {"Connection": "close"})
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        metrics.count_request(operation, response.status_code)
        return response

    async def _answer(self, operation: Operation, request: Request) -> Response:
        if self._proxy and _peer(request) != self._proxy:
            raise Forbidden("this service answers only its proxy")
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        exchange = Exchange(
            request,
            token.strip(),
            self._address(request),
            self._pool,
            self._limits["max_body"],
            self._limits["max_delay"],
        )
        if not operation.open_to_all:
            if scheme.lower() != "bearer" or not exchange.token:
                raise Unauthorized(
                    "send a token as `Authorization: Bearer TOKEN`; `gpuce token create` makes one"
                )
            if not self._by_token.spend(digest(exchange.token)):
                message = f"a token may make {self._limits['max_rate']} requests a second"
                return json_response({"error": message}, 429, {"Retry-After": "1"})
        try:
            parameters = parse_parameters(request, operation.parameters)
        except Refused:
            if not operation.open_to_all:
                await exchange.call(WHOAMI, {})  # A stranger learns only that the token is bad.
            raise
        result = await operation.handler(exchange, parameters)
        return result if isinstance(result, Response) else json_response(result, operation.status)

    def _address(self, request: Request) -> str:
        forwarded = request.headers.get("x-forwarded-for", "").rpartition(",")[2] if self._proxy else ""
        return forwarded.strip() or _peer(request)


def _peer(request: Request) -> str:
    """A socket for both families gives an IPv4 client's address in an IPv6 form."""
    return request.client.host.removeprefix("::ffff:") if request.client else ""


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return json_response({"error": error.detail}, error.status_code, {**_HEADERS, **(error.headers or {})})
