"""Where the service listens, and the server that runs it."""

from __future__ import annotations

import ipaddress
import socket
import ssl
import sys

import uvicorn

from gpuce.model.errors import GpuceError, Refused
from gpuce.transport import Daemon
from gpuce.web.app import App


def listen(host: str, port: int, certificate: str | None, key: str | None, proxy: str | None) -> None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        proxy = proxy and str(ipaddress.ip_address(proxy))
    except (OSError, OverflowError, ValueError) as error:
        raise Refused(f"cannot make out the address: {error}") from None
    if not (ipaddress.ip_address(address[0]).is_loopback or certificate or proxy):
        raise Refused(
            f"tokens would cross the network in the clear on {host}; give --certificate or --behind-proxy"
        )
    limits = Daemon().call("serve_limits")
    config = uvicorn.Config(
        App(limits, only_from=proxy),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        limit_concurrency=limits["max_connections"],
        timeout_graceful_shutdown=2,
        lifespan="off",
        log_level="warning",
        # A mistaken client may put its token in a URL.
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise Refused(f"cannot use the certificate {certificate}: {error}") from None
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise GpuceError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port") from None
    # Connections inherit this. Without it, a reply's body waits for the acknowledgement of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = f"[{host}]" if ":" in host else host
    url = f"{'https' if certificate else 'http'}://{shown}:{listener.getsockname()[1]}"
    print(f"gpuce: serving {url}", file=sys.stderr, flush=True)
    uvicorn.Server(config).run([listener])
