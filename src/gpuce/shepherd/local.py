"""Shepherds of the local queue. They run the orders that a daemon sends, one after another.

`model.attempt` has the messages that go each way.
"""

from __future__ import annotations

import os
import signal
import socket
import time

from gpuce.connections.channel import Channel
from gpuce.devices import claims
from gpuce.model.attempt import AttachMessage, BecomeMessage, Order
from gpuce.model.loading import load
from gpuce.shepherd.anchor import anchored
from gpuce.shepherd.attempt import Attempt, Shepherd
from gpuce.shepherd.events import Event, Events
from gpuce.shepherd.link import Link
from gpuce.shepherd.spawn import spawn_quickly
from gpuce.shepherd.steps import METER
from gpuce.system import disk, tree


def main() -> None:
    """A daemon's own shepherd, whose standard input is the channel."""
    tree.name_this_process("gpuce-shepherd")
    tree.become_subreaper()
    channel = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    link = Link(channel)
    shepherd = Shepherd(Events(link), spawn_quickly, process_group=0)
    load(METER)  # Every job needs it, and a spare shepherd has time now.
    guarding = False
    while link.channel is channel and not shepherd.events.terminated:
        messages = shepherd.events.wait(3600)
        for position, message in enumerate(messages):
            if message["do"] == "guard":
                guarding = message["on"]
            elif message["do"] == "leave":
                return
            elif message["do"] == "become":
                link.send({"idle": True})
                _become(message)
            elif message["do"] == "run":
                guarding = True
                link.greeting = _greeting(message["order"]["job"], message["order"]["token"])
                _run(shepherd, link, message["order"], messages[position + 1 :])
                link.greeting = None
    if guarding:
        _see_to_a_daemon(link, shepherd.events)


def _become(user: BecomeMessage) -> None:
    """Since it was never the user's while it could be traced, they can signal it but not alter it."""
    os.setgroups(user["groups"])
    os.setgid(user["gid"])
    os.setuid(user["uid"])
    tree.set_traceable(False)
    os.umask(0o077)
    os.environ.clear()
    os.environ.update(user["environ"])


def _see_to_a_daemon(link: Link, events: Events) -> None:
    """Stays until a new daemon answers, by when that has a shepherd of its own to do the same for it."""
    link.close()
    link.greeting = _greeting(None, None)
    give_up = time.monotonic() + 3600
    while not link.deserted and not events.terminated and time.monotonic() < give_up:
        if any(message["do"] == "leave" for message in events.wait(1)):
            return


def serve_foreground(job: int, group: int, mask: set[int]) -> bool:
    """The shepherd behind `gpuce run`, which has the process group `group` and had the signal mask `mask`.

    Returns whether it stayed for as long as the daemon wanted it.
    """
    submitter = os.getppid()
    # Out of that group, so that the terminal's signals reach the program once and do not stop us.
    os.setpgid(0, 0)
    tree.become_subreaper()
    with anchored(group):
        return _serve(job, submitter, group, mask)


def _serve(job: int, submitter: int, group: int, mask: set[int]) -> bool:
    link = Link(None)
    shepherd = Shepherd(Events(link), process_group=group)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    while os.getppid() == submitter and not shepherd.events.terminated:
        link.greeting, link.insists = _greeting(job, None), True
        messages = shepherd.events.wait(0.2)
        for position, message in enumerate(messages):
            if message["do"] == "leave":
                return True
            if message["do"] == "run" and os.getppid() == submitter:
                link.greeting, link.insists = _greeting(job, message["order"]["token"]), False
                _run(shepherd, link, message["order"], messages[position + 1 :])
    return False


def _greeting(job: int | None, token: str | None) -> AttachMessage:
    return {"attach": job, "token": token}


def _run(shepherd: Shepherd, link: Link, order: Order, already_heard: list[Event]) -> None:
    held = [claims.adopt(descriptor) for descriptor in link.descriptors]
    link.descriptors.clear()
    try:
        taken, complaint = shepherd.take(order), None
    except OSError as error:
        taken, complaint = False, error.strerror
    if not taken:
        claims.release(held)
        link.send({"declined": order["token"], "why": complaint})
        return
    attempt = Attempt(shepherd, order, held)
    for message in already_heard:
        attempt.supervisor.obey(message)
    attempt.run()
    if "cgroup" in order or "isolate" in order:
        shepherd.close_readers()
    _deliver(attempt, link)


def _deliver(attempt: Attempt, link: Link) -> None:
    """On a full disk, keeps the receipt until it can be written or a daemon has stored it."""
    order, receipt, told = attempt.order, attempt.receipt, None
    while True:
        try:
            # A daemon will store it durably in a moment. Without one, the file has to last.
            attempt.write_receipt(durable=link.channel is None)
            break
        except OSError as error:
            if error.errno not in disk.FULL:
                break
        if told is not link.channel and link.send(
            {"ended": order["token"], "receipt": receipt, "confirm": True}
        ):
            told = link.channel
        if any(message["do"] in ("stored", "leave") for message in attempt.shepherd.events.wait(1)):
            link.send({"idle": True})
            return
    link.send({"ended": order["token"], "receipt": receipt})
