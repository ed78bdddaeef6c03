"""Files that one host leaves in another's folder. These block.

ask.NAME      a control for it to carry out
answer.NAME   what came of that, which the asker removes
taken.ID      this submission is now in another host's store

The folder is always there and is read by listing it. An NFS client goes on believing for a minute that a name is
absent, but it asks the server again whenever a folder is opened.
"""

from __future__ import annotations

import os
import secrets
from contextlib import suppress
from typing import NamedTuple

from gpuce.api.calls import ControlParams, job_filter
from gpuce.api.types import Changed
from gpuce.connections.validation import checked_params
from gpuce.daemon.access import Caller
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.job import Principal
from gpuce.system import disk

# Only the state folder's owner can leave a message, and the host that did so has checked its own caller's scope.
SENDER = Caller(Principal(os.getuid()), 0, ("", False, ""), admin=True)


class Mail(NamedTuple):
    asked: dict[str, ControlParams]
    taken: list[int]

    @property
    def cancels(self) -> dict[str, ControlParams]:
        return {name: params for name, params in self.asked.items() if params["verb"] == "cancel"}


def prepare(home: Home) -> None:
    with suppress(OSError):
        os.makedirs(_folder(home, home.instance), exist_ok=True)
        # 0.1.1 left an empty file there for each job to cancel.
        for name in os.listdir(old := f"{home.local}/cancel"):
            ask(home, home.instance, {"verb": "cancel", "asked_at": 0, "options": {}, **job_filter([name])})
            os.unlink(f"{old}/{name}")


def read(home: Home, instance: str) -> Mail:
    mail, folder = Mail({}, []), _folder(home, instance)
    with suppress(FileNotFoundError):
        for kind, _, name in (entry.partition(".") for entry in sorted(os.listdir(folder))):
            if kind == "taken" and name.isdecimal():
                mail.taken.append(int(name))
            elif kind == "ask" and name.isalnum():
                with suppress(Refused):
                    mail.asked[name] = checked_params(ControlParams, disk.read_json(f"{folder}/ask.{name}"))
    return mail


def ask(home: Home, instance: str, params: ControlParams) -> str:
    """Returns the message's name."""
    os.makedirs(_folder(home, instance), exist_ok=True)
    name = secrets.token_hex(8)
    disk.write_json(f"{_folder(home, instance)}/ask.{name}", params)
    return name


def withdraw(home: Home, instance: str, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{_folder(home, instance)}/ask.{name}")


def answer(home: Home, name: str, result: Changed) -> None:
    with suppress(OSError):
        disk.write_json(f"{_folder(home, home.instance)}/answer.{name}", result)
    withdraw(home, home.instance, name)


def collect_answer(home: Home, instance: str, name: str) -> Changed | None:
    if f"answer.{name}" not in os.listdir(folder := _folder(home, instance)):
        return None
    result: Changed | None = disk.read_json(f"{folder}/answer.{name}")
    os.unlink(f"{folder}/answer.{name}")
    return result


def tell_taken(home: Home, instance: str, first_id: int) -> None:
    os.makedirs(_folder(home, instance), exist_ok=True)
    open(f"{_folder(home, instance)}/taken.{first_id}", "w").close()


def forget_taken(home: Home, first_id: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{_folder(home, home.instance)}/taken.{first_id}")


def _folder(home: Home, instance: str) -> str:
    return f"{home.hosts}/{instance}/messages"
