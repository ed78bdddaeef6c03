"""What makes a call in its job. It travels in the payload with cloudpickle, so it imports nothing of gpuce's.

A payload has the place of a table, a row of pickles, the table of their places, and a zipapp. The pickles are a
`Surroundings`, the function, and each job's arguments. A reply has two pickles: how the call ended, and its value.
"""

from __future__ import annotations

import linecache
import os
import pickle
import sys
import traceback
from collections.abc import Iterable
from types import FunctionType
from typing import Any, BinaryIO, TypedDict

import cloudpickle

# This module's name in a job, which may import gpuce itself.
NAME = "gpuce_runner"
PLACE_BYTES = 8


class Surroundings(TypedDict):
    """The caller's."""

    python: str
    argv: list[str]
    # Where the job is to run, unless it gets a copy of the project.
    cwd: str
    path: list[str]
    # The part of `path` that does not belong to that Python.
    own_path: list[str]
    # The lines of the scripts and cells whose functions were pickled, by their names.
    sources: dict[str, list[str]]
    # Whether a job has a list of calls, and returns a list.
    in_chunks: bool
    most_bytes: int


class PastTheLimit(Exception):
    pass


class LimitedFile:
    """It refuses a piece that would take it past the limit, before writing any of it."""

    def __init__(self, file: BinaryIO, most_bytes: int) -> None:
        self._file, self._most_bytes = file, most_bytes

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        if self._file.tell() + len(view) > self._most_bytes:
            raise PastTheLimit
        return self._file.write(view)


def main(number: int) -> None:
    """An exception ends the job as it would any program, once the caller has been left a copy."""
    payload, reply = os.environ["GPUCE_PAYLOAD"], os.environ["GPUCE_REPLY"]
    surroundings: Surroundings = _part(payload, 0)
    sys.argv[:] = surroundings["argv"]
    sys.path[:] = [*_search_path(surroundings, sys.path[1:]), payload]
    for name, lines in surroundings["sources"].items():
        linecache.cache[name] = 0, None, lines, name
    sys.excepthook = traceback.print_exception  # The built-in one knows only files.
    most_bytes, pid = surroundings["most_bytes"], os.getpid()

    def answer(raised: tuple[str, str] | None, value: object) -> None:
        if os.getpid() == pid:  # A child that the call has forked may come this way too.
            _reply(reply, most_bytes, raised, value)

    try:
        function, calls = _load_call(payload, number)
        values = [function(*arguments) for arguments in calls]
        answer(None, values if surroundings["in_chunks"] else values[0])
    except BaseException as error:
        summary = traceback.format_exception_only(error)[0].strip()
        answer((summary, traceback.format_exc()), error)
        raise


def _part(payload: str, number: int) -> Any:
    with open(payload, "rb") as file:
        file.seek(int.from_bytes(file.read(PLACE_BYTES)) + number * PLACE_BYTES)
        file.seek(int.from_bytes(file.read(PLACE_BYTES)))
        unpickler = pickle.Unpickler(file)
        part = unpickler.load()
    _publish(unpickler.memo.copy().values())
    return part


def _publish(loaded: Iterable[object]) -> None:
    """Plain pickle, as in `torch.save` or a `Pool`, looks in `__main__` for what the caller's script defines."""
    for one in loaded:
        if type(one) is FunctionType or issubclass(type(one), type):
            defined: Any = one
            if defined.__module__ == "__main__" and defined.__qualname__.isidentifier():
                # A wrapper comes before the function whose name it has taken.
                vars(sys.modules["__main__"]).setdefault(defined.__qualname__, defined)


def _search_path(caller: Surroundings, ours: list[str]) -> list[str]:
    # In a copy of the project, its modules lie where they did, as seen from the job's folder.
    in_copy = [os.path.abspath(os.path.relpath(entry, caller["cwd"])) for entry in caller["own_path"]]
    first = [] if os.getcwd() == caller["cwd"] else list(filter(_is_ours, in_copy))
    if sys.executable == caller["python"] == os.environ.get("GPUCE_PYTHON"):
        return list(dict.fromkeys([*first, *caller["path"], *ours]))
    return [*first, *filter(_is_ours, caller["own_path"]), *ours]


def _is_ours(folder: str) -> bool:
    """On another machine, or seen from another folder, a path may lead to anybody's code."""
    return os.path.isdir(folder) and os.stat(folder).st_uid == os.getuid()


def _load_call(payload: str, number: int) -> tuple[Any, list[tuple[Any, ...]]]:
    try:
        return _part(payload, 1), _part(payload, 2 + number)
    except Exception as error:
        error.add_note(f"The call could not be loaded by {sys.executable} on {os.uname().nodename}.")
        raise


def _reply(path: str, most_bytes: int, raised: tuple[str, str] | None, value: object) -> None:
    with open(path, "wb") as file:
        pickle.dump(raised, file)
        try:
            _ReplyPickler(LimitedFile(file, most_bytes)).dump(value)
        except PastTheLimit:
            raise pickle.PicklingError(
                f"the call's result is past the limit of {most_bytes >> 30} GiB; "
                "write it to a file, and return the path"
            ) from None
        except OSError:
            raise
        except Exception as error:
            raise pickle.PicklingError(f"the call's result cannot be pickled: {error}") from error


class _ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return callers_class, (value.__qualname__, cloudpickle.dumps(value))
        if isinstance(value, BaseException) and not _survives(value):
            # A group's members get this treatment in their turn.
            keeps_args = isinstance(value, BaseExceptionGroup) or can_be_pickled(value.args)
            arguments = value.args if keeps_args else (str(value),)
            attributes = {name: one for name, one in vars(value).items() if can_be_pickled(one)}
            return rebuilt_error, (type(value), arguments), attributes
        return super().reducer_override(value)


def _survives(error: BaseException) -> bool:
    """Pickle calls its class with its `args`, which need not be what that takes."""
    try:
        return str(pickle.loads(cloudpickle.dumps(error))) == str(error)
    except Exception:
        return False


def can_be_pickled(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


# These run in the caller, as it loads a reply.


def callers_class(name: str, copy: bytes) -> Any:
    """The caller's own, also if that is a later run of its script. Loading the copy would replace its methods."""
    found: object = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and found.__module__ == "__main__" else pickle.loads(copy)


def rebuilt_error(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Without its class's own `__init__`."""
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = built_in.__new__(kind, *arguments)
    built_in.__init__(error, *arguments)
    return error
