"""HTTP to masters and agents, and the framing of a subscription's events. All of it blocks."""

from __future__ import annotations

import base64
import http.client
import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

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


class _Reply(NamedTuple):
    url: str
    response: http.client.HTTPResponse
    socket: socket.socket


class MesosClient:
    def __init__(self, settings: MesosSettings) -> None:
        self._settings = settings

    def get(self, address: str, path: str) -> Message:
        return self._read(self._ask_leader(address, path, None))

    def post(self, url: str, call: Message, headers: Mapping[str, str] = {}) -> Message:
        return self._read(self._ask(url, call, headers))

    def subscribe(self, address: str, call: Message) -> Subscription:
        return Subscription(self, self._ask_leader(address, _SCHEDULER, call))

    def _ask_leader(self, address: str, path: str, call: Message | None) -> _Reply:
        """Tries each master in turn. One that is not the leader says which is."""
        failures = []
        for master in master_urls(address):
            try:
                return self._ask(master + path, call, {}, _MAX_REDIRECTS)
            except GpuceError as error:
                failures.append(str(error))
        raise GpuceError("; ".join(dict.fromkeys(failures)))

    def _ask(self, url: str, call: Message | None, headers: Mapping[str, str], redirects: int = 0) -> _Reply:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        sent = {"Content-Type": "application/json", "Accept": "application/json", **self._login(), **headers}
        body = None if call is None else json.dumps(call, ensure_ascii=False).encode()
        with _explained(url):
            connection = kind(parts.netloc, timeout=self._settings.request_timeout)
            connection.request("GET" if call is None else "POST", parts.path, body, sent)
            link = connection.sock
            response = connection.getresponse()
            if response.status in (200, 202):
                return _Reply(url, response, link)
            with closing(connection), response:
                said = response.read(300).decode(errors="replace").strip() or response.reason
        if response.status == 307 and redirects:
            return self._ask(urljoin(url, response.headers["Location"]), call, headers, redirects - 1)
        remedy = "; see the settings principal and secret_file" if response.status == 401 else ""
        raise Rejected(f"{parts.netloc} answered {response.status}: {said}{remedy}", response.status)

    def _read(self, reply: _Reply) -> Message:
        with _explained(reply.url), reply.socket, reply.response:
            return dict(json.loads(reply.response.read() or b"{}"))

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

    def __init__(self, client: MesosClient, reply: _Reply) -> None:
        self._client = client
        self._reply = reply
        self._records = RecordReader()

    def events(self) -> list[Message]:
        """Those that arrive next, which may be none."""
        with _explained(self._reply.url):
            if not (data := self._reply.response.read1(1 << 16)):
                raise http.client.IncompleteRead(b"")
            return [dict(json.loads(record)) for record in self._records.feed(data)]

    def expect_events_every(self, seconds: float) -> None:
        self._reply.socket.settimeout(seconds)

    def call(self, call: Message) -> None:
        stream_id = self._reply.response.headers.get("Mesos-Stream-Id", "")
        self._client.post(self._reply.url, call, {"Mesos-Stream-Id": stream_id})

    def close(self) -> None:
        """Does not block, and wakes the thread that waits for events."""
        with suppress(OSError):
            self._reply.socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def _explained(url: str) -> Iterator[None]:
    host = urlsplit(url).netloc
    try:
        yield
    except TimeoutError:
        raise GpuceError(f"{host} is silent") from None
    except (http.client.IncompleteRead, http.client.RemoteDisconnected):
        raise GpuceError(f"{host} closed the connection") from None
    except OSError as error:
        raise GpuceError(f"{host}: {error.strerror or error}") from None
    except (http.client.HTTPException, ValueError, TypeError) as error:
        raise GpuceError(f"{host} does not answer as Mesos does: {error}") from None
