"""Copying files to and from a job's folder. A place is an absolute path or a URI."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

from gpuce.model.attempt import TransferSection
from gpuce.model.units import format_duration
from gpuce.system import tree
from gpuce.system.descriptors import close_all_but

if TYPE_CHECKING:
    from gpuce.shepherd.supervisor import Supervisor

WEB_SCHEMES = ("http", "https")


class TransferRules(TransferSection):
    redirects: bool


def copy_all(
    moves: Mapping[str, tuple[str, str]],
    settings: TransferRules,
    environ: Mapping[str, str],
    supervisor: Supervisor,
    keep_going: bool,
) -> dict[str, str]:
    """Copies each name's source to its destination, and returns why any failed.

    A child does the work, so that it can be cancelled, suspended and timed like the rest of the job.
    """
    if not moves:
        return {}
    with tempfile.TemporaryFile("w+") as report:
        if not (pid := os.fork()):
            try:
                _become_copier(report, environ)
                for name, (source, destination) in moves.items():
                    problem = _copy_patiently(source, destination, settings)
                    print(json.dumps([name, problem]), file=report, flush=True)
                    if problem and not keep_going:
                        break
            finally:
                os._exit(0)
        supervisor.watch(pid)
        report.seek(0)
        problems = dict(map(json.loads, report))
    return {name: why for name in moves if (why := problems.get(name, "it was stopped"))}


def _become_copier(report: IO[str], environ: Mapping[str, str]) -> None:
    # Under the shepherd's name, it would not count as one of the job's processes.
    tree.name_this_process("gpuce-copier")
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    close_all_but({0, 1, 2, report.fileno()})
    os.environ.clear()
    os.environ.update(environ)


def _copy_patiently(source: str, destination: str, settings: TransferRules) -> str | None:
    def give_up(number: int, frame: object) -> None:
        raise TimeoutError(f"it took longer than the limit of {format_duration(settings['timeout'])}")

    signal.signal(signal.SIGALRM, give_up)
    remote = not (source.startswith("/") and destination.startswith("/"))
    tries = 0
    while True:
        tries += 1
        try:
            signal.setitimer(signal.ITIMER_REAL, settings["timeout"] if remote else 0)
            try:
                _copy(source, destination, settings)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            return None
        except Exception as error:
            status = getattr(error, "code", 500)
            if not remote or tries > settings["retries"] or (status < 500 and status not in (408, 429)):
                why = getattr(error, "strerror", None) or str(error) or repr(error)
                return why + (f" (tried {tries} times)" if tries > 1 else "")
        time.sleep(min(2 ** (tries - 1), 60))


def _copy(source: str, destination: str, settings: TransferRules) -> None:
    if destination.startswith("/"):
        # Readers never see a part, and a link that stands at the destination is replaced, not followed.
        with tempfile.TemporaryDirectory(prefix=".gpuce-", dir=os.path.dirname(destination)) as scratch:
            _transfer(source, f"{scratch}/part", settings)
            os.rename(f"{scratch}/part", destination)
    else:
        _transfer(source, destination, settings)


def _transfer(source: str, destination: str, settings: TransferRules) -> None:
    place = destination if source.startswith("/") else source
    if place.startswith("/"):
        shutil.copy(source, destination)
    elif place.partition(":")[0].lower() not in WEB_SCHEMES:
        _run([*settings["command"], source, destination])
    elif place is source:
        with _request(source, settings) as response, open(destination, "wb") as file:
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError(f"the server stopped {response.length:,} bytes short")
    else:
        with open(source, "rb") as file:
            headers = {"Content-Length": os.path.getsize(source), "Content-Type": "application/octet-stream"}
            _request(destination, settings, method="PUT", data=file, headers=headers).close()


def _request(uri: str, settings: TransferRules, **how: Any) -> Any:
    import ssl
    from urllib.parse import quote
    from urllib.request import HTTPRedirectHandler, HTTPSHandler, Request, build_opener

    context = None
    if uri.lower().startswith("https:"):
        context = ssl.create_default_context()
        if authorities := os.environ.get("X509_CERT_DIR"):
            context.load_verify_locations(capath=authorities)
        if proxy := os.environ.get("X509_USER_PROXY"):
            context.load_cert_chain(proxy)
    escaped = quote(os.fsencode(uri), safe="%/:=&?~#+!$,;'@()*[]")
    redirects = HTTPRedirectHandler()
    if not settings["redirects"]:
        redirects.redirect_request = lambda *ignored: None  # type: ignore[method-assign]
    return build_opener(HTTPSHandler(context=context), redirects).open(Request(escaped, **how))


def _run(command: list[str]) -> None:
    with tempfile.TemporaryFile() as said:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=said, stderr=said, start_new_session=True
            )
        except OSError as error:
            raise OSError(f"cannot run the transfer command {command[0]}: {error.strerror}") from None
        try:
            status = process.wait()
        except TimeoutError:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        if status:
            said.seek(max(said.tell() - 300, 0))
            last_words = " ".join(said.read().decode(errors="replace").split())
            raise OSError(f"{os.path.basename(command[0])} exited with status {status}: {last_words}")
