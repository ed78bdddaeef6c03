"""Where the service listens, and the server that runs it."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
import sys

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.daemon.remote.accounts import uid_of
from gpuce.home import Home
from gpuce.model.errors import GpuceError, Refused
from gpuce.system import owners
from gpuce.system.notify import notify_ready, take_notify_socket
from gpuce.web.app import App
from gpuce.web.certificates import Certificate

# A client that has vanished, or reads nothing of its reply, is dropped after this long.
_UNREAD_SECONDS = 600


def listen(
    host: str, port: int, certificate: str | None, key: str | None, proxy: str | None, user: str | None
) -> None:
    take_notify_socket()
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        proxy = proxy and str(ipaddress.ip_address(proxy))
    except (OSError, OverflowError, ValueError) as error:
        raise Refused(f"cannot make out the address: {error}") from None
    if not (ipaddress.ip_address(address[0]).is_loopback or certificate or proxy):
        raise Refused(
            f"tokens would cross the network in the clear on {host}; give --certificate or --behind-proxy"
        )
    tls = Certificate(certificate, key).context if certificate else None
    try:
        listener = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=host == "::")
    except OSError as error:
        raise GpuceError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port") from None
    if user is not None:
        _become(user)
    with SocketConnection() as connection:
        limits = connection.call(calls.SERVE_LIMITS, {})
    config = uvicorn.Config(
        App(limits, only_from=proxy),
        http=_timed_protocol(limits["max_delay"]),
        ws="none",
        limit_concurrency=limits["max_connections"],
        timeout_graceful_shutdown=2,
        lifespan="off",
        log_level="warning",
        # A mistaken client may put its token in a URL.
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    config.load()
    config.ssl = tls
    # Connections inherit this. Without it, a reply's body waits for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
    shown = f"[{host}]" if ":" in host else host
    url = f"{'https' if certificate else 'http'}://{shown}:{listener.getsockname()[1]}"

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            print(f"gpuce: serving {url}", file=sys.stderr, flush=True)
            notify_ready()

    Server(config).run([listener])


def _become(user: str) -> None:
    if os.geteuid() != 0:
        raise Refused("only root can give --user")
    if not Home().system:
        raise Refused("--user is for a site's queue, and there is none; start `gpuce daemon system` first")
    account = owners.account(uid_of(user))
    os.setgroups(account.groups)
    os.setgid(account.gid)
    os.setuid(account.uid)


def _timed_protocol(seconds: float) -> type[asyncio.Protocol]:
    """Uvicorn waits for a request's head for ever, so a stranger could use up the connections."""

    class TimedProtocol(H11Protocol):
        _timer: asyncio.TimerHandle

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            self._timer = self.loop.call_later(seconds, self._drop_unless_answering)
            super().connection_made(transport)

        def on_response_complete(self) -> None:
            self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._drop_unless_answering)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _drop_unless_answering(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return TimedProtocol
