"""Files that one host leaves in another's folder. These block.

ask.NAME      a call for it to answer
answer.NAME   what came of that, which the asker removes
taken.ID      this submission is now in another host's store

The folder is always there and is read by listing it. An NFS client goes on believing for a minute that a name is
absent, but it asks the server again whenever a folder is opened.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from gpuce.api import calls
from gpuce.api.calls import ControlParams, job_filter
from gpuce.connections.envelope import DaemonReply
from gpuce.connections.validation import checked_params
from gpuce.daemon.access import Caller
from gpuce.daemon.settings import Source
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.job import Principal
from gpuce.system import disk

# Only the state folder's owner can leave a message, and the host that did so has checked its own caller's scope.
# It counts as having asked often, so that no daemon makes way for one that it cannot start.
SENDER = Caller(Principal(os.getuid()), 100, ("", False, ""), admin=True)
_PASSED_ON: dict[str, Any] = {
    call.name: call.params for call in (calls.CONTROL, calls.GIVE_BACK, calls.SETTLE, calls.SUBMIT)
}
_MOST_BYTES = 1 << 30


class PassedCall(msgspec.Struct, frozen=True):
    method: str
    params: Any
    # Those of whoever made the call.
    settings: Source = SENDER.settings

    @property
    def is_cancel(self) -> bool:
        """Only that is still wanted once its sender has stopped waiting."""
        return self.method == calls.CONTROL.name and self.params["verb"] == "cancel"


class Mail(NamedTuple):
    asked: dict[str, PassedCall]
    taken: list[int]

    @property
    def cancels(self) -> dict[str, ControlParams]:
        return {name: call.params for name, call in self.asked.items() if call.is_cancel}


def prepare(home: Home) -> None:
    with suppress(OSError):
        os.makedirs(_folder(home, home.instance), exist_ok=True)
        # 0.1.1 left an empty file there for each job to cancel.
        for name in os.listdir(old := f"{home.local}/cancel"):
            leave_cancel(
                home, home.instance, {"verb": "cancel", "asked_at": 0, "options": {}, **job_filter([name])}
            )
            os.unlink(f"{old}/{name}")


def read(home: Home, instance: str) -> Mail:
    mail, folder = Mail({}, []), _folder(home, instance)
    with suppress(FileNotFoundError):
        for kind, _, name in (entry.partition(".") for entry in sorted(os.listdir(folder))):
            if kind == "taken" and name.isdecimal():
                mail.taken.append(int(name))
            elif kind == "ask" and name.isalnum():
                with suppress(Refused, KeyError, msgspec.ValidationError):
                    call = msgspec.convert(disk.read_json(f"{folder}/ask.{name}", _MOST_BYTES), PassedCall)
                    params = checked_params(_PASSED_ON[call.method], call.params)
                    mail.asked[name] = msgspec.structs.replace(call, params=params)
    return mail


def ask(home: Home, instance: str, name: str, call: PassedCall) -> None:
    os.makedirs(_folder(home, instance), exist_ok=True)
    disk.write_json(f"{_folder(home, instance)}/ask.{name}", msgspec.structs.asdict(call))


def leave_cancel(home: Home, instance: str, params: ControlParams) -> None:
    """For its next daemon. One that is repeated for days leaves a single file."""
    name = hashlib.sha256(ascii({**params, "asked_at": 0}).encode()).hexdigest()[:16]
    ask(home, instance, name, PassedCall(calls.CONTROL.name, params))


def withdraw(home: Home, instance: str, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{_folder(home, instance)}/ask.{name}")


def answer(home: Home, name: str, reply: DaemonReply) -> None:
    with suppress(OSError):
        disk.write_json(f"{_folder(home, home.instance)}/answer.{name}", reply)
    withdraw(home, home.instance, name)


def collect_answer(home: Home, instance: str, name: str) -> DaemonReply | None:
    if f"answer.{name}" not in os.listdir(folder := _folder(home, instance)):
        return None
    reply: DaemonReply | None = disk.read_json(f"{folder}/answer.{name}")
    os.unlink(f"{folder}/answer.{name}")
    return reply


def tell_taken(home: Home, instance: str, first_id: int) -> None:
    os.makedirs(_folder(home, instance), exist_ok=True)
    open(f"{_folder(home, instance)}/taken.{first_id}", "w").close()


def forget_taken(home: Home, first_id: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{_folder(home, home.instance)}/taken.{first_id}")


def _folder(home: Home, instance: str) -> str:
    return f"{home.hosts}/{instance}/messages"
