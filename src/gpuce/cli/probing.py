"""The job of `gpuce doctor --probe`. It goes through the queue like any other, with the user's default options."""

from __future__ import annotations

import argparse
import io
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from math import inf
from typing import NamedTuple

from gpuce.api import calls
from gpuce.api.calls import Stream, job_filter
from gpuce.api.options import ALIASES, OPTIONS, OptionName, Options, flag
from gpuce.api.types import DeviceView, FindingView, JobView
from gpuce.cli import probefindings
from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note, warn
from gpuce.cli.parsing import Parser, duration
from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.connections.ssh.destination import SCHEME
from gpuce.direct.connection import DirectConnection
from gpuce.direct.hosts import host_named
from gpuce.home import user_settings_file
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.states import FINAL
from gpuce.model.units import format_duration
from gpuce.settings import SITE_FILE, Settings, read_for_command
from gpuce.shepherd.probe import VARIABLE
from gpuce.submitting import submission
from gpuce.system.context import outside_job
from gpuce.system.signals import HeldSignals

# What a site may demand of a job, or what chooses its node.
_OPTIONS: tuple[OptionName, ...] = (
    *("queue", "account", "qos", "constraint", "native"),
    *("gpus", "gpu_model", "cpus", "mem", "time", "image"),
)
# A shepherd reports on the node by itself. Where there is none, only the program can.
_PROGRAM = (
    '[ -n "$GPUCE_MARK" ] || ! command -v nvidia-smi >/dev/null ||\n'
    "nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits"
)
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_LEAVING_SECONDS = 20


class ProbeRequest(NamedTuple):
    options: Options
    wait_limit: float


def add_options(parser: Parser) -> None:
    group = parser.add_argument_group("for --probe")
    group.add_argument("--wait-limit", metavar="TIME", help="give up if it has not started by then")
    for option in map(OPTIONS.__getitem__, _OPTIONS):
        flags = map(flag, [option.name, *(alias for alias in ALIASES if ALIASES[alias] == option.name)])
        action = "append" if option.many else "store"
        group.add_argument(*flags, dest=option.name, help=option.help, action=action, metavar=option.metavar)


def request_from(parsed: argparse.Namespace) -> ProbeRequest | None:
    given = [name for name in (*_OPTIONS, "wait_limit") if getattr(parsed, name) is not None]
    if not parsed.probe:
        if given:
            raise Refused(f"{flag(given[0])} is for the job that --probe sends; add --probe")
        return None
    options: Options = {name: getattr(parsed, name) for name in _OPTIONS if name in given}
    for name, value in options.items():
        try:
            list(map(OPTIONS[name].parse, value if OPTIONS[name].many else [value]))
        except ValueError as error:
            raise Refused(f"{flag(name)}: {error}") from None
    if parsed.on:
        options["target"] = parsed.on
    return ProbeRequest(options, duration("--wait-limit", parsed.wait_limit) if parsed.wait_limit else inf)


def probe(connection: Connection, request: ProbeRequest, before: list[FindingView]) -> list[FindingView]:
    """The findings from `before` that still stand, and those of the job."""
    if connection.url:
        return _probe(connection, request, before)
    environ, options = dict(connection.environ), dict(request.options)
    name = options.pop("target", None) or environ.get("GPUCE_TARGET") or _settings().default_target
    if not _settings().is_host(name) or (host := host_named(name)) is None:
        return _probe(connection, request, before)
    if not host.server.startswith(SCHEME):
        raise Refused(
            f"--probe needs a login there, and {name} is a site's service; try `gpuce run --on {name} true`"
        )
    # It is the host's own queue that has a shepherd's report to compare with its cards and its settings.
    environ.pop("GPUCE_TARGET", None)
    with DirectConnection(host, environ) as direct:
        return _probe(direct, request._replace(options=options), before)


