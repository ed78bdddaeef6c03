"""What `top` asks for: the cards, the queue and a job's log. Each reads a bounded amount, however much there is."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gpuce.api import calls
from gpuce.api.calls import Stream
from gpuce.api.listing import Listing, ListingRow, SweepView
from gpuce.api.types import DeviceView, JobView
from gpuce.cli.rowtext import row_id
from gpuce.cli.top.feeds import FeedSource
from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.direct.hosts import host_servers
from gpuce.formats.logtext import plain_lines
from gpuce.model.errors import Refused
from gpuce.system.context import outside_job

_CARD_SECONDS = 3.0
# Each reading of a batch system's cards is a command to its controller.
_CLUSTER_SECONDS = 30.0
_QUEUE_SECONDS, _LONG_POLL_SECONDS = 2.0, 3.0
_ROWS, _ENDED_ROWS, _MORE_ROWS = 20, 5, 50
# A larger sweep is listed by these parts, each with this many jobs at first.
_WHOLE_SWEEP = 30
_PARTS = {
    ("running", "suspended"): 16,
    ("failed", "lost"): 10,
    ("waiting", "held"): 5,
    ("succeeded", "cancelled"): 5,
}
_LOG_BYTES, _LOG_LINES, _LINE_BYTES = 64 << 10, 1000, 8 << 10
_ENDED_LOG_SECONDS = 5.0


class CardSource(FeedSource[list[DeviceView]]):
    patience = 2.0

    def __init__(self, target: str | None) -> None:
        self._target = target
        self.pause = _CARD_SECONDS if target in (None, "local") else _CLUSTER_SECONDS

    def read(self, connection: Connection) -> list[DeviceView]:
        environ = outside_job(connection.environ)
        target = self._target or environ.get("GPUCE_TARGET")
        asked: calls.GpusParams = {"target": target, "environ": environ, "required": False}
        devices, hosts = connection.call(calls.GPUS, asked), _hosts(connection)
        if hosts and not (devices or target):
            # A laptop's cards are those of its hosts.
            devices = connection.call(calls.GPUS, {**asked, "target": ",".join(hosts)})
        own = [
            device["target"] == "local" or (device["target"] in hosts and device["utilization"] is not None)
            for device in devices
        ]
        self.pause = _CARD_SECONDS if own and all(own) else _CLUSTER_SECONDS
        return devices


def _hosts(connection: Connection) -> list[str]:
    if isinstance(connection, SocketConnection) and not connection.home.system:
        with suppress(Refused):  # A fault in the settings must not hide this machine's cards.
            return list(host_servers())
    return []


class QueueLine(NamedTuple):
    """A job, a sweep, or a line that stands for those that are left out."""

    # It stays the same when the line moves. For a job or a sweep, it is what a command takes: 17, or sweep:12.
    key: str
    row: ListingRow | None = None
    # The key of the open sweep that it is under.
    parent: str | None = None
    left_out: str = ""


class QueueState(NamedTuple):
    lines: list[QueueLine]
    counts: dict[str, int]


class QueueQuestion(NamedTuple):
    target: str | None
    mine: bool
    # The keys of the open sweeps, and how often each line of those left out has been asked for more.
    opened: frozenset[str] = frozenset()
    extended: Mapping[str, int] = {}

    def limit(self, key: str, at_first: int) -> int:
        return min(at_first + _MORE_ROWS * self.extended.get(key, 0), calls.PAGE_SIZE)


class QueueSource(FeedSource[QueueState]):
    """The line that is `chosen` is listed for as long as its job exists."""

    def __init__(self, question: QueueQuestion, chosen: Callable[[], QueueLine | None]) -> None:
        self._question, self._chosen = question, chosen
        self._cursor: str | None = None
        # Each open sweep costs the daemon more calls.
        self.pause = _QUEUE_SECONDS * (1 + len(question.opened) / 2)
        self.patience = _LONG_POLL_SECONDS

    def read(self, connection: Connection) -> QueueState:
        question, cursor, self._cursor = self._question, self._cursor, None
        params = calls.listing_params()
        params["target"], params["mine"] = question.target, question.mine
        timeout = _LONG_POLL_SECONDS if cursor else 0
        listing = connection.call(
            calls.LISTING,
            {**params, "limit": question.limit("more", _ROWS), "cursor": cursor, "timeout": timeout},
        )
        lines = list(map(_line, listing["rows"]))
        if listing["next"]:
            lines.append(QueueLine("more", left_out="more"))
            if not any(row["group"] == "ended" for row in listing["rows"]):
                # However many jobs wait, the latest failures can be seen.
                limit = question.limit("more ended", _ENDED_ROWS)
                ended = connection.call(calls.LISTING, {**params, "page": "ended", "limit": limit})
                lines += map(_line, ended["rows"])
                lines += [QueueLine("more ended", left_out="more that have ended")] * bool(ended["next"])
        chosen = self._chosen()
        if chosen and chosen.row:
            lines += _if_missing(connection, lines, chosen.parent or chosen.key, None)
        # A job that changed its state between two calls is in both.
        found = {one.key: one for line in lines for one in (line, *self._under(connection, line, chosen))}
        self._cursor = listing["cursor"]
        return QueueState(list(found.values()), listing["counts"])

    def _under(self, connection: Connection, line: QueueLine, chosen: QueueLine | None) -> list[QueueLine]:
        if not (line.key in self._question.opened and line.row and line.row["sweep"]):
            return []
        lines = list(self._jobs_of(connection, line.key, line.row["sweep"]))
        if chosen and chosen.row and chosen.parent == line.key:
            lines += _if_missing(connection, lines, chosen.key, line.key)
        return lines

    def _jobs_of(self, connection: Connection, key: str, sweep: SweepView) -> Iterator[QueueLine]:
        if sweep["count"] <= _WHOLE_SWEEP:
            yield from (_line(row, key) for row in _list(connection, key, (), _WHOLE_SWEEP)["rows"])
            return
        for states, at_first in _PARTS.items():
            if counts := {state: count for state in states if (count := sweep["counts"].get(state))}:
                more = f"more {states[0]} of {key}"
                rows = _list(connection, key, states, self._question.limit(more, at_first))["rows"]
                yield from (_line(row, key) for row in rows)
                if (left := sum(counts.values()) - len(rows)) > 0:
                    yield QueueLine(more, None, key, f"{left:,} more {' or '.join(counts)}")


def _line(row: ListingRow, parent: str | None = None) -> QueueLine:
    return QueueLine(row_id(row), row, parent)


def _list(connection: Connection, word: str, states: Sequence[str], limit: int) -> Listing:
    params = calls.listing_params(calls.job_filter([word], states=states))
    return connection.call(calls.LISTING, {**params, "limit": limit, "strict": False})


def _if_missing(
    connection: Connection, lines: list[QueueLine], key: str, parent: str | None
) -> list[QueueLine]:
    if any(line.key == key for line in lines):
        return []
    listing = _list(connection, key, (), 1)
    if key.startswith("sweep:") and (sweep := listing["sweep"]):
        return [_line({"id": sweep["id"], "group": "ended", "job": None, "sweep": sweep, "seconds": None})]
    return [_line(row, parent) for row in listing["rows"]]


class LogLine(NamedTuple):
    stream: Stream
    text: str


class LogSource(FeedSource[list[LogLine]]):
    """The end of the latest attempt's two streams, and then their lines in the order in which they come."""

    # Nothing is asked for the rows that a held arrow key passes.
    delay = 0.1

    def __init__(self, job: JobView) -> None:
        self.job = job
        self._lines: deque[LogLine] = deque(maxlen=_LOG_LINES)
        self._offsets: dict[Stream, int] = {}
        self._unfinished: dict[Stream, bytes] = {"stdout": b"", "stderr": b""}

    def read(self, connection: Connection) -> list[LogLine]:
        job = self.job
        self.pause = _ENDED_LOG_SECONDS if job["ended_at"] else 1.0
        self._offsets = self._offsets or _starts(connection, job)
        # Which stream has the newer lines is unknown. A failure's cause is most often on standard error.
        streams: list[Stream] = ["stdout", "stderr"]
        for stream in streams if job["state"] in ("failed", "lost") else reversed(streams):
            piece = self._next_piece(connection, job, stream)
            whole, line_end, rest = (self._unfinished[stream] + piece).rpartition(b"\n")
            self._unfinished[stream] = rest[-_LINE_BYTES:]
            self._lines += _log_lines(stream, whole + line_end)
        unfinished = (line for stream in streams for line in _log_lines(stream, self._unfinished[stream]))
        return [*self._lines, *unfinished]

    def _next_piece(self, connection: Connection, job: JobView, stream: Stream) -> bytes:
        try:
            self._offsets[stream] = connection.copy_log(
                job, stream, self._offsets[stream], sink := _SmallSink()
            )
            return sink.getvalue()
        except OverflowError:
            # There is more than could be shown, so all but its end is passed over.
            start = connection.copy_log(job, stream, -_LOG_BYTES, sink := _SmallSink(), end=0)
            self._offsets[stream] = connection.copy_log(job, stream, start, sink, end=start + _LOG_BYTES)
            self._unfinished[stream] = b"... "
            return sink.getvalue()


class _SmallSink(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _LOG_BYTES:
            raise OverflowError
        return super().write(data)


def _starts(connection: Connection, job: JobView) -> dict[Stream, int]:
    starts: dict[Stream, int] = {"stdout": 0, "stderr": 0}
    if job["attempts"] < 2:
        return starts
    # The sizes come first. An attempt that has yet to note where its output starts has written none.
    sizes = {stream: connection.last_lines(job, stream, 0) for stream in starts}
    if not (attempts := connection.show(job["id"])["attempt_history"]):
        return starts
    if (latest := attempts[-1])["stdout_offset"] is None and not latest["ended_at"]:
        return sizes
    return {"stdout": latest["stdout_offset"] or 0, "stderr": latest["stderr_offset"] or 0}


def _log_lines(stream: Stream, data: bytes) -> list[LogLine]:
    # Half of the room, so that one stream does not push out the other.
    return [LogLine(stream, text) for text in plain_lines(data)[-_LOG_LINES // 2 :]]
