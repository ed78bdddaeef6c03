"""What completion asks of the queue and the settings. It starts no daemon, and gives up rather than hold up a shell."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from gpuce.api import calls
from gpuce.api.listing import ListingRow, SweepView
from gpuce.api.types import JobView
from gpuce.cli.output import tally
from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_connection
from gpuce.model.errors import GpuceError
from gpuce.model.usage import HOST

PATIENCE_SECONDS = 2.0
_MOST_ROWS = 50
_LONGEST_ID = 12

Found = Iterator[tuple[str, str]]


class Lookups:
    """Each returns words with their remarks."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def ids(
        self, states: Iterable[str], typed: str, jobs: bool = True, sweeps: bool = True
    ) -> dict[str, str]:
        """One's own, in these states."""

        def find() -> Found:
            if typed.isdecimal():
                rows = self._rows(states, _beginning_with(typed))
            else:
                rows = self._rows(states)
                yield from (_sweep(row["sweep"]) for row in rows if sweeps and row["sweep"])
                if jobs and not typed and (opened := [f"sweep:{row['id']}" for row in rows if row["sweep"]]):
                    rows += self._rows(states, opened)
            yield from (_job(row["job"]) for row in rows if jobs and row["job"])

        return _in_time(find)

    def names(self, states: Iterable[str]) -> dict[str, str]:
        def find() -> Found:
            yield from (
                (one["name"], "") for row in self._rows(states) if (one := row["job"] or row["sweep"])
            )

        return _in_time(find)

    def targets(self) -> dict[str, str]:
        def find() -> Found:
            if self._environ.get("GPUCE_SERVER"):
                yield from ((name, "") for name in self._connection.call(calls.WHOAMI, {})["targets"])
                return
            from gpuce.settings import read_for_command
            from gpuce.targets.registry import KINDS, plugins

            yield "local", "this machine"
            with suppress(GpuceError):
                for name, table in read_for_command().targets.items():
                    yield name, f"{table.get('kind', name)}, from the settings"
            # These need no settings.
            yield from ((kind, "") for kind in (*KINDS, *plugins()) if kind != HOST)

        return _in_time(find)

    def hosts(self) -> dict[str, str]:
        def find() -> Found:
            from gpuce.direct.hosts import host_servers

            yield from host_servers().items()

        return _in_time(find)

    @cached_property
    def _connection(self) -> Connection:
        connection = open_connection(self._environ)
        if isinstance(connection, SocketConnection):
            connection.do_without_daemon()
        return connection

    def _rows(self, states: Iterable[str], ids: list[str] | None = None) -> list[ListingRow]:
        params: calls.ListingParams = {
            **calls.listing_params(calls.job_filter(ids, states=sorted(states))),
            "mine": True,
            "strict": False,
            "limit": _MOST_ROWS,
        }
        if isinstance(self._connection, SocketConnection):
            listing = self._connection.call_if_running(calls.LISTING, params)
        else:
            listing = self._connection.call(calls.LISTING, params)
        return listing["rows"] if listing else []


def _in_time(find: Callable[[], Found]) -> dict[str, str]:
    """What is found before our patience ends. No signal interrupts a wait for NFS, so a thread does the work."""
    found: dict[str, str] = {}

    def gather() -> None:
        with suppress(GpuceError, OSError):
            for word, remark in find():
                found.setdefault(word, remark)

    thread = threading.Thread(target=gather, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return found.copy()


def _beginning_with(digits: str) -> list[str]:
    """For 12, the ranges 12-12, 120-129, 1200-1299 and so on."""
    return [f"{digits}{'0' * more}-{digits}{'9' * more}" for more in range(_LONGEST_ID - len(digits) + 1)]


def _job(job: JobView) -> tuple[str, str]:
    params = "".join(f" {name}={value}" for name, value in job["params"].items())
    return str(job["id"]), f"{job['state']}: {job['name']}{params}"


def _sweep(sweep: SweepView) -> tuple[str, str]:
    return f"sweep:{sweep['id']}", f"{tally(sweep['counts'])}: {sweep['name']}"
