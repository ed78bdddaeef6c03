"""HTTP to masters and agents, and the framing of a subscription's events. All of it blocks."""

from __future__ import annotations

import base64
import json
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import urljoin, urlsplit

import httpx

from gpuce.model.errors import GpuceError, Refused
from gpuce.system.owners import acting_as
from gpuce.targets.mesos.settings import MesosSettings
from gpuce.textfile import read_text

Message = dict[str, Any]

_SCHEDULER = "/api/v1/scheduler"
_MAX_REDIRECTS = 3
_MAX_RECORD_BYTES = 64 << 20


class Rejected(GpuceError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def master_urls(address: str) -> list[str]:
    urls = []
    for word in address.replace(",", " ").split() or [""]:
        try:
            url = urlsplit(word if "://" in word else f"http://{word}")
            if url.scheme not in ("http", "https") or not url.hostname or url.username or url.path.strip("/"):
                raise ValueError
            urls.append(f"{url.scheme}://{url.netloc}" + ("" if url.port else ":5050"))
        except ValueError:
            raise Refused(
                "write the Mesos master as HOST:PORT, or several with commas between; "
                "ZooKeeper is not asked, and a password goes in the setting secret_file"
            ) from None
    return urls


class RecordReader:
    """RecordIO: each record follows its length and a newline. HTTP's chunks may cut it anywhere."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The records that are now whole."""
        self._buffer += data
        records = []
        while self._buffer:
            length, newline, _ = bytes(self._buffer[:20]).partition(b"\n")
            if not length.isdigit() or int(length) > _MAX_RECORD_BYTES:
                raise GpuceError(f"its events are not in RecordIO: {bytes(self._buffer[:40])!r}")
            start = len(length) + 1
            if not newline or len(self._buffer) < (end := start + int(length)):
                break
            records.append(bytes(self._buffer[start:end]))
            del self._buffer[:end]
        return records


@cache
def _http() -> httpx.Client:
    """A master is on the site's own network, so no proxy applies. No connection is kept, since leaders change."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(verify=ssl.create_default_context(), trust_env=False, limits=limits)


class MesosClient:
    def __init__(self, settings: MesosSettings) -> None:
        self._settings = settings

    def get(self, address: str, path: str) -> Message:
        return self._read(self._ask_leader(address, path, None))

    def post(self, url: str, call: Message, headers: Mapping[str, str] = {}) -> Message:
        return self._read(self._ask(url, call, headers))

    def subscribe(self, address: str, call: Message) -> Subscription:
        return Subscription(self, self._ask_leader(address, _SCHEDULER, call))

    def _ask_leader(self, address: str, path: str, call: Message | None) -> httpx.Response:
        """Tries each master in turn. One that is not the leader says which is."""
        failures = []
        for master in master_urls(address):
            try:
                return self._ask(master + path, call, {}, _MAX_REDIRECTS)
            except GpuceError as error:
                failures.append(str(error))
        raise GpuceError("; ".join(dict.fromkeys(failures)))

    def _ask(
        self, url: str, call: Message | None, headers: Mapping[str, str], redirects: int = 0
    ) -> httpx.Response:
        """The reply's body is still to be read."""
        sent = {"Content-Type": "application/json", "Accept": "application/json", **self._login(), **headers}
        body = None if call is None else json.dumps(call, ensure_ascii=False).encode()
        with _explained(url):
            method, timeout = "GET" if call is None else "POST", float(self._settings.request_timeout)
            request = _http().build_request(method, url, content=body, headers=sent, timeout=timeout)
            response = _http().send(request, stream=True)
            if response.status_code in (200, 202):
                return response
            with closing(response):
                said = next(response.iter_bytes(300), b"").decode(errors="replace").strip()
        # httpx would follow it without the login, which another master needs too.
        if response.status_code == 307 and redirects:
            return self._ask(urljoin(url, response.headers["Location"]), call, headers, redirects - 1)
        remedy = "; see the settings principal and secret_file" if response.status_code == 401 else ""
        message = f"{urlsplit(url).netloc} answered {response.status_code}: {said or response.reason_phrase}"
        raise Rejected(message + remedy, response.status_code)

    def _read(self, response: httpx.Response) -> Message:
        with _explained(str(response.url)), closing(response):
            return dict(json.loads(response.read() or b"{}"))

    def _login(self) -> dict[str, str]:
        if not (path := self._settings.secret_file):
            return {}
        try:
            # The login is the daemon's, whichever user it is working for.
            with acting_as(os.geteuid()):
                secret = read_text(os.path.abspath(os.path.expanduser(path))).strip()
        except Refused as error:
            raise GpuceError(f"secret_file: {error}") from None
        pair = f"{self._settings.principal or ''}:{secret}"
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


class Subscription:
    """The leader's endless reply. Calls count only while it lasts, and only if they bear its stream id."""

    def __init__(self, client: MesosClient, response: httpx.Response) -> None:
        self._client, self._url = client, str(response.url)
        self._stream_id = response.headers.get("Mesos-Stream-Id", "")
        self._socket: socket.socket = response.extensions["network_stream"].get_extra_info("socket")
        # How long it may be silent is known only from its first event, so the framework times that.
        response.request.extensions["timeout"]["read"] = None
        self._pieces = response.iter_bytes()
        self._records = RecordReader()

    def events(self) -> list[Message]:
        """Those that arrive next, which may be none."""
        with _explained(self._url):
            if not (data := next(self._pieces, b"")):
                raise httpx.RemoteProtocolError("the stream has ended")
            return [dict(json.loads(record)) for record in self._records.feed(data)]

    def silent(self) -> GpuceError:
        return _silent(self._url)

    def call(self, call: Message) -> None:
        self._client.post(self._url, call, {"Mesos-Stream-Id": self._stream_id})

    def close(self) -> None:
        """Does not block, and wakes the thread that waits for events."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _silent(url: str) -> GpuceError:
    return GpuceError(f"{urlsplit(url).netloc} is silent")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    host = urlsplit(url).netloc
    try:
        yield
    except httpx.TimeoutException:
        raise _silent(url) from None
    except httpx.RemoteProtocolError as error:
        raise GpuceError(f"{host} closed the connection, or does not speak HTTP: {error}") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise GpuceError(f"{host}: {error}") from None
    except (ValueError, TypeError) as error:
        raise GpuceError(f"{host} does not answer as Mesos does: {error}") from None
