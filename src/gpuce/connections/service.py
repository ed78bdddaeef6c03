"""A site's REST service as a host, on the terms that a connection over SSH keeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

from gpuce.api.calls import Call, Given, Params, Result
from gpuce.connections.answers import checked_result, plain
from gpuce.connections.rest import RestConnection
from gpuce.model.errors import GpuceError, Refused, Unauthorized, Unreachable


class ServiceConnection(RestConnection):
    def __init__(self, address: str, environ: Mapping[str, str], timeout: float) -> None:
        super().__init__(address, environ, None, timeout)
        self._session.is_patient = False

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        self._session.environ = self.environ
        with self._troubles():
            return checked_result(call, super().call(call, params), self.url)

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        with self._troubles():
            super().copy_output(job, name, file)

    @contextmanager
    def _troubles(self) -> Iterator[None]:
        try:
            yield
        except GpuceError as error:
            is_refusal = isinstance(error, Refused) and not isinstance(error, Unauthorized)
            raise (type(error) if is_refusal else Unreachable)(plain(str(error))) from None
