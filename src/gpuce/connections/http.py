"""Requests to a service: where a token may be sent, what is tried again, and what a failure means."""

from __future__ import annotations

import ipaddress
import json
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, TypeVar

import httpx

from gpuce.connections.backoff import Backoff
from gpuce.connections.credentials import add_authorities, trusted_authorities
from gpuce.model.errors import (
    KINDS,
    Forbidden,
    GpuceError,
    NotFound,
    Refused,
    TooLarge,
    Unauthorized,
    Unreachable,
)

T = TypeVar("T")
DEFAULT_PORT = 8443
_MOST_BYTES = 256 << 20
_KINDS = {400: Refused, 401: Unauthorized, 403: Forbidden, 404: NotFound, 413: TooLarge, 429: Unauthorized}


class _Busy(Exception):
    """The request was turned away, or a proxy could not pass it on."""


class HttpSession:
    """`address` is a URL, or a bare `host[:port]`. `token` is asked for each request, since tokens are renewed."""

    def __init__(
        self, address: str, environ: Mapping[str, str], token: Callable[[], str], timeout: float
    ) -> None:
        url = _parse(address.strip())
        self.token, self._timeout = token, timeout
        # Whether it waits for a service that has stopped answering.
        self.is_patient = True
        self._reached = False
        if "://" not in address and _is_loopback(url.host) and _speaks_plainly(url):
            url = url.copy_with(scheme="http")
        self.url = str(url).rstrip("/")
        secure = url.scheme == "https"
        if not (secure or _is_loopback(url.host)):
            raise Refused(f"your token would cross the network in the clear to {url.host}; use https://")
        self._authorities = trusted_authorities(environ) if secure else None
        self._client = httpx.Client(
            base_url=f"{self.url}/api/v1",
            verify=self._authorities or False,
            # A proxy would take what is meant for loopback elsewhere.
            trust_env=not _is_loopback(url.host),
        )

    def trust(self, environ: Mapping[str, str]) -> None:
        """The authorities that these variables name count from now on, too."""
        if self._authorities:
            add_authorities(self._authorities, environ)

    def close(self) -> None:
        self._client.close()

    def json(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: object = None,
        once: bool = False,
        headers: Mapping[str, str] | None = None,
        waits: float = 0,
    ) -> object:
        """The service `waits` for so many seconds on purpose, which do not count towards the timeout."""
        # ASCII, which can carry the escapes that stand for bytes that are not UTF-8.
        content = None if body is None else json.dumps(body)
        headers = {**(headers or {}), "Content-Type": "application/json"}
        reply = self.retrying(
            lambda: self._body(self.send(method, path, query, content, headers, waits)), once
        )
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise GpuceError(f"{self.url} does not answer as a gpuce service; check the address") from None

    def send(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any],
        content: Any = None,
        headers: Mapping[str, str] | None = None,
        waits: float = 0,
    ) -> httpx.Response:
        """One try, for use within `retrying`. The body of the reply is still to be read."""
        headers = {**(headers or {}), "Authorization": f"Bearer {self.token()}"}
        given = {name: value for name, value in params.items() if value is not None}
        timeout = httpx.Timeout(self._timeout + waits, connect=min(self._timeout, 20))
        request = self._client.build_request(
            method, path, params=given, content=content, headers=headers, timeout=timeout
        )
        response = self._client.send(request, stream=True)
        self._reached = True
        if not response.is_success:
            raise self._failure(response)
        return response

    def retrying(self, attempt: Callable[[], T], once: bool = False) -> T:
        """Outlasts a restart of the service. With `once`, what may have arrived is not sent again."""
        backoff = Backoff(0.1, 2)
        while True:
            try:
                return attempt()
            except (httpx.InvalidURL, UnicodeEncodeError):
                raise Refused("a name or a list of ids is too long to send, or is not UTF-8") from None
            except (httpx.RequestError, _Busy) as error:
                unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
                self._reached |= not (unsent or isinstance(error, httpx.TimeoutException))
                is_hopeless = not (self._reached and (self.is_patient or isinstance(error, _Busy)))
                if is_hopeless or (once and not unsent) or not backoff.pause():
                    remedy = "; SSL_CERT_FILE names an authority to trust" * ("CERTIFICATE" in str(error))
                    raise Unreachable(f"no answer from {self.url}: {error}{remedy}") from None

    def _body(self, response: httpx.Response) -> bytearray:
        body = bytearray()
        with closing(response):
            for piece in response.iter_bytes():
                body += piece
                if len(body) > _MOST_BYTES:
                    raise GpuceError(f"{self.url} sends more than any answer holds; check the address")
        return body

    def _failure(self, response: httpx.Response) -> Exception:
        status = response.status_code
        try:
            message = str(json.loads(self._body(response))["error"])
        except (ValueError, LookupError, TypeError, RecursionError):
            if status in (429, 502, 503, 504):
                return _Busy(f"HTTP {status}")
            return GpuceError(f"{self.url} answers with HTTP {status}; check the address")
        if "retry-after" in response.headers:
            return _Busy(message)
        return KINDS.get(response.headers.get("gpuce-error", ""), _KINDS.get(status, GpuceError))(message)


def _parse(address: str) -> httpx.URL:
    # The message leaves the address out, since the mistake may be a token in it.
    wrong = Refused("a server is https://HOST[:PORT] or HOST[:PORT], with no user and no query")
    try:
        url = httpx.URL(address if "://" in address else f"https://{address}")
        url.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        raise wrong from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        raise wrong
    if not 0 <= (url.port or 0) < 1 << 16:
        raise wrong
    named = url.port or "://" in address or address.partition("/")[0].endswith(":443")
    return url if named else url.copy_with(port=DEFAULT_PORT)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _speaks_plainly(url: httpx.URL) -> bool:
    """A service on loopback needs no certificate, and a bare address does not say whether it has one."""
    try:
        health = url.copy_with(scheme="http", path="/api/v1/health")
        # A proxy that wants TLS says so with 400.
        return httpx.get(health, trust_env=False, verify=False, timeout=30).status_code != 400
    except httpx.RequestError:
        return False
