"""The process that checks or sends a notification, as the job's owner. Its order comes on standard input.

It prints a line for each thing that went wrong, and never a URL, which may hold a secret.
"""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NotRequired, TypedDict

from gpuce.system import tree

if TYPE_CHECKING:
    from apprise import NotifyBase

LONGEST_SECONDS = 60


class NoticeText(TypedDict):
    title: str
    body: str
    succeeded: bool
    # For the commands' standard input, and the folder in which they run.
    outcome: str
    folder: str


class MessengerOrder(TypedDict):
    urls: list[str]
    commands: list[str]
    may_redirect: bool
    # Without it, the URLs are only checked.
    notice: NotRequired[NoticeText]


def scheme_of(url: str) -> str:
    """As much of it as may be shown."""
    scheme, found, _ = url.partition("://")
    return f"{scheme}://..." if found and scheme.isalnum() and len(scheme) < 30 else "..."


def main() -> None:
    order: MessengerOrder = json.load(sys.stdin)
    tree.become_subreaper()
    logging.disable()  # Apprise's messages quote URLs.
    services = {url: _service(url, order["may_redirect"]) for url in order["urls"]}
    for url in (url for url, service in services.items() if service is None):
        if "://" in url:
            print(f"Apprise does not understand {scheme_of(url)}; see its manual for that service's URLs")
        else:
            print(
                "it takes one of Apprise's URLs, such as mailtos://USER:PASSWORD@HOST or ntfys://HOST/TOPIC"
            )
    if notice := order.get("notice"):
        # Each has the whole time, whatever the others do with it.
        threads, deadline = (
            ThreadPoolExecutor(len(services) + len(order["commands"])),
            time.monotonic() + LONGEST_SECONDS,
        )
        sending = [
            (scheme_of(url), threads.submit(_send, one, notice)) for url, one in services.items() if one
        ]
        sending += [("--notify-command", threads.submit(_run, one, notice)) for one in order["commands"]]
        for name, future in sending:
            try:
                if complaint := future.result(max(deadline - time.monotonic(), 0)):
                    print(f"{name} {complaint}")
            except TimeoutError:
                print(f"{name} took more than {LONGEST_SECONDS} s")
    sys.stdout.flush()
    while left := tree.descendants([os.getpid()]):
        tree.send(left, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.wait()
    os._exit(0)


def _service(url: str, may_redirect: bool) -> NotifyBase | None:
    import apprise

    return apprise.Apprise.instantiate(url, apprise.AppriseAsset(http_redirects=may_redirect))


def _send(service: NotifyBase, notice: NoticeText) -> str | None:
    import apprise

    kind = apprise.NotifyType.SUCCESS if notice["succeeded"] else apprise.NotifyType.FAILURE
    # A service that takes HTML then gets the job's name as text.
    sent = apprise.Apprise(service).notify(notice["body"], notice["title"], kind, apprise.NotifyFormat.TEXT)
    return None if sent else "could not be reached, or refused the message"


def _run(command: str, notice: NoticeText) -> str | None:
    # Files, since what it leaves in the background would keep a pipe open.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(notice["outcome"].encode())
        given.seek(0)
        folder = notice["folder"] if os.access(notice["folder"], os.X_OK) else "/"
        status = subprocess.call(
            ["/bin/sh", "-c", command], stdin=given, stdout=said, stderr=said, cwd=folder
        )
        said.seek(max(said.seek(0, os.SEEK_END) - 200, 0))
        last_words = said.read().decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"exited with status {status}", *last_words]) if status else None