def _probe(connection: Connection, request: ProbeRequest, before: list[FindingView]) -> list[FindingView]:
    # A short job is let in sooner than one with the user's usual time.
    options: Options = {"name": "probe", "time": "5m", "retries": 0, "cwd": ".", **request.options}
    is_here = isinstance(connection, SocketConnection)
    # A signal must not leave the job behind, so each is taken at a time of our choosing.
    with HeldSignals(_ENDING) as signals, _marker() if is_here else nullcontext("") as marker:
        options["env"] = [f"{VARIABLE}={marker}"]
        try:
            asked = submission(connection.environ, command=["sh", "-c", _PROGRAM], options=options)
            # From the home folder, no project travels.
            accepted = connection.call(
                calls.SUBMIT, asked if is_here else {**asked, "cwd": os.path.expanduser("~")}
            )
        except Refused as error:
            return [*before, probefindings.finding("probe", "fault", f"its job was refused: {error}")]
        job_id = str(accepted["id"])
        try:
            warn(accepted["warnings"])
            job = _await(connection, job_id, request.wait_limit, signals)
            if job["state"] not in FINAL:
                gave_up = f"gave up after {format_duration(request.wait_limit)}, when {state_in_words(job)}"
                return [*before, probefindings.finding("probe", "fault", gave_up)]
            output, errors = _log(connection, job, "stdout"), _log(connection, job, "stderr")
        finally:
            _remove(connection, job_id, signals)
    (target,) = connection.call(calls.TARGETS, {"names": [job["target"]]})
    outcome = probefindings.Outcome(
        job=job,
        kind=target["kind"],
        options=request.options,
        output=output,
        errors=errors,
        cards=_cards(connection, job["target"]),
        writable_here=bool(marker) or not is_here,
        settings=_settings().targets.get(job["target"], {}) if is_here else {},
        settings_file=_settings_file(connection),
    )
    return probefindings.added_to(before, outcome)


def _await(connection: Connection, job_id: str, wait_limit: float, signals: HeldSignals) -> JobView:
    """The job once it has ended, or has waited for too long. Says why it waits."""
    began, said = time.monotonic(), ""
    look_at = began
    while not connection.wait([job_id], timeout=0.3)["done"]:
        if caught := signals.take():
            raise SystemExit(128 + caught)
        if (now := time.monotonic()) >= look_at:
            look_at = min(now + min(1 + (now - began) / 10, 10), max(began + wait_limit, now + 1))
            job = connection.show(job_id)
            if (words := state_in_words(job)) != said:
                note(f"probing {job['target']}: {words}" + ("; Ctrl-C cancels it" if not said else ""))
                said = words
            if job["state"] in ("waiting", "held") and now - began >= wait_limit:
                return job
    return connection.show(job_id)


def _remove(connection: Connection, job_id: str, signals: HeldSignals) -> None:
    """The daemon sees the cancel through, even if a second signal cuts our wait short."""
    connection.control("cancel", job_filter([job_id]))
    deadline = time.monotonic() + _LEAVING_SECONDS
    while not connection.wait([job_id], timeout=0.3)["done"]:
        if signals.take() or time.monotonic() > deadline:
            note(f"job {job_id} is still being cancelled; after that, `gpuce purge {job_id}` deletes it")
            return
    connection.control("purge", job_filter([job_id]))


def _log(connection: Connection, job: JobView, stream: Stream) -> str:
    connection.copy_log(job, stream, 0, text := io.BytesIO())
    return text.getvalue().decode(errors="replace")


def _cards(connection: Connection, target: str) -> list[DeviceView]:
    """Empty if the target will not say."""
    try:
        environ = outside_job(connection.environ)
        return connection.call(calls.GPUS, {"target": target, "environ": environ, "required": False})
    except GpuceError:
        return []


def _settings() -> Settings:
    """Empty if only the daemon may read them."""
    try:
        return read_for_command()
    except GpuceError:
        return Settings()


def _settings_file(connection: Connection) -> str:
    if not isinstance(connection, SocketConnection):
        return f"~/.config/gpuce/config.toml at {connection.url}"
    return SITE_FILE if connection.home.system else user_settings_file(connection.environ)


@contextmanager
def _marker() -> Iterator[str]:
    """The name of a new file in the current folder, or nothing if that cannot be written."""
    name = f".gpuce-probe.{os.urandom(6).hex()}"
    try:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError:
        name = ""
    try:
        yield name
    finally:
        with suppress(OSError):
            os.unlink(name)
