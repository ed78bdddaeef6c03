"""The service's certificate, which is read again when it has been renewed."""

from __future__ import annotations

import os
import signal
import ssl
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

from gpuce.model.errors import Refused
from gpuce.system.memoryfile import in_memory

_LOOK_SECONDS = 1
_MAX_BYTES = 1 << 20


class BadCertificate(Refused):
    """Starting again would not help, which is what `EX_CONFIG` tells systemd."""

    status = os.EX_CONFIG


class Certificate:
    """A host's key is usually root's alone. So a process of its own, which keeps the rights that the service
    started with, reads the two files. It takes no input but the word to do so.
    """

    def __init__(self, certificate: str, key: str | None) -> None:
        self._paths = [certificate, key or certificate]
        self._named = f"the certificate {certificate}" + (f" with the key {key}" if key else "")
        self._reader, theirs = Pipe()
        if os.fork() == 0:
            self._reader.close()
            _read_on_request(theirs, self._paths)
        theirs.close()
        self._contents = self._read()
        self._looked_at, self._complaint = time.monotonic(), ""
        self._latest = self._load(self._contents)
        # Every handshake begins with this one.
        self.context = self._latest
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, first: object) -> None:
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self._renew()
        connection.context = self._latest

    def _renew(self) -> None:
        """The two files are seldom replaced at the same moment, so the last good pair holds meanwhile."""
        try:
            if (contents := self._read()) != self._contents:
                self._latest, self._contents = self._load(contents), contents
                print(f"gpuce: now using {self._named}, which has been renewed", file=sys.stderr, flush=True)
            self._complaint = ""
        except (BadCertificate, OSError, EOFError) as error:
            if self._complaint != (complaint := str(error) or "the process that reads it has gone"):
                print(f"gpuce: keeping the last good certificate: {complaint}", file=sys.stderr, flush=True)
            self._complaint = complaint

    def _read(self) -> list[bytes]:
        self._reader.send_bytes(b"")
        replies = [(self._reader.recv_bytes(), self._reader.recv_bytes()) for _ in self._paths]
        for what, path, (error, _) in zip(("certificate", "key"), self._paths, replies, strict=True):
            if error:
                raise BadCertificate(f"cannot read the {what} {path}: {error.decode()}")
        return [contents for _, contents in replies]

    def _load(self, contents: list[bytes]) -> ssl.SSLContext:
        def no_passphrase() -> NoReturn:
            raise BadCertificate(f"cannot use {self._named}: the key has a passphrase")

        for mark, path, text in zip(("CERTIFICATE", "PRIVATE KEY"), self._paths, contents, strict=True):
            if f"{mark}-----".encode() not in text:
                raise BadCertificate(f"{path} holds no {mark.lower()} in PEM form")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # OpenSSL takes only files, and the key must not reach a disk.
        with in_memory(contents[0]) as chain, in_memory(contents[1]) as key:
            try:
                context.load_cert_chain(
                    f"/proc/self/fd/{chain.fileno()}", f"/proc/self/fd/{key.fileno()}", no_passphrase
                )
            except ssl.SSLError as error:
                why = (error.reason or "one of them is damaged").lower().replace("_", " ")
                raise BadCertificate(f"cannot use {self._named}: {why}") from None
        return context


def _read_on_request(service: Connection, paths: list[str]) -> NoReturn:
    """Until the service has gone. For each file it sends the error, if any, and the contents."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while service.recv_bytes(1) == b"":
            for path in paths:
                error, contents = "", b""
                try:
                    with open(path, "rb") as file:
                        contents = file.read(_MAX_BYTES)
                except OSError as failure:
                    error = os.strerror(failure.errno or 0)
                service.send_bytes(error.encode())
                service.send_bytes(contents)
    os._exit(0)
