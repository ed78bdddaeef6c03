"""Routes for logs and sandbox files. All are streamed, through descriptors that the daemon opens as their owner."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from gpuce.api import calls
from gpuce.api.calls import Stream, UploadPart
from gpuce.api.types import SandboxFile
from gpuce.model.errors import GpuceError, Refused
from gpuce.web.routing import Exchange, UploadId, route

_BYTES = "application/octet-stream"
_PIECE = 1 << 20


class JobPath(Struct):
    id: Annotated[int, Meta(ge=1, lt=10**18)]


class LogQuery(JobPath):
    stream: Stream
    # In bytes. A negative one counts from the end.
    offset: Annotated[int, Meta(gt=-(10**15), lt=10**15)] = 0
    follow: bool = False


@route("GET", "/jobs/{id}/logs/{stream}", {_BYTES: None}, LogQuery)
async def log(exchange: Exchange, asked: LogQuery) -> Response:
    """A job's log from `offset`, which the `Gpuce-Offset` header resolves. `follow` goes on to its end."""
    wanted: calls.LogParams = {"job": str(asked.id), "stream": asked.stream}
    first = await exchange.call(calls.OPEN_LOG, wanted)
    size = os.fstat(first.fileno()).st_size if first else 0
    start = max(size + asked.offset, 0) if asked.offset < 0 else asked.offset

    async def pieces() -> AsyncIterator[bytes]:
        file, offset, last = first, start, not asked.follow
        while True:
            async for piece in _read(exchange, file, offset):
                offset += len(piece)
                yield piece
            if last:
                return
            # Opened anew each time, since that is when NFS looks for more, and the token is checked again.
            progress = await exchange.call(
                calls.WAIT, {"ids": [str(asked.id)], "timeout": 0.5, "strict": True}
            )
            last = progress["done"]
            file = await exchange.call(calls.OPEN_LOG, wanted)

    return StreamingResponse(pieces(), headers={"Gpuce-Offset": str(start)}, media_type=_BYTES)


class OutputPath(JobPath):
    name: str


@route("GET", "/jobs/{id}/output/{name}", {_BYTES: None}, OutputPath)
async def download(exchange: Exchange, asked: OutputPath) -> Response:
    """One of those files."""
    file = await exchange.call(calls.OPEN_OUTPUT, {"job": str(asked.id), "name": asked.name})
    headers = {"Content-Length": str(os.fstat(file.fileno()).st_size), "Content-Disposition": "attachment"}
    return StreamingResponse(_read(exchange, file, 0), headers=headers, media_type=_BYTES)


class UploadPath(Struct):
    upload: UploadId


class UploadQuery(UploadPath):
    name: str
    executable: bool = False


@route("PUT", "/uploads/{upload}/{name}", SandboxFile, UploadQuery, {_BYTES: None}, 201)
async def upload(exchange: Exchange, asked: UploadQuery) -> SandboxFile:
    """Upload an input file, with its Content-Length. You choose `upload`, and then name it in the job."""
    await exchange.call(calls.MAY_SUBMIT, {})
    if "transfer-encoding" in exchange.request.headers:
        raise Refused("an upload needs a Content-Length")
    size, whole = int(exchange.request.headers.get("content-length", 0)), False
    draft: UploadPart = {"upload": asked.upload, "name": asked.name, "part": secrets.token_hex(8)}
    file = await exchange.call(calls.BEGIN_UPLOAD, {**draft, "size": size})
    try:
        with file:
            pieces = aiter(exchange.request.stream())
            while piece := await asyncio.wait_for(anext(pieces, b""), exchange.max_delay):
                await exchange.check_again()
                await exchange.pool.in_thread(partial(file.write, piece))
            whole = file.tell() == size
    except OSError as error:
        whole = False
        raise GpuceError(f"cannot store {asked.name}: {error.strerror or 'it stalled'}") from None
    finally:
        if not whole:
            with suppress(GpuceError):
                await exchange.call(calls.END_UPLOAD, {**draft, "whole": False, "executable": False})
    await exchange.call(calls.END_UPLOAD, {**draft, "whole": whole, "executable": asked.executable})
    return {"name": asked.name, "size": size, "executable": asked.executable}


@route("DELETE", "/uploads/{upload}", dict[str, str], UploadPath)
async def discard_upload(exchange: Exchange, asked: UploadPath) -> dict[str, str]:
    """Remove the files of an upload that no job is to take. It is no error if there are none."""
    await exchange.call(calls.DISCARD_UPLOAD, {"upload": asked.upload})
    return {"upload": asked.upload}


async def _read(exchange: Exchange, file: BinaryIO | None, offset: int) -> AsyncIterator[bytes]:
    """Up to where the file ended when the reading began. It is closed afterwards."""
    if file is not None:
        with file:
            end = os.fstat(file.fileno()).st_size
            while offset < end:
                await exchange.check_again()
                read = partial(os.pread, file.fileno(), min(_PIECE, end - offset), offset)
                if not (piece := await exchange.pool.in_thread(read)):
                    break
                offset += len(piece)
                yield piece
