"""Routes for logs and sandbox files. All are streamed, through descriptors that the daemon opens as their owner."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, BinaryIO, Literal

from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from gpuce.model.errors import GpuceError, Refused
from gpuce.model.remote import UploadId
from gpuce.web import shapes
from gpuce.web.jobs import OneJob
from gpuce.web.routing import Exchange, route

_BYTES = "application/octet-stream"
_PIECE = 1 << 20


class Log(OneJob):
    stream: Literal["stdout", "stderr"]
    # In bytes. A negative one counts from the end.
    offset: Annotated[int, Meta(gt=-(10**15), lt=10**15)] = 0
    follow: bool = False


@route("GET", "/jobs/{id}/logs/{stream}", {_BYTES: None}, Log)
async def log(exchange: Exchange, asked: Log) -> Response:
    """A job's log from `offset`, which the `Gpuce-Offset` header resolves. `follow` goes on to its end."""
    reopen = partial(exchange.call, "open_log", job=str(asked.id), stream=asked.stream)
    first: BinaryIO | None = await reopen()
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
            last = (await exchange.call("wait", ids=[str(asked.id)], timeout=0.5))["done"]
            file = await reopen()

    return StreamingResponse(pieces(), headers={"Gpuce-Offset": str(start)}, media_type=_BYTES)


@route("GET", "/jobs/{id}/output", list[shapes.File], OneJob)
async def list_output(exchange: Exchange, asked: OneJob) -> Any:
    """The files of an ended job's output sandbox."""
    return await exchange.call("outputs", job=str(asked.id))


class Output(OneJob):
    name: str


@route("GET", "/jobs/{id}/output/{name}", {_BYTES: None}, Output)
async def download(exchange: Exchange, asked: Output) -> Response:
    """One of those files."""
    file = await exchange.call("open_output", job=str(asked.id), name=asked.name)
    headers = {"Content-Length": str(os.fstat(file.fileno()).st_size), "Content-Disposition": "attachment"}
    return StreamingResponse(_read(exchange, file, 0), headers=headers, media_type=_BYTES)


class Upload(Struct):
    upload: UploadId
    name: str
    executable: bool = False


@route("PUT", "/uploads/{upload}/{name}", shapes.File, Upload, {_BYTES: None}, 201)
async def upload(exchange: Exchange, asked: Upload) -> Any:
    """Upload an input file, with its Content-Length. You choose `upload`, and then name it in the job."""
    await exchange.call("may_submit")
    if "transfer-encoding" in exchange.request.headers:
        raise Refused("an upload needs a Content-Length")
    size, whole = int(exchange.request.headers.get("content-length", 0)), False
    draft = {"upload": asked.upload, "name": asked.name, "part": secrets.token_hex(8)}
    file = await exchange.call("begin_upload", size=size, **draft)
    try:
        with file:
            pieces = aiter(exchange.request.stream())
            while piece := await asyncio.wait_for(anext(pieces, b""), exchange.max_delay):
                await exchange.daemons.in_thread(partial(file.write, piece))
            whole = file.tell() == size
    except OSError as error:
        whole = False
        raise GpuceError(f"cannot store {asked.name}: {error.strerror or 'it stalled'}") from None
    finally:
        if not whole:
            with suppress(GpuceError):
                await exchange.call("end_upload", whole=False, executable=False, **draft)
    await exchange.call("end_upload", whole=whole, executable=asked.executable, **draft)
    return {"name": asked.name, "size": size, "executable": asked.executable}


async def _read(exchange: Exchange, file: BinaryIO | None, offset: int) -> AsyncIterator[bytes]:
    """Up to where the file ended when the reading began. It is closed afterwards."""
    if file is not None:
        with file:
            end = os.fstat(file.fileno()).st_size
            while offset < end:
                read = partial(os.pread, file.fileno(), min(_PIECE, end - offset), offset)
                if not (piece := await exchange.daemons.in_thread(read)):
                    break
                offset += len(piece)
                yield piece
