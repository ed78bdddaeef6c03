"""The caller's side of `runner`: calls into a payload, and a reply into what its call returned or raised."""

from __future__ import annotations

import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from types import CodeType
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from gpuce.client.executor import runner
from gpuce.client.executor.zipapp import zipapp
from gpuce.formats.sweep import check_size
from gpuce.model.errors import GpuceError, Refused, TooLarge
from gpuce.model.payloads import MOST_BYTES, PAST_THE_LIMIT
from gpuce.workspace.layout import is_within

# The arguments of each call that one job makes.
Chunk = list[tuple[Any, ...]]


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call has raised."""


class CallOutcome(NamedTuple):
    # What it returned or, if there is a `traceback`, what it raised.
    value: Any
    traceback: RemoteTraceback | None


def write_payload(
    file: BinaryIO, function: Callable[..., Any], chunks: Iterable[Chunk], in_chunks: bool, cwd: str
) -> int:
    """Returns the number of jobs."""
    path = [os.path.realpath(entry) if os.path.exists(entry or ".") else entry for entry in sys.path]
    surroundings: runner.Surroundings = {
        "python": sys.executable,
        "argv": sys.argv,
        "cwd": os.path.realpath(cwd),
        "path": path,
        "own_path": [entry for entry in path if os.path.isabs(entry) and not _is_pythons(entry)],
        "sources": {},
        "in_chunks": in_chunks,
        "most_bytes": MOST_BYTES,
    }
    limited, places = runner.LimitedFile(file, MOST_BYTES), list[int]()
    try:
        limited.write(bytes(runner.PLACE_BYTES))
        for part in chain([function], chunks):
            check_size(len(places))  # The arguments may be endless.
            places.append(file.tell())
            _dump(part, _CallPickler(limited, surroundings["sources"]))
        places.insert(0, file.tell())
        pickle.dump(surroundings, limited)
        table = file.tell()
        limited.write(b"".join(place.to_bytes(runner.PLACE_BYTES) for place in places))
        limited.write(zipapp(surroundings["own_path"]))
    except runner.PastTheLimit:
        raise TooLarge(f"the function, with its arguments, {PAST_THE_LIMIT}") from None
    file.seek(0)
    file.write(table.to_bytes(runner.PLACE_BYTES))
    file.flush()
    return len(places) - 2


def load_reply(reply: bytes, job: int) -> CallOutcome:
    """It runs whatever the job has put there."""
    file, raised = io.BytesIO(reply), None
    try:
        raised = pickle.load(file)
        value = _ReplyUnpickler(file).load()
    except Exception as error:
        what = f"raised {raised[0]}" if raised else "returned a value"
        failure = GpuceError(f"job {job} {what}, which cannot be loaded here: {error!r}")
        raise failure from (_traceback(raised[1], job) if raised else error)
    return CallOutcome(value, _traceback(raised[1], job) if raised else None)


def _traceback(text: str, job: int) -> RemoteTraceback:
    return RemoteTraceback(f"in job {job}\n{text.rstrip()}")


class _ReplyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(runner.__name__ if module == runner.NAME else module, name)


def _is_pythons(entry: str) -> bool:
    """A project may be anywhere, even in /usr/src."""
    library = os.path.dirname(os.path.realpath(os.__file__))
    is_standard = is_within(entry, library) or entry.endswith("/python{}{}.zip".format(*sys.version_info))
    return is_standard or not {"site-packages", "dist-packages", "lib-dynload"}.isdisjoint(entry.split("/"))


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It keeps the name of each function's file, which cloudpickle drops, and adds its lines to `sources`."""

    def __init__(self, file: runner.LimitedFile, sources: dict[str, list[str]]) -> None:
        super().__init__(file)
        self._sources = sources

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        self._sources[value.co_filename] = linecache.getlines(value.co_filename)
        # In later formats, the same code is not always the same bytes.
        return marshal.loads, (marshal.dumps(value, 2),)


def _dump(part: Any, pickler: _CallPickler) -> None:
    try:
        pickler.dump(part)
    except (runner.PastTheLimit, OSError):
        raise
    except Exception as error:
        culprit = next(
            (what for what, piece in _pieces(part) if not runner.can_be_pickled(piece)), "the call"
        )
        raise Refused(f"{culprit} cannot be pickled: {error}") from error


def _pieces(part: Any) -> Iterator[tuple[str, object]]:
    """Of a function or a chunk, with the words for each."""
    if isinstance(part, partial):
        yield from _pieces([part.args])
        yield from ((f"the argument {name}", value) for name, value in part.keywords.items())
        yield from _pieces(part.func)
    elif isinstance(part, list):
        yield from ((f"argument {place}", one) for call in part for place, one in enumerate(call, 1))
    else:
        yield "the function, or something that it refers to,", part
